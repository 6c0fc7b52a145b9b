"""The input and the output of an algorithm's held-out measure. Training and the report share it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from core.engine.batches import Batch
from core.graders import Grades


@dataclass(frozen=True)
class SequenceScores:
    """What one model makes of each of some sequences."""

    values: np.ndarray  # the log-probability of its trained tokens, or of its label, or its reward
    tokens: np.ndarray  # how many trained tokens it has
    example: np.ndarray  # the number of the example that it belongs to
    hits: np.ndarray  # how many of the model's predictions had the right token as the likeliest
    predictions: np.ndarray  # how many predictions it made
    divergence: np.ndarray | None = None  # from a teacher, summed over its trained tokens
    labels: np.ndarray | None = None  # the name of the label that a classifier gave it

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        names = [name for name, values in vars(parts[0]).items() if values is not None]
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})

    def per_example(self, values: np.ndarray) -> np.ndarray:
        """Adds up a value of each sequence over each example."""
        return np.bincount(self.example, values)


# Runs a model on a batch, and returns the `values` and the `hits` of its sequences. With a teacher,
# a hit is a token that both rank first, and their `divergence` follows. Training does so through
# its learner. The report uses the model's own forward pass, to share no fault with it.
ScoreBatch = Callable[[Batch], tuple[np.ndarray, ...]]


def label_scores(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Returns what a classifier's `ScoreBatch` gives: the log-probability of each row's label, and
    the number of the label that it chose."""
    log_probs = logits.float().log_softmax(dim=1).cpu()
    return torch.stack([log_probs[range(len(labels)), labels.cpu()], log_probs.argmax(dim=1)])


@dataclass(frozen=True)
class HeldOut:
    """What one model did on the held-out examples: its scores, or its completions' grades."""

    examples: Any
    scores: SequenceScores | None = None
    reference: SequenceScores | None = None  # the reference policy's scores, if there is one
    grades: Grades | None = None


@dataclass(frozen=True)
class Measures:
    """A model's held-out figures. Each array has one value for each example."""

    loss: np.ndarray | None = None
    # If given, `loss` is a sum over this many tokens, and is reported per token.
    tokens: np.ndarray | None = None
    # If given, how many of those tokens the model ranked first.
    top1_tokens: np.ndarray | None = None
    # Figures whose mean is reported, by name. Those that the spec class lists in `metrics` are also
    # measured during training.
    means: dict[str, np.ndarray] = field(default_factory=dict)
    # For a loss that is not per token: the sequences whose perplexity the report gives.
    desired_sequences: np.ndarray | None = None
    # For a classifier: each example's own label, and the label that it was given.
    labels: tuple[list[str], list[str]] | None = None


def grade_means(total: str, grades: Grades) -> dict[str, np.ndarray]:
    """Returns the weighted sum under the name `total`, and each grader's score as `total/NAME`."""
    scores = {f"{total}/{label}": np.array(values) for label, values in grades.scores.items()}
    return {total: np.array(grades.rewards)} | scores
