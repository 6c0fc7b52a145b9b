"""Stand-ins for the functions through which transformers' recurrent layers mix tokens.

Every family's file defines these functions under the same names, so each kind of layer is handled
once. The tree reaches them as a keyword argument, which the model passes down and activation
checkpointing remembers. Without that argument, a stand-in calls the model's own function.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.nn.functional import softplus

from core.engine.patching import Patch
from core.engine.recurrent.convolution import FlatTree, convolve
from core.engine.recurrent.delta_rule import delta_rule_chunk
from core.engine.recurrent.gated_norm import faster_gated_norm
from core.engine.recurrent.scan import Scanned, recomputed, scan
from core.engine.recurrent.segments import CHUNK, Call, schedule
from core.engine.tree import PrefixTree
from core.models.delta_kernels import model_files, uses_fla

TREE_ARGUMENT = "tree_indices"


class TreeIndices:
    """A tree, with the indices that its recurrent layers need. Each is made once for all layers."""

    def __init__(self, tree: PrefixTree) -> None:
        self.row = cache(partial(FlatTree.of, tree))
        self.schedule = cache(partial(schedule, tree))


def _convolution(
    stock: Callable,
    tree: TreeIndices,
    states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> torch.Tensor:
    row = tree.row(weight.shape[-1] - 1, states.device)
    # a plain one needs no recomputing
    run = partial(recomputed, convolve) if activation else convolve
    return run(stock, row, states, weight, bias, activation)


def _delta_rule(
    stock: Callable,
    tree: TreeIndices,
    *values: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    use_qk_l2norm_in_kernel: bool,
    **_: Any,
) -> Scanned:
    """Scans a gated delta layer, whose decay `g` is for each head or, in Kimi's, each channel."""

    def kernel(call: Call, state: torch.Tensor | None, *inputs: torch.Tensor) -> Scanned:
        return stock(
            *inputs[:3],
            g=inputs[3],
            beta=inputs[4],
            initial_state=state,
            output_final_state=call.continued is not None,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            cu_seqlens=call.starts,
        )

    if not g.is_cuda and g.dim() == 3 and use_qk_l2norm_in_kernel:
        plan = tree.schedule(g.device, longest=CHUNK)
        return scan(delta_rule_chunk, plan, values, [g, beta]), None
    plan = tree.schedule(g.device, packed=g.is_cuda and uses_fla(stock))
    return scan(kernel, plan, values, [g, beta]), None


def _mamba2(
    stock: Callable,
    tree: TreeIndices,
    *arguments: torch.Tensor,
    chunk_size: int,
    D: torch.Tensor,
    dt_bias: torch.Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    **_: Any,
) -> torch.Tensor:
    """Scans a Mamba 2 layer. Its time steps are computed first, so that padding's can be 0."""
    states, steps, rates, writes, reads = arguments
    steps = steps + dt_bias.to(steps.dtype)
    steps = (softplus(steps) if dt_softplus else steps).clamp(*dt_limit)

    def kernel(call: Call, state: torch.Tensor | None, *inputs: torch.Tensor) -> Scanned:
        states, writes, reads, steps = inputs
        # Work within a chunk grows with its square. mamba-ssm takes powers of two from 16.
        chunk = min(chunk_size, max(16, 1 << (call.shape[1] - 1).bit_length()))
        settings = {"D": D, "initial_states": state, "return_final_states": True}
        output, final = stock(states, steps, rates, writes, reads, chunk_size=chunk, **settings)
        return output, None if call.continued is None else final

    return scan(kernel, tree.schedule(steps.device), [states, writes, reads], [steps])


def _no_fused_mamba2(*_: Any, **__: Any) -> None:
    """Returns None in place of mamba-ssm's fused layer, so the model runs its separate steps."""


_STAND_INS: dict[str, Callable] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": _no_fused_mamba2,
}
# The other functions that a layer may call: they lead to those above, or run only with a cache.
_HARMLESS = {
    "apply_mask_to_padding_states",
    "causal_conv1d_forward",
    "mamba2_scan_forward",
    "torch_recurrent_gated_delta_rule",
    "recurrent_kimi_delta_attention",
}


class _StandIn:
    def __init__(self, stock: Callable, over_tree: Callable) -> None:
        self.stock, self._over_tree = stock, over_tree

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if tree := options.pop(TREE_ARGUMENT, None):
            return self._over_tree(self.stock, tree, *arguments, **options)
        return self.stock(*arguments, **options)


def stand_ins(model: torch.nn.Module) -> list[Patch]:
    """Returns the patches that let a model's recurrent layers take a tree, if it has any."""
    found: list[Patch] = []
    for names in model_files(model):
        for name in sorted(_STAND_INS.keys() & names.keys()):
            # A second model of the same family may already have its stand-ins in place.
            stock = names[name].stock if isinstance(names[name], _StandIn) else names[name]
            found.append((names, name, _StandIn(stock, _STAND_INS[name])))
    for module in model.modules() if found else ():
        # Skip layers whose `forward` accelerate has replaced in order to move tensors.
        if "forward" not in vars(module) and (faster := faster_gated_norm(module)):
            found.append((vars(module), "forward", faster))
    return found


def has_stand_ins(layer: torch.nn.Module) -> bool:
    """Returns whether a layer with a convolution mixes tokens only through the known functions."""
    names = vars(sys.modules[type(layer).__module__])
    code = inspect.unwrap(type(layer).forward).__code__
    called = {name for name in code.co_names if callable(names.get(name))}
    return "causal_conv1d_forward" in called and called <= _STAND_INS.keys() | _HARMLESS
