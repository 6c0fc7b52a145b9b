"""What a loss function is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch

from core.engine.batches import Batch, trained_mask

MeanOver = Literal["tokens", "sequences"]


@dataclass(frozen=True)
class Outputs:
    """A model's outputs on a micro-batch. Its head decides which of them exist.

    A tensor of tokens is [sequences, positions], like the batch's own. Each value stands at the
    position of the token that it describes, and is 0 where no token is predicted.
    """

    tensors: dict[str, torch.Tensor]

    @property
    def log_probs(self) -> torch.Tensor:
        """The log-probability of each trained token; with the `masks` head, of each masked one."""
        return self.tensors["log_probs"]

    @property
    def is_top1(self) -> torch.Tensor:
        """1 where that token is the model's likeliest."""
        return self.tensors["is_top1"]

    @property
    def entropy(self) -> torch.Tensor:
        """The entropy of the distribution that each trained token is predicted from."""
        return self.tensors["entropy"]

    @property
    def values(self) -> torch.Tensor:
        """The value head's estimate for the state before each token, if the learner has one."""
        return self.tensors["values"]

    @property
    def scores(self) -> torch.Tensor:
        """One score for each sequence from the `score` head, or its logits from `labels`."""
        return self.tensors["scores"]


@dataclass(frozen=True)
class Loss:
    """A micro-batch's mean loss, and the values whose means over the step are its metrics."""

    value: torch.Tensor
    metrics: dict[str, torch.Tensor] = field(default_factory=dict)


LossFunction = Callable[[Batch, Outputs], Loss]


def count_items(batch: Batch, mean_over: MeanOver) -> int:
    """Returns how many trained tokens or sequences the batch's loss is a mean over."""
    return int(trained_mask(batch).sum()) if mean_over == "tokens" else len(batch["input_ids"])
