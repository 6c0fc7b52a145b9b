"""Runs a recurrent kernel over a prefix tree, and hands each segment its parent's final state."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from core.engine.gather import gather_rows
from core.engine.recurrent.segments import Call, Schedule

Scanned = tuple[torch.Tensor, torch.Tensor | None]  # outputs, and final states if they are needed
# It takes a call, the initial states or None, and inputs of the shape [rows, columns, ...].
Kernel = Callable[..., Scanned]


def scan(
    kernel: Kernel, plan: Schedule, values: Sequence[torch.Tensor], gates: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Returns the kernel's output for each node. Inputs and output are [1, nodes, ...].

    The kernel gets `values` and then `gates`. Padding has gates of 0, which must leave the state as
    it is.
    """
    inputs = [gather_rows(tensor.squeeze(0), plan.nodes) for tensor in (*values, *gates)]
    for gate in inputs[len(values) :]:
        gate.index_fill_(0, plan.padding, 0)
    # One gather and a split, because the gradient of each slice would be as large as the whole.
    sizes = [call.shape[0] * call.shape[1] for level in plan.levels for call in level]
    parts = zip(*(tensor.split(sizes) for tensor in inputs), strict=True)
    outputs, states = [], None
    for level in plan.levels:
        finals = []
        for call in level:
            run = partial(recomputed, _run) if call.is_recomputed else _run
            output, final = run(kernel, call, states, *next(parts))
            outputs.append(output)
            if final is not None:
                finals.append(final)
        states = _joined(finals) if finals else None
    return gather_rows(_joined(outputs), plan.slots)[None]


def recomputed(function: Callable, *arguments: Any) -> Any:
    """Calls a function that draws no random numbers, and keeps only its inputs for the gradient."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def _run(kernel: Kernel, call: Call, states: torch.Tensor | None, *inputs: torch.Tensor) -> Scanned:
    initial = None
    if states is not None and call.parents is not None:
        initial = gather_rows(states, call.parents)
    output, final = kernel(call, initial, *(tensor.unflatten(0, call.shape) for tensor in inputs))
    if final is not None and call.continued is not None and len(call.continued) < len(final):
        final = gather_rows(final, call.continued)
    return output.flatten(0, 1), final


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
