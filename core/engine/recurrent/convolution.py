"""A short causal convolution over a prefix tree, in which each node sees its own ancestors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.nn.functional import conv2d
from transformers.activations import ACT2FN

from core.engine.gather import gather_rows
from core.engine.tree import PrefixTree


@dataclass(frozen=True)
class FlatTree:
    """The tree as one row, with the `reach` nodes that precede each branch put in front of it."""

    reach: int
    nodes: torch.Tensor  # the node in each slot
    zeros: torch.Tensor  # the slots that lie before the start of a sequence
    slots: torch.Tensor  # each node's own slot

    @classmethod
    def of(cls, tree: PrefixTree, reach: int, device: torch.device) -> Self:
        runs = [np.pad(b.path, (reach, 0), constant_values=-1)[b.shared :] for b in tree.branches]
        nodes = np.concatenate(runs)
        slots = np.flatnonzero(np.concatenate([np.arange(len(run)) >= reach for run in runs]))
        arrays = np.maximum(nodes, 0), np.flatnonzero(nodes < 0), slots
        return cls(reach, *(torch.from_numpy(array).to(device) for array in arrays))


def convolve(
    stock: Callable,
    row: FlatTree,
    states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
) -> torch.Tensor:
    """Takes and returns [1, channels, nodes], as the model's `stock` function does."""
    laid_out = gather_rows(states.squeeze(0).T, row.nodes).index_fill_(0, row.zeros, 0)
    if states.is_cuda:
        outputs = stock(laid_out.T[None], weight, bias, activation=activation).squeeze(0).T
        return gather_rows(outputs, row.slots).T[None]
    # As an image with its channels last, the row is convolved without being transposed twice.
    image = laid_out.to(weight.dtype)[None, None].permute(0, 3, 1, 2)
    image = conv2d(image, weight[:, None, None], bias, groups=len(weight))
    outputs = gather_rows(image.permute(0, 2, 3, 1).flatten(0, 2), row.slots - row.reach)
    outputs = ACT2FN[activation](outputs) if activation else outputs
    return outputs.to(states.dtype).T[None]
