"""A job's training loop: its steps, their metrics, held-out measures, checkpoints and stopping."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from core.algorithms.base import Algorithm
from core.algorithms.measures import Measures
from core.data.measured import Measured
from core.engine.batches import Examples
from core.graders.failures import GradingError
from core.models.probe import Probe
from core.protocol.grading import UNMEASURED
from core.protocol.tasks import HeldOutMeasured, Note, Reporter, StepDone
from core.sizing.peak import peak_memory_bytes
from core.spec.job import JobSpec
from core.training.best import BestCheckpoint
from core.training.checkpoints import save_checkpoint
from core.training.checks import diverged
from core.training.grading import grade_held_out
from core.training.trial import trial_measure

MAX_BAD_STEPS = 3
# float16 overflows by design until its loss scale has halved far enough.
MAX_BAD_STEPS_FLOAT16 = 25


@dataclass
class TrainingLoop:
    algorithm: Algorithm[Any]  # which has begun, and so has its learner
    examples: Any
    held_out: Measured
    probe: Probe
    best: BestCheckpoint
    report: Reporter
    step: int  # how many steps have been taken
    checkpoints: list[Path] = field(default_factory=list)  # those written here, newest first

    def __post_init__(self) -> None:
        self._job, self._learner = self.algorithm.job, self.algorithm.learner
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)  # steps' tokens and seconds
        self._bad_steps = 0
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._is_between_steps = True  # whether the weights are those of a whole step
        name = f"checkpoint-{self.step}"
        resumed = [folder for folder in self._job.task.checkpoints if folder.name == name]
        self._is_unmeasured = any((folder / UNMEASURED).is_file() for folder in resumed)

    @property
    def is_finished(self) -> bool:
        return self.step >= self._job.plan.steps or self.best.is_final

    @property
    def waits_for_sweep(self) -> bool:
        """Whether the job is a trial at the end of a round, which its sweep must judge first."""
        trial = self._job.task.trial
        return trial is not None and (self.step >= trial.pause_at or self.is_finished)

    def run(self, stop: Callable[[], bool]) -> None:
        """Trains until the job is finished or `stop` returns true, and ends with a checkpoint.

        If grading fails, it saves the last whole step before it raises.
        """
        try:
            self._run(stop)
        except GradingError:
            if self._is_between_steps and self.step > self._saved_step:
                self._save()
            self._job.ranks.wait_for_all()  # a rank that ends takes the one that is saving with it
            raise

    def _run(self, stop: Callable[[], bool]) -> None:
        job, training = self._job, self._job.spec.training
        batches = shuffled_batches(self.examples, training.batch_size, training.seed, self.step)
        if self._is_unmeasured:
            self._measure_if_due()
            self._save()
        self._saved_at = time.monotonic()
        is_stopped = job.ranks.any(stop()) or self.waits_for_sweep
        while not (self.is_finished or is_stopped):
            examples, epoch = next(batches)
            began = time.monotonic()
            optimized, tokens = self._take_step(examples)
            unsaved_seconds = time.monotonic() - self._saved_at
            is_overdue = job.ranks.any(unsaved_seconds > job.task.checkpoint_seconds)
            is_stopped = job.ranks.any(stop()) or self.waits_for_sweep
            self._report_step(optimized | {"epoch": epoch}, tokens, time.monotonic() - began)
            self.algorithm.check_progress(self.step, is_last=False)
            self._measure_if_due()
            if is_stopped or is_overdue or self.is_finished or self._is_checkpoint_due():
                self._save()

    def _measure_if_due(self) -> None:
        self._is_unmeasured = True  # until the graders have answered
        if len(self.held_out) and self._job.plan.measures_at(self.step):
            self._follow_best(self.measure())
        elif len(self.held_out) and self.waits_for_sweep:
            self.measure()  # `keep_best` ignores it, as an uninterrupted run would not have it
        self._is_unmeasured = False

    def _save(self) -> None:
        folder = save_checkpoint(
            self.algorithm,
            self.step,
            self.best,
            self.probe,
            self.report,
            is_unmeasured=self._is_unmeasured,
        )
        self.checkpoints.insert(0, folder)
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def measure(self) -> HeldOutMeasured:
        """Measures the model on the held-out examples, and reports the result."""
        measures = self.algorithm.measure(self.algorithm.observe_held_out(self.held_out.examples))
        point = curve_point(self.step, measures, self._job.spec)
        trial, rows = self._job.task.trial, self.held_out.rows
        if self._job.spec.best_needs_completions:
            graded, graded_rows = grade_held_out(self._job, self._learner, self.report)
            for name, scores in graded.means.items():
                point.metrics[f"eval_{name}"] = finite_or_none(scores.mean())
            if trial and trial.metric in graded.means:
                measures, rows = graded, graded_rows
        if trial:
            point.for_sweep = trial_measure(measures, trial.metric, rows, self._job.plan)
        self.report(point)
        return point

    def _take_step(self, examples: Examples) -> tuple[dict[str, float], int]:
        """Returns the optimizer's metrics of the step's last update, and the step's tokens."""
        ranks, tokens = self._job.ranks, 0
        # Seeding by step makes dropout the same after a resume, whatever ran in between.
        seeds = np.random.SeedSequence([self._job.spec.training.seed, self.step])
        torch.manual_seed(int(seeds.generate_state(ranks.count)[ranks.rank]))
        for number, batch in enumerate(self.algorithm.batches(examples, self.step)):
            self._is_between_steps = False
            if number:  # it is known only now that the update before was not the step's last
                self._learner.optim_step(advance_schedule=False)
            self.algorithm.forward_backward(batch)
            tokens += int(batch["attention_mask"].sum())
        self.step, self._is_between_steps = self.step + 1, True
        return self._learner.optim_step(), tokens

    def _report_step(self, optimized: dict[str, float], tokens: int, seconds: float) -> None:
        self._recent.append((tokens, seconds))
        recent_tokens, recent_seconds = map(sum, zip(*self._recent, strict=True))
        means = self._learner.metrics.take_means()
        values = {"loss": means["loss"]} | optimized | means
        metrics = {name: finite_or_none(value) for name, value in values.items()}
        metrics |= {
            "tokens": tokens,
            "tokens_per_second": recent_tokens / recent_seconds,
            "device_memory_bytes": peak_memory_bytes(),
        }
        seconds_left = (self._job.plan.steps - self.step) * recent_seconds / len(self._recent)
        samples = self.algorithm.samples
        self.report(
            StepDone(step=self.step, metrics=metrics, seconds_left=seconds_left, samples=samples)
        )
        self._watch_for_nan(metrics)

    def _watch_for_nan(self, metrics: dict[str, float | None]) -> None:
        """Warns of a step that was skipped, and fails the job after several in a row."""
        if metrics["loss"] is not None and metrics["grad_norm"] is not None:
            self._bad_steps = 0
            return
        self._bad_steps += 1
        step, is_float16 = self.step, self._job.plan.dtype == "float16"
        if metrics["loss"] is None or not is_float16:
            message = f"Step {step} had a non-finite loss or gradient, and was skipped."
            self.report(Note(type="step_skipped", level="warn", message=message))
        limit = MAX_BAD_STEPS_FLOAT16 if is_float16 else MAX_BAD_STEPS
        if self._bad_steps >= min(limit, self._job.plan.steps):
            raise diverged(f"at every step from step {step - self._bad_steps + 1} to step {step}")

    def _follow_best(self, point: HeldOutMeasured) -> None:
        spec, best, step = self._job.spec, self.best, self.step
        if spec.training.keep_best is None:
            return
        is_lower = spec.is_lower_better(spec.best_metric)
        best.consider(point, spec.best_metric, spec.training.keep_best, lower_is_better=is_lower)
        if best.is_final and step < self._job.plan.steps:
            message = (
                f"Stopping early at step {step}: the held-out {spec.best_metric} has not improved "
                f"in {best.measures_since} measures. The best was at step {best.step}."
            )
            self.report(Note(type="stopped_early", message=message, data={"step": step}))

    def _is_checkpoint_due(self) -> bool:
        every = self._job.spec.training.checkpoint_every
        is_regular = every is not None and self.step % every == 0
        return is_regular or self._job.plan.keeps_epoch_at(self.step) or self.best.step == self.step


