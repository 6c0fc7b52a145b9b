"""Choosing a job's path: the fast one, once it has agreed with the stock one on a small probe."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from core.engine import attention
from core.engine.batches import Examples
from core.engine.paths import FastPath, StockPath
from core.engine.sharding import local
from core.engine.support import is_causal, stock_path_notice, why_not_served
from core.models.heads import unwrapped
from core.protocol.tasks import Note, Reporter
from core.spec.plan import Plan
from core.spec.weights import EightBit

SAMPLED_OF_A_GRADIENT = 4096
# The outputs of a batch of examples, on a path.
Run = Callable[[StockPath, Examples], torch.Tensor]


@dataclass(frozen=True)
class Gap:
    outputs: float  # the mean difference of log-probabilities or scores
    gradients: float  # the norm of the difference, over that of the stock path's


# Attending to a wrong token gives gaps near 1. int8 picks its outliers from the whole batch.
IN_32_BITS, IN_16_BITS, IN_8_BITS = Gap(1e-3, 1e-2), Gap(0.08, 0.2), Gap(0.15, 0.5)


def choose_path(
    plan: Plan, model: Any, ids: list[int], run: Run, report: Reporter, any_rank: Callable
) -> StockPath:
    """`ids` are some of the job's own tokens."""
    # A plan that was stored without the setting has not looked at the model.
    if not plan.spec.training.fast_path or not is_causal(unwrapped(model)):
        return StockPath()
    if reason := why_not_served(unwrapped(model), plan.spec.training.max_length):
        report(Note(type="fast_path", level="warn", message=stock_path_notice(reason)))
        return StockPath()
    most = IN_32_BITS if plan.dtype == "float32" else IN_16_BITS
    most = IN_8_BITS if isinstance(plan.spec.quantization, EightBit) else most
    examples = _probe(ids, min(plan.spec.training.max_length, 12))
    stock = _observe(model, StockPath(), run, examples)
    candidates = _candidates(plan)
    for path in candidates:
        fault = _fault(stock, model, path, run, examples, most)
        if not any_rank(fault is not None):
            return path
        fault = fault or "it failed the probe on another device"
        message = f"The variable-length kernel is not used: {fault}."
        message = stock_path_notice(fault) if path is candidates[-1] else message
        report(Note(type="fast_path", level="warn", message=message))
    return StockPath()


def _candidates(plan: Plan) -> list[FastPath]:
    if plan.attention == "eager":
        return [FastPath(attention.EAGER)]
    has_varlen = plan.device.kind == "cuda" and plan.dtype != "float32"
    return [FastPath(attention.VARLEN)] * has_varlen + [FastPath(attention.SDPA)]


def _probe(ids: list[int], length: int) -> Examples:
    """Two sequences that share a start, and one that shares nothing."""
    tokens, half = list(islice(cycle(ids), 2 * length)), length // 2
    sequences = [tokens[:length], tokens[:half] + tokens[half + 1 : length], tokens[-half - 1 :]]
    return [{"input_ids": [s], "trained": [[at > 0 for at in range(len(s))]]} for s in sequences]


def _fault(
    stock: list[torch.Tensor], model: Any, path: FastPath, run: Run, examples: Examples, most: Gap
) -> str | None:
    try:
        fast = _observe(model, path, run, examples)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # any architecture may come here
        return f"its probe raised {type(error).__name__} ({str(error)[:200]})"
    if not all(values.isfinite().all() for values in stock):
        return None  # the weights are at fault, and training will say so
    outputs = float((fast[0] - stock[0]).abs().sum() / stock[0].count_nonzero().clamp(min=1))
    gradients = float((fast[1] - stock[1]).norm() / stock[1].norm().clamp(min=1e-6))
    if outputs <= most.outputs and gradients <= most.gradients:
        return None
    return (
        f"on a probe its outputs differ from the stock path's by {outputs:.2g}, and its gradients "
        f"by {gradients:.0%}"
    )


def _observe(model: Any, path: StockPath, run: Run, examples: Examples) -> list[torch.Tensor]:
    """The outputs, and a sample of each gradient: a copy of them all might not fit."""
    model.eval()
    try:
        with path.training(model):
            outputs = run(path, examples)
            outputs.sum().backward()
        samples = [_sample(p).float().cpu() for p in model.parameters() if p.requires_grad]
    finally:
        model.zero_grad()
    return [outputs.detach().float().cpu(), torch.cat(samples)]


def _sample(parameter: torch.nn.Parameter) -> torch.Tensor:
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    flat = local(gradient).flatten()
    return flat[:: len(flat) // SAMPLED_OF_A_GRADIENT | 1].clone()
