"""Watching each step: metrics, held-out measures, checkpoints, lasting NaN, and when to stop."""

import math
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from core.errors import TuneryError
from core.folders import publish, seal
from core.models.probe import Probe
from core.protocol.tasks import CheckpointSaved, HeldOutMeasured, Note, Reporter, StepDone
from core.sizing.peak import peak_memory_bytes
from core.spec.reinforcement import Online
from core.training.best import EVIDENCE, BestCheckpoint
from core.training.trainer import ManagedTrainer, Measures
from core.workspace.evidence import observe_trained

MAX_BAD_STEPS = 3
# float16 overflows by design until its loss scale has halved far enough.
MAX_BAD_STEPS_FLOAT16 = 25


class Monitor(TrainerCallback):
    def __init__(
        self,
        trainer: ManagedTrainer,
        held_out: Any,
        probe: Probe,
        standing: BestCheckpoint,
        report: Reporter,
        stop: Callable[[], bool],
    ) -> None:
        self.checkpoints: list[Path] = []  # newest first
        self._probe, self._standing = probe, standing
        self._trainer, self._held_out, self._report, self._stop = trainer, held_out, report, stop
        self._job = trainer.job
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)
        self._step_began = self._saved_at = time.monotonic()
        self._bad_steps = 0

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step_began = time.monotonic()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer.drop_bad_gradient()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, every = state.global_step, self._job.spec.training.checkpoint_every
        overdue = time.monotonic() - self._saved_at > self._job.task.checkpoint_seconds
        overdue = self._job.ranks.any(overdue)
        control.should_training_stop |= self._job.ranks.any(self._stop())
        is_due = (every and step % every == 0) or self._job.plan.keeps_epoch_at(step)
        control.should_save = bool(control.should_training_stop or overdue or is_due)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        state.log_history.clear()  # it would be written again into every checkpoint
        if "loss" not in logs:
            return
        step, plan = state.global_step, self._job.plan
        self._recent.append((self._trainer.step_tokens, time.monotonic() - self._step_began))
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        logs |= self._trainer.tallies.take_means(self._job.ranks)
        metrics = {name: finite_or_none(value) for name, value in logs.items()}
        metrics |= {
            "tokens": self._trainer.step_tokens,
            "tokens_per_second": tokens / seconds,
            "device_memory_bytes": peak_memory_bytes(),
        }
        seconds_left = (plan.steps - step) * seconds / len(self._recent)
        samples = self._trainer.samples
        self._report(
            StepDone(step=step, metrics=metrics, seconds_left=seconds_left, samples=samples)
        )
        self._watch_for_nan(step, metrics)
        self._trainer.check_progress(is_last=False)
        if len(self._held_out) and plan.measures_at(step):
            self._measure(step, control)

    def _measure(self, step: int, control: Any) -> None:
        spec, standing = self._job.spec, self._standing
        measure = measured(step, self._trainer.held_out(self._held_out))
        self._report(measure)
        if spec.training.keep_best is None:
            return
        graders = spec.objective.graders if isinstance(spec.objective, Online) else []
        is_best = standing.consider(measure, spec.best_metric, spec.training.keep_best, graders)
        control.should_save |= is_best
        if standing.is_final and step < self._job.plan.steps:
            control.should_save = control.should_training_stop = True
            message = (
                f"Stopping early at step {step}: the held-out {spec.best_metric} has not improved "
                f"in {standing.measures_since} measures. The best was at step {standing.step}."
            )
            self._report(Note(type="stopped_early", message=message, data={"step": step}))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        name = f"checkpoint-{state.global_step}"
        staged, folder = Path(args.output_dir) / name, self._job.task.attempt_folder / name
        standing, evidence = self._standing, None
        if standing.step == state.global_step:
            evidence = observe_trained(self._trainer.model, self._probe, self._job.plan)
        self._job.ranks.wait_for_all()
        if self._job.ranks.is_first:
            if evidence:
                evidence.save(staged / EVIDENCE)
            if self._job.spec.training.keep_best:
                standing.write(staged)
            saved = CheckpointSaved(
                step=state.global_step,
                folder=folder,
                manifest=seal(staged),
                best_step=standing.step,
                ends_early=standing.is_final,
            )
            publish(staged, folder)
            self._report(saved)
        self.checkpoints.insert(0, folder)
        self._saved_at = time.monotonic()

    def _watch_for_nan(self, step: int, metrics: dict[str, float | None]) -> None:
        if metrics["loss"] is not None and metrics["grad_norm"] is not None:
            self._bad_steps = 0
            return
        self._bad_steps += 1
        is_float16 = self._job.plan.dtype == "float16"
        if metrics["loss"] is None or not is_float16:
            message = f"Step {step} had a non-finite loss or gradient, and was skipped."
            self._report(Note(type="step_skipped", level="warn", message=message))
        limit = MAX_BAD_STEPS_FLOAT16 if is_float16 else MAX_BAD_STEPS
        if self._bad_steps >= min(limit, self._job.plan.steps):
            raise diverged(f"at every step from step {step - self._bad_steps + 1} to step {step}")


def diverged(when: str) -> TuneryError:
    return TuneryError(
        f"The loss or its gradient was NaN or infinite {when}. Lower training.learning_rate; in "
        "float16, use bfloat16 or float32; if it began at step 1, check the model's weights.",
        code="loss_not_finite",
        param="training.learning_rate",
    )


def measured(step: int, measures: Measures) -> HeldOutMeasured:
    means = {name: float(values.mean()) for name, values in measures.items()}
    items = means.pop("items", 1)
    loss = means.pop("loss", math.nan) / items
    if "hits" in means:
        means["mean_token_accuracy"] = means.pop("hits") / items
    others = {f"eval_{name}": finite_or_none(mean) for name, mean in means.items()}
    return HeldOutMeasured(step=step, loss=finite_or_none(loss), metrics=others)


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