def shuffled_batches(
    examples: Any, batch_size: int, seed: int, first_step: int = 0
) -> Iterator[tuple[Examples, float]]:
    """Yields each step's examples without end, and the number of epochs done after that step.

    The order depends only on the seed and the epoch. It is that of transformers' Trainer, which
    wrote the checkpoints of earlier releases, so those resume on the rows that they would have had.
    """
    steps = math.ceil(len(examples) / batch_size)
    first_epoch, skipped = divmod(first_step, steps)
    for epoch in count(first_epoch):
        generator = torch.Generator().manual_seed(seed + epoch)
        order = torch.randperm(len(examples), generator=generator)
        for number in range(skipped if epoch == first_epoch else 0, steps):
            rows = order[number * batch_size : (number + 1) * batch_size].tolist()
            yield [examples[row] for row in rows], epoch + (number + 1) / steps


def curve_point(step: int, measures: Measures, spec: JobSpec) -> HeldOutMeasured:
    """Returns the means of the held-out measures that the algorithm declares as its metrics."""
    assert spec.objective
    declared = spec.objective.metric_names
    means = {name: values.mean() for name, values in measures.means.items() if name in declared}
    tokens = 1 if measures.tokens is None else measures.tokens.mean()
    # The report has no such figure, so its curve exists only if training measures the last step.
    if measures.top1_tokens is not None and spec.training.measures_last_step:
        means["mean_token_accuracy"] = measures.top1_tokens.mean() / tokens
    loss = None if measures.loss is None else finite_or_none(measures.loss.mean() / tokens)
    metrics = {f"eval_{name}": finite_or_none(mean) for name, mean in means.items()}
    return HeldOutMeasured(step=step, loss=loss, metrics=metrics)


def finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
