"""Watching each step: metrics, held-out loss, checkpoints, lasting NaN, and a request to stop."""

import math
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from core.errors import TuneryError
from core.folders import publish, seal
from core.spec.protocol import CheckpointSaved, HeldOutMeasured, Note, Reporter, StepDone
from core.training.peak import peak_memory_bytes
from core.training.trainer import ManagedTrainer, Measures

MAX_BAD_STEPS = 3
# float16 overflows by design until its loss scale has halved far enough.
MAX_BAD_STEPS_FLOAT16 = 25


class Monitor(TrainerCallback):
    def __init__(
        self, trainer: ManagedTrainer, held_out: Any, report: Reporter, stop: Callable[[], bool]
    ) -> None:
        self.last_checkpoint: Path | None = None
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
        control.should_save = bool(
            control.should_training_stop or overdue or (every and step % every == 0)
        )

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
        every = plan.spec.training.eval_every or plan.steps
        if len(self._held_out) and step % every == 0 and step < plan.steps:
            self._report(measured(step, self._trainer.held_out(self._held_out)))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        name = f"checkpoint-{state.global_step}"
        staged, folder = Path(args.output_dir) / name, self._job.task.attempt_folder / name
        self._job.ranks.wait_for_all()
        if self._job.ranks.is_first:
            manifest = seal(staged)
            publish(staged, folder)
            self._report(CheckpointSaved(step=state.global_step, folder=folder, manifest=manifest))
        self.last_checkpoint, self._saved_at = folder, time.monotonic()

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
    loss = means.pop("loss", math.nan) / means.pop("items", 1)
    others = {f"eval_{name}": finite_or_none(mean) for name, mean in means.items()}
    return HeldOutMeasured(step=step, loss=finite_or_none(loss), metrics=others)


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
