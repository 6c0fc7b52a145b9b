"""Chooses a job's path. The fast one is used once it has matched the stock one on a small probe."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch

from core.engine import attention
from core.engine.batches import Examples
from core.engine.paths import FastPath, StockPath
from core.engine.sharding import local
from core.engine.support import is_causal, recurrent_layers, stock_path_notice, why_not_served
from core.models.delta_kernels import settle_delta_kernels
from core.models.heads import unwrapped
from core.protocol.tasks import Note, Reporter
from core.spec.plan import Plan
from core.spec.weights import EightBit

SAMPLED_OF_A_GRADIENT = 4096
# Runs examples on a path, and returns a row of outputs for each sequence.
Run = Callable[[StockPath, Examples], torch.Tensor]


@dataclass(frozen=True)
class Gap:
    """How far the fast path may differ from the stock one."""

    outputs: float  # the mean difference of log-probabilities or scores
    gradients: float  # the norm of the difference, over that of the stock path's


# Attending to a wrong token gives gaps near 1. int8 picks its outliers from the whole batch.
IN_32_BITS, IN_16_BITS, IN_8_BITS = Gap(1e-3, 1e-2), Gap(0.08, 0.2), Gap(0.15, 0.5)


def choose_path(
    plan: Plan,
    model: Any,
    ids: list[int],
    run: Run,
    report: Reporter,
    any_rank: Callable,
    with_image: Examples | None = None,
) -> StockPath:
    """Returns the path to train on. `ids` are some of the job's own tokens, for the probe.

    In a job with images, both paths also run the examples `with_image`.
    """
    if plan.device.kind == "cuda" and (problem := settle_delta_kernels(model, plan.dtype)):
        message = f"The gated delta layers run in plain torch, which is much slower: {problem}."
        report(Note(type="linear_attention_unavailable", level="warn", message=message))
    # A plan from before this setting existed has not checked the model, so check it here.
    if not plan.spec.training.fast_path or not is_causal(unwrapped(model)):
        return StockPath()
    if reason := why_not_served(unwrapped(model), plan.spec.training.max_length):
        report(Note(type="fast_path", level="warn", message=stock_path_notice(reason)))
        return StockPath()
    most = IN_32_BITS if plan.dtype == "float32" else IN_16_BITS
    most = IN_8_BITS if isinstance(plan.spec.quantization, EightBit) else most
    examples = _probe(ids, min(plan.spec.training.max_length, 12))
    probes = [examples, with_image] if with_image else [examples]
    stock = [(_observe(model, StockPath(), run, each), each) for each in probes]
    candidates = _candidates(plan)
    for path in candidates:
        faults = [_fault(observed, model, path, run, each, most) for observed, each in stock]
        fault = next(filter(None, faults), None)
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
    if plan.device.kind == "cuda" and plan.dtype != "float32":
        return [FastPath(attention.VARLEN), FastPath(attention.SDPA)]
    return [FastPath(attention.SDPA)]


def _probe(ids: list[int], length: int) -> Examples:
    """Returns two unrelated pairs of sequences. Those of a pair share their first half."""
    tokens, sequences = list(islice(cycle(ids), 2 * length)), []
    for whole in (tokens[:length], tokens[-(length // 2) - 1 :]):
        half = len(whole) // 2
        sequences += [whole, whole[:half] + whole[: half - 1 : -1]]
    return [{"input_ids": [s], "trained": [[at > 0 for at in range(len(s))]]} for s in sequences]


def _fault(
    stock: list[torch.Tensor], model: Any, path: FastPath, run: Run, examples: Examples, most: Gap
) -> str | None:
    """Returns what is wrong with the fast path on the probe, or None if it matches."""
    try:
        fast = _observe(model, path, run, examples)
        leaks = bool(recurrent_layers(unwrapped(model))) and _leaks(model, path, run, examples)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an unknown architecture may raise anything
        return f"its probe raised {type(error).__name__} ({str(error)[:200]})"
    if not all(values.isfinite().all() for values in stock):
        return None  # the weights are at fault, and training will say so
    if leaks:
        return "on a probe its layers carry state from one sequence into another"
    outputs = float((fast[0] - stock[0]).abs().sum() / stock[0].count_nonzero().clamp(min=1))
    gradients = float((fast[1] - stock[1]).norm() / stock[1].norm().clamp(min=1e-6))
    if outputs <= most.outputs and gradients <= most.gradients:
        return None
    return (
        f"on a probe its outputs differ from the stock path's by {outputs:.2g}, and its gradients "
        f"by {gradients:.0%}"
    )


def _leaks(model: Any, path: FastPath, run: Run, examples: Examples) -> bool:
    """Returns whether a sequence that forks from another depends on tokens that are not its own.

    The gradient at such a token's embedding must be exactly 0 in any precision, so this finds leaks
    that are smaller than the rounding of 16 bits.
    """
    assert path.last_tree
    paths = path.last_tree.paths
    in_order = sorted(range(len(paths)), key=lambda row: paths[row][-1])
    # Every rank runs every pass, since a sharded model's ranks gather its layers together.
    reached = {row: _reached_nodes(model, path, run, examples, row) for row in in_order[1::2]}
    return any(nodes - set(paths[row].tolist()) for row, nodes in reached.items())


def _reached_nodes(model: Any, path: FastPath, run: Run, examples: Examples, row: int) -> set[int]:
    """Returns the nodes whose embeddings get a gradient from the outputs of one sequence."""
    offsets: list[torch.Tensor] = []

    def add_offset(_: Any, __: Any, embedded: torch.Tensor) -> torch.Tensor:
        offsets.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + offsets[-1]

    embedding = unwrapped(model).get_input_embeddings()
    try:
        with path.training(model), embedding.register_forward_hook(add_offset):
            run(path, examples)[row].sum().backward()
    finally:
        model.zero_grad()
    assert offsets[0].grad is not None
    return set(offsets[0].grad[0].any(dim=-1).nonzero()[:, 0].tolist())


def _observe(model: Any, path: StockPath, run: Run, examples: Examples) -> list[torch.Tensor]:
    """Runs the probe, and returns its outputs and a sample of each gradient.

    A whole copy of the gradients might not fit in memory.
    """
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
