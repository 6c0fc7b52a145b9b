"""What an algorithm implements: its loss, its held-out measure, and the batches of a step.

What an algorithm needs (its head, its data, its metrics, other models) is declared on its class in
`core.spec`, where the API can read it without torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch

from core.algorithms.measures import HeldOut, Measures, ScoreBatch, SequenceScores
from core.engine.batches import Batch, Examples, collate, trained_mask
from core.learner import Learner, Loss, MeanOver, Outputs, ReferencePolicy
from core.learner.teacher import Teacher
from core.models.probe import Probe
from core.protocol.tasks import Reporter, Rollout
from core.spec.objective import Objective
from core.workspace.job import Job

Settings = TypeVar("Settings", bound=Objective)
EXAMPLES_AT_ONCE = 256  # of the held-out examples, which are padded into one batch


class Algorithm(ABC, Generic[Settings]):
    """The report makes one only to measure. Training also calls `begin`, and then takes steps."""

    mean_over: MeanOver = "sequences"
    """What `loss` is a mean over."""
    router_loss: ClassVar[bool] = True
    """Whether a mixture of experts adds its load-balancing loss to `loss`."""
    teacher: Teacher | None = None
    """Set by `begin` if a teacher runs on the learner's path, which must then serve it too."""

    def __init__(self, settings: Settings, job: Job) -> None:
        self.settings, self.job = settings, job
        self.samples: list[Rollout] = []  # completions of the latest step, for people to read

    @staticmethod
    @abstractmethod
    def loss(settings: Any, batch: Batch, outputs: Outputs) -> Loss:
        """Returns a micro-batch's mean loss and its metrics.

        Of sequences that run together, such as pairs, a micro-batch holds all the first ones and
        then all the second ones. In a whole batch they alternate.
        """

    @abstractmethod
    def measure(self, held_out: HeldOut) -> Measures:
        """Returns a model's figures on the held-out examples, for training and for the report."""

    def begin(self, learner: Learner, reference: ReferencePolicy | None, report: Reporter) -> None:
        """Prepares for training."""
        self.learner, self._reference = learner, reference

    def batches(self, examples: Examples, step: int) -> Iterator[Batch]:
        """Yields a batch for each optimizer update of a step. Steps are numbered from 0.

        Whatever the loss needs from other rows is computed here and put in the batch, since the
        loss sees only a micro-batch.
        """
        yield self.collate(examples)

    def forward_backward(self, batch: Batch) -> None:
        """Adds the gradient of the loss on one of the step's batches."""
        self.learner.forward_backward(
            batch,
            lambda micro_batch, outputs: self.loss(self.settings, micro_batch, outputs),
            mean_over=self.mean_over,
        )

    def observe_held_out(self, examples: Any) -> HeldOut:
        """Runs the model in training on the held-out examples, for `measure`."""
        return HeldOut(examples, self.score(examples, self.score_with_learner))

    def score(self, examples: Any, score_batch: ScoreBatch) -> SequenceScores:
        """Scores every sequence of the examples, which are a list or a data set."""
        parts = []
        for first, some in in_chunks(examples):
            part = self.score_sequences(self.collate(some), score_batch)
            parts.append(replace(part, example=part.example + first))
        return SequenceScores.joined(parts)

    def score_sequences(self, batch: Batch, score_batch: ScoreBatch) -> SequenceScores:
        """Scores the sequences of one held-out batch."""
        return score_once(batch, score_batch)

    def check_progress(self, steps_taken: int, *, is_last: bool) -> None:
        """Raises an error if the steps so far cannot have taught the model anything."""

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint must hold besides the learner's own state."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes back what `state` returned."""

    @property
    def reference(self) -> ReferencePolicy:
        assert self._reference, "the algorithm's spec class declares no reference policy"
        return self._reference

    def collate(self, examples: Examples) -> Batch:
        return collate(examples, self.job.tokenizer.pad_token_id, self.job.read_image)

    def probe(self, examples: Any) -> Probe:
        """Returns the inputs on which the exports must match the trained model."""
        return Probe.from_examples(examples, self.job.read_image).masked(self.job.plan.diffusion)

    def score_with_learner(self, batch: Batch) -> tuple[np.ndarray, ...]:
        """Training's `ScoreBatch`."""
        if self.settings.head == "score":
            scores = self.learner.predict(batch, "scores").scores.double().numpy()
            return scores, np.zeros_like(scores)
        outputs = self.learner.predict(batch, "log_probs", "is_top1")
        return row_sums(outputs.log_probs), row_sums(outputs.is_top1)


def score_once(batch: Batch, score_batch: ScoreBatch) -> SequenceScores:
    """Scores a batch's sequences in one pass, which predicts each of their trained tokens."""
    values, hits, *from_teacher = score_batch(batch)
    tokens, divergence = row_sums(trained_mask(batch)), next(iter(from_teacher), None)
    return SequenceScores(values, tokens, batch["example"].numpy(), hits, tokens, divergence)


def in_chunks(examples: Any) -> Iterator[tuple[int, Examples]]:
    """Yields the examples a few at a time, each list with the number of its first example."""
    for first in range(0, len(examples), EXAMPLES_AT_ONCE):
        last = min(first + EXAMPLES_AT_ONCE, len(examples))
        yield first, [examples[at] for at in range(first, last)]


def row_sums(values: torch.Tensor) -> np.ndarray:
    return values.sum(dim=1, dtype=torch.float64).cpu().numpy()
