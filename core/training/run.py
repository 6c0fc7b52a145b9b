"""The training stage of a job, top to bottom."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, set_seed

from core.algorithms import TRAINERS
from core.data.measured import read_measured
from core.data.split import HELD_OUT
from core.data.token_file import read_tokens
from core.engine.fused_head import tune_output_head
from core.engine.sharding import held_share, load_on_ranks
from core.errors import TuneryError
from core.folders import find_damage, flush
from core.models.dropout import disable_dropout
from core.models.loading import grow_embedding
from core.models.lora import load_adapter
from core.models.new_adapter import add_adapter
from core.models.parts import towers
from core.models.probe import Probe, mean_kl
from core.models.provenance import Provenance
from core.protocol.tasks import Note, Reporter, TrainingStarted
from core.sizing.peak import release_heap
from core.training.best import EVIDENCE, BestCheckpoint
from core.training.monitor import Monitor, diverged, measured
from core.training.reference import Reference, weights_to_keep
from core.workspace.evidence import Evidence, observe, observe_trained
from core.workspace.job import Job
from core.workspace.loading import with_model
from core.workspace.model_refs import named_by


def train(job: Job, report: Reporter, stop: Callable[[], bool]) -> Path | None:
    """Returns the checkpoint to export, or None if `stop` ended the run before its end."""
    # cuDNN's attention compiles anew for each batch shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    tune_output_head(job.device)
    checkpoint, step = _resume_point(job, report)
    if job.starts_from_merge and job.ranks.is_first:
        job.write_merged_start()
    job.ranks.wait_for_all()
    set_seed(job.spec.training.seed)
    model = load_on_ranks(job, lambda: _model_to_train(job, checkpoint))
    if not job.spec.allows_dropout:
        disable_dropout(model)
    examples = read_tokens(job.task.prepared)
    probe = Probe.from_examples(examples["train"]).masked(job.plan.diffusion)
    kept = Evidence.load(job.start_evidence).weights if checkpoint else weights_to_keep(job, model)
    if job.is_sharded:
        _report_shards(job, model, report)
    trainer = TRAINERS[job.spec.algorithm.name](job, model, examples["train"])
    trainer.report = report
    if job.spec.reference:
        trainer.reference = Reference(job, model, kept)
    trainer.choose_path(probe.sequences[0][0])
    held_out, standing = read_measured(job.task.prepared).examples, BestCheckpoint.read(checkpoint)
    monitor = Monitor(trainer, held_out, probe, standing, report, stop)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(monitor)

    report(TrainingStarted(step=step))
    if checkpoint is None:
        start = observe(model, probe, job.plan, with_rounding=False)
        trainer.check_against(probe, start.log_probs)
        if job.plan.measures_in_training:
            report(measured(0, trainer.held_out(held_out)))
        start.weights = kept
        if job.ranks.is_first:
            start.save(job.start_evidence)
            _keep_split(job)
    else:
        trainer.resume(checkpoint)
    if step < job.plan.steps and not standing.is_final:
        if not job.ranks.any(stop()):
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        if trainer.state.global_step < job.plan.steps and not standing.is_final:
            return None

    release_heap(job.device)
    trainer.check_progress(is_last=True)
    job.ranks.wait_for_all()
    if job.spec.training.keep_best:
        result = standing.folder_among([*monitor.checkpoints, *job.task.checkpoints])
        if result is None:
            raise diverged("at every held-out measure")
        trained = Evidence.load(result / EVIDENCE)
    else:
        result = next(iter(monitor.checkpoints), checkpoint)
        trained = observe_trained(model, probe, job.plan)
    _check_learnt(job, trained)
    if job.ranks.is_first:
        trained.save(job.trained_evidence)
    return result


def observe_adapter(job: Job) -> Path:
    """For a merge, the adapter as it stands is the trained model, and its base is the start."""
    probe = Probe.from_general_text(job.tokenizer, job.spec.training.max_length)
    probe = probe.masked(job.plan.diffusion)
    if job.plan.start.adapter is None:
        return _observe_whole_checkpoint(job, probe)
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
    for contender, path in (
        (job.plan.evaluation.baseline, job.start_evidence),
        (named_by(job.plan), job.trained_evidence),
    ):
        look = partial(observe, probe=probe, plan=job.plan, with_rounding=True)
        with_model(contender, job, job.device, look).save(path)
    return Path(job.base.name)


def _keep_split(job: Job) -> None:
    """For a later evaluation, since the plan's own folder goes when the job succeeds."""
    kept = job.task.job_folder / HELD_OUT
    shutil.copyfile(job.task.prepared / HELD_OUT, kept)
    flush(kept)


def _resume_point(job: Job, report: Reporter) -> tuple[Path | None, int]:
    for folder in job.task.checkpoints:
        if damage := find_damage(folder) or _loss_of_its_best(job, folder):
            message = f"{folder.name} is damaged ({damage}), so training goes on from before it."
            report(Note(type="checkpoint_damaged", level="warn", message=message))
        elif record := Provenance.read(folder):
            return folder, record.step
    return None, 0


def _loss_of_its_best(job: Job, checkpoint: Path) -> str | None:
    standing = BestCheckpoint.read(checkpoint)
    best = standing.folder_among(job.task.checkpoints)
    if standing.step is None or best == checkpoint or (best and not find_damage(best)):
        return None
    return f"the best before it, at step {standing.step}, is lost"


def _model_to_train(job: Job, checkpoint: Path | None) -> Any:
    vocabulary = job.plan.vocabulary
    if job.spec.lora is None:
        # In float32 under autocast: 16-bit weights would round most updates away.
        saved = job.own(checkpoint) if checkpoint else None
        model = job.load(saved, dtype="float32", device=job.placement)
        grow_embedding(model, vocabulary.embedding_rows)
        # A plan that counts the towers may have a checkpoint whose optimizer holds them.
        if job.plan.trainable_parameters < job.plan.parameters:
            for name in towers(model):
                model.get_submodule(name).requires_grad_(False)
        return model

    model = job.load(device=job.placement)
    grow_embedding(model, vocabulary.embedding_rows)
    if checkpoint or job.plan.start.adapter_use == "train":
        model = load_adapter(model, checkpoint or job.start_adapter(), trainable=True)
    else:
        model = add_adapter(model, job.spec.lora, vocabulary.trained_token_ids)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise TuneryError("No parameter would train. Check lora.targets.", code="nothing_trained")
    for parameter in trainable:
        parameter.data = parameter.data.float()
    return model


def _report_shards(job: Job, model: Any, report: Reporter) -> None:
    shares = job.ranks.gather([held_share(model)])
    message = f"The weights are sharded: no device holds over {max(shares):.0%} of them."
    report(Note(type="sharded", message=message, data={"shares": shares}))


def _check_learnt(job: Job, trained: Evidence) -> None:
    if not trained.log_probs.isfinite().all():
        raise diverged(f"after step {job.plan.steps}, the last")
    if mean_kl(trained.log_probs, Evidence.load(job.start_evidence).log_probs) == 0:
        raise TuneryError(
            "Training did not change the model at all. Raise training.learning_rate or the number "
            "of steps, shorten the warm-up, and check lora.targets.",
            code="nothing_trained",
        )
