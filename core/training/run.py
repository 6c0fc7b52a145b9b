"""The training stage of a job, from start to end."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import set_seed

from core.algorithms import algorithm_of
from core.data.measured import read_measured
from core.data.split import HELD_OUT
from core.data.token_file import read_tokens
from core.engine.kernel_choice import use_kernels_of_job
from core.errors import TuneryError
from core.folders import flush
from core.learner.reference import Weights
from core.models.loading import grow_embedding
from core.models.lora import load_adapter
from core.models.probe import Probe
from core.protocol.tasks import Reporter, TrainingStarted
from core.sizing.peak import release_heap
from core.training import setup
from core.training.best import EVIDENCE, BestCheckpoint
from core.training.checkpoints import load_checkpoint, resume_point
from core.training.checks import check_head, check_model_changed, diverged
from core.training.image_probe import image_probe
from core.training.loop import TrainingLoop
from core.workspace.evidence import Evidence, observe, observe_trained
from core.workspace.job import Job
from core.workspace.loading import with_model
from core.workspace.model_refs import named_by
from core.workspace.text_probe import text_probe


def train(job: Job, report: Reporter, stop: Callable[[], bool]) -> Path | None:
    """Trains, and returns the checkpoint to export, or None if the job is to pause."""
    # cuDNN's attention would compile again for each batch shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    checkpoint, step = resume_point(job, report)
    if job.device == "cpu":
        use_kernels_of_job(job.task.job_folder, job.plan.dtype, report)
    if job.starts_from_merge and job.ranks.is_first:
        job.write_merged_start()
    job.ranks.wait_for_all()
    set_seed(job.spec.training.seed)
    model = setup.load_model(job, checkpoint, report)
    if checkpoint:
        reference_weights = Evidence.load(job.start_evidence).weights
    else:
        reference_weights = setup.reference_weights(job, model)

    algorithm = algorithm_of(job)
    learner = setup.make_learner(job, model, algorithm)
    algorithm.begin(learner, setup.make_reference(job, learner, reference_weights), report)
    examples = read_tokens(job.task.prepared)["train"]
    probe = algorithm.probe(examples)
    setup.choose_kernels(algorithm, probe, report)
    held_out, best = read_measured(job.task.prepared), BestCheckpoint.read(checkpoint)
    loop = TrainingLoop(algorithm, examples, held_out, probe, best, report, step)

    report(TrainingStarted(step=step))
    if checkpoint:
        load_checkpoint(algorithm, checkpoint)
    else:
        _record_start(loop, reference_weights)
    loop.run(stop)
    return _result(loop, checkpoint) if loop.is_finished and not loop.waits_for_sweep else None


def _record_start(loop: TrainingLoop, reference_weights: Weights) -> None:
    """Checks and measures the untrained model, and stores what later stages compare with."""
    job, learner = loop.algorithm.job, loop.algorithm.learner
    start = observe(learner.model, loop.probe, job.plan, with_rounding=False)
    check_head(learner, loop.probe, start)
    if job.plan.measures_in_training:
        loop.measure()
    start.weights = reference_weights
    if job.ranks.is_first:
        start.save(job.start_evidence)
        # A later evaluation needs the split, and the plan's folder goes when the job succeeds.
        shutil.copyfile(job.task.prepared / HELD_OUT, job.task.job_folder / HELD_OUT)
        flush(job.task.job_folder / HELD_OUT)


def _result(loop: TrainingLoop, resumed_from: Path | None) -> Path | None:
    """Returns the best or the last checkpoint, and stores what its exports are checked against."""
    job = loop.algorithm.job
    release_heap(job.device)
    loop.algorithm.check_progress(job.plan.steps, is_last=True)
    job.ranks.wait_for_all()
    if job.spec.training.keep_best:
        result = loop.best.folder_among([*loop.checkpoints, *job.task.checkpoints])
        if result is None:
            raise diverged("at every held-out measure")
        trained = Evidence.load(result / EVIDENCE)
    else:
        result = next(iter(loop.checkpoints), resumed_from)
        trained = observe_trained(loop.algorithm.learner.model, loop.probe, job.plan)
    check_model_changed(job, trained)
    if job.ranks.is_first:
        trained.save(job.trained_evidence)
    return result


def observe_adapter(job: Job) -> Path:
    """Stands in for training in a merge job: the adapter is the result, and its base the start."""
    probe = text_probe(job).masked(job.plan.diffusion)
    if job.plan.start.adapter is None:
        return _observe_whole_checkpoint(job, probe)
    probe.on_image = image_probe(job, probe.sequences[0][0])
    base = job.load_under_start_adapter()
    grow_embedding(base, job.plan.vocabulary.embedding_rows)
    observe(base, probe, job.plan, with_rounding=False).save(job.start_evidence)
    model = load_adapter(base, job.start_adapter(), trainable=False)
    trained = observe(model, probe, job.plan, with_rounding=True)
    if not trained.log_probs.isfinite().all():
        raise TuneryError(
            "The adapter's output is NaN: its training diverged. Use an earlier checkpoint.",
            code="model_damaged",
            param="model",
        )
    trained.save(job.trained_evidence)
    return job.start_adapter()


def _observe_whole_checkpoint(job: Job, probe: Probe) -> Path:
    assert job.plan.evaluation and job.plan.evaluation.baseline
    for model_ref, path in (
        (job.plan.evaluation.baseline, job.start_evidence),
        (named_by(job.plan), job.trained_evidence),
    ):
        look = partial(observe, probe=probe, plan=job.plan, with_rounding=True)
        with_model(model_ref, job, job.device, look).save(path)
    return Path(job.base.name)
