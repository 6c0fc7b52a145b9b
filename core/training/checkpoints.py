"""Writing a job's checkpoints, and finding and loading the one to resume from."""

from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState

from core.algorithms.base import Algorithm
from core.folders import find_damage, publish, seal
from core.models.lora import has_frozen_embedding_copy
from core.models.probe import Probe
from core.models.provenance import Provenance
from core.protocol.grading import UNMEASURED
from core.protocol.tasks import CheckpointSaved, Note, Reporter
from core.training.best import EVIDENCE, BestCheckpoint
from core.workspace.evidence import observe_trained
from core.workspace.job import Job

ALGORITHM_STATE = "algorithm.pt"


def resume_point(job: Job, report: Reporter) -> tuple[Path | None, int]:
    """Returns the newest undamaged checkpoint and its step, or None and 0."""
    for folder in job.task.checkpoints:
        if damage := find_damage(folder) or _lost_best(job, folder):
            message = f"{folder.name} is damaged ({damage}), so training goes on from before it."
            report(Note(type="checkpoint_damaged", level="warn", message=message))
        elif record := Provenance.read(folder):
            return folder, record.step
    return None, 0


def load_checkpoint(algorithm: Algorithm[Any], folder: Path) -> None:
    """Restores the learner's and the algorithm's state. The model was loaded from this folder."""
    algorithm.learner.load(folder)
    if (folder / ALGORITHM_STATE).is_file():
        algorithm.restore(torch.load(folder / ALGORITHM_STATE, "cpu", weights_only=True))


def save_checkpoint(
    algorithm: Algorithm[Any],
    step: int,
    best: BestCheckpoint,
    probe: Probe,
    report: Reporter,
    *,
    is_unmeasured: bool = False,
) -> Path:
    """Writes a checkpoint aside, and renames it into place once it is whole. All ranks call it."""
    job, learner = algorithm.job, algorithm.learner
    folder = job.task.attempt_folder / f"checkpoint-{step}"
    staged = job.task.attempt_folder / "staging" / folder.name

    def write_weights(folder: Path, gathered: dict[str, torch.Tensor] | None) -> None:
        if job.spec.lora is None:
            job.save_whole(learner.model, folder, step, gathered)
            return
        continued = job.plan.start.adapter_use == "train"
        with_embeddings = continued and has_frozen_embedding_copy(job.start_adapter())
        job.save_adapter(learner.model, folder, step, with_embeddings=with_embeddings)

    learner.save(staged, write_weights)
    evidence = observe_trained(learner.model, probe, job.plan) if best.step == step else None
    job.ranks.wait_for_all()
    if not job.ranks.is_first:
        return folder
    if state := algorithm.state():
        torch.save(state, staged / ALGORITHM_STATE)
    if evidence:
        evidence.save(staged / EVIDENCE)
    if job.spec.training.keep_best:
        best.write(staged)
    if is_unmeasured:
        (staged / UNMEASURED).touch()
    _write_trainer_state(job, step, staged)
    manifest = seal(staged)
    publish(staged, folder)
    report(
        CheckpointSaved(
            step=step,
            folder=folder,
            manifest=manifest,
            best_step=best.step,
            ends_early=best.is_final,
        )
    )
    return folder


def _write_trainer_state(job: Job, step: int, folder: Path) -> None:
    """Records the progress as transformers' Trainer does, for the tools that read checkpoints."""
    training = job.spec.training
    epoch_steps = training.epoch_steps(job.plan.rows.train)
    TrainerState(
        global_step=step,
        epoch=step / epoch_steps,
        max_steps=job.plan.steps,
        num_train_epochs=-(-job.plan.steps // epoch_steps),
        train_batch_size=training.batch_size,
        logging_steps=1,
    ).save_to_json(str(folder / "trainer_state.json"))


def _lost_best(job: Job, checkpoint: Path) -> str | None:
    """Says so if the best checkpoint that this one names is missing or damaged."""
    best = BestCheckpoint.read(checkpoint)
    folder = best.folder_among(job.task.checkpoints)
    if best.step is None or folder == checkpoint or (folder and not find_damage(folder)):
        return None
    return f"the best before it, at step {best.step}, is lost"
