"""Replaying the decode step as a CUDA graph, once a probe has shown that it equals the eager step.

A graph has fixed shapes, so a step is padded to a shape that will last for many steps.
"""

import warnings
from collections.abc import Callable
from dataclasses import astuple
from functools import cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from core.engine.sampling.cache import StepShape

SMALLEST_SHAPE = StepShape(rows=8, prompts=1, group=1, prompt_tokens=128, own_tokens=128)
# A new graph costs about three eager steps, so a shape runs this many steps before it may shrink.
STEPS_BEFORE_SHRINKING = 32
# A replay runs the same kernels. Those that add with atomics may still round differently.
MOST_DIFFERENCE = 0.01


def can_replay(model: Any) -> bool:
    """Returns whether the whole model is on one GPU, which a graph needs."""
    weights = list(model.parameters())
    is_whole = not any(isinstance(weight, DTensor) for weight in weights)
    return is_whole and weights[0].is_cuda and len({weight.device for weight in weights}) == 1


class GraphedStep:
    """Runs a shape's first step eagerly, its second both ways, and the rest as replays.

    `forward` must read its inputs from tensors that stay in place. If no graph can be used,
    `refuse` is called with the reason, and all later steps are eager.
    """

    def __init__(self, capacity: StepShape, refuse: Callable[[str], None]) -> None:
        self._capacity, self._refuse, self._is_refused = capacity, refuse, False
        self._shape: StepShape | None = None
        self._steps = 0  # that have run at this shape
        self._graph: Any = None
        self._logits = torch.empty(0)  # which the graph writes

    def shape_for(self, needed: StepShape) -> StepShape:
        """Returns the shape that the next step is padded to."""
        if self._is_refused:
            return needed
        sizes = zip(astuple(needed), astuple(SMALLEST_SHAPE), astuple(self._capacity), strict=True)
        rounded = StepShape(*(min(max(_power_of_two(n), low), high) for n, low, high in sizes))
        shape = rounded
        if self._shape:
            shape = StepShape(*map(max, astuple(rounded), astuple(self._shape)))
            if self._steps >= STEPS_BEFORE_SHRINKING and 2 * _cost(rounded) <= _cost(shape):
                shape = rounded
        if shape != self._shape:
            self._shape, self._steps = shape, 0
            self._graph, self._logits = None, torch.empty(0)
        return shape

    def run(self, forward: Callable[[], torch.Tensor], states: list[torch.Tensor]) -> torch.Tensor:
        """Returns the step's logits. `states` are the tensors that a step changes in place."""
        self._steps += 1
        if self._is_refused:
            return forward()
        if self._steps == 1:
            return self._run_and_capture(forward)
        if self._steps == 2:
            return self._run_and_compare(forward, states)
        self._graph.replay()
        return self._logits

    def _run_and_capture(self, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            logits, has_synced = _watching_for_syncs(forward)
        torch.cuda.current_stream().wait_stream(stream)
        if has_synced:  # A capture would fail, and one that fails can leave CUDA unusable.
            self._give_up("its forward pass waits for values from the GPU")
            return logits
        self._graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._logits = forward()
        except RuntimeError as error:
            self._give_up(f"capturing it raised {type(error).__name__} ({str(error)[:200]})")
        return logits

    def _run_and_compare(
        self, forward: Callable[[], torch.Tensor], states: list[torch.Tensor]
    ) -> torch.Tensor:
        """Runs the step as a replay and eagerly, and gives up the graph if they differ.

        The inputs have changed since the capture, so any value that was frozen into the graph
        shows.
        """
        before = [state.clone() for state in states]
        self._graph.replay()
        replayed = _summary(self._logits, states)
        for state, saved in zip(states, before, strict=True):
            state.copy_(saved)
        del before
        logits = forward()
        differences = [
            (ours - eager).norm() / eager.norm().clamp(min=1e-6)
            for ours, eager in zip(replayed, _summary(logits, states), strict=True)
        ]
        difference = float(torch.stack(differences).max())
        if not difference <= MOST_DIFFERENCE:
            self._give_up(f"on a probe its replay differs from the eager step by {difference:.1%}")
        return logits

    def _give_up(self, reason: str) -> None:
        self._is_refused, self._graph, self._logits = True, None, torch.empty(0)
        self._refuse(reason)


def _summary(logits: torch.Tensor, states: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the logits and each row's norm of each state, as copies of the states may not fit."""
    norms = [state.flatten(1).norm(dim=1).float() for state in states]
    return [logits.float().nan_to_num(0, 0, 0), *norms]


def _watching_for_syncs(forward: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, bool]:
    """Returns the result of `forward`, and whether it made the host wait for the GPU."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            logits = forward()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    # torch gives this warning no class of its own.
    return logits, any("called a synchronizing" in str(each.message) for each in caught)


@cache
def _capture_stream(device: int) -> Any:
    """Returns one stream for all captures, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _cost(shape: StepShape) -> int:
    return shape.rows * (shape.prompt_tokens + shape.own_tokens)
