"""A stand-in for flash-linear-attention's gated delta kernels, which checks what they require."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise

import torch

from tests.support.simulated_cuda.tensors import card_of, cards


def gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
):
    """Computes the rule token by token, for rows or for sequences that are packed into one row."""
    given = [t for t in (q, k, v, g, beta, initial_state, cu_seqlens) if t is not None]
    [number] = set(map(card_of, given))
    if not cards[number].has_compiler:
        raise RuntimeError("Failed to find C compiler. Please specify via CC.")
    assert q.dtype == k.dtype == v.dtype and beta.shape == g.shape == v.shape[:3]
    assert use_qk_l2norm_in_kernel and (cu_seqlens is None or len(q) == 1)
    rows, width, heads = g.shape
    starts = range(0, rows * width + 1, width) if cu_seqlens is None else cu_seqlens.tolist()
    assert starts[-1] == rows * width
    assert initial_state is None or len(initial_state) == len(starts) - 1
    cards[number].calls["fla"] += 1
    cards[number].calls["fla_packed"] += cu_seqlens is not None and initial_state is not None
    dtype, outputs, finals = q.dtype, [], []
    q, k, v, g, beta = (tensor.flatten(0, 1).float() for tensor in (q, k, v, g, beta))
    q, k = (t * (t.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt() for t in (q, k))
    q, k = (t.repeat_interleave(heads // t.shape[1], dim=1) for t in (q, k))
    for sequence, (start, end) in enumerate(pairwise(starts)):
        state = k.new_zeros(heads, k.shape[-1], v.shape[-1])
        state = state if initial_state is None else initial_state[sequence]
        for at in range(start, end):
            key, state = k[at][..., None], state * g[at].exp()[:, None, None]
            update = beta[at][:, None] * (v[at] - (state * key).sum(dim=1))
            state = state + key * update[:, None]
            outputs.append((state * q[at][..., None]).sum(dim=1) * q.shape[-1] ** -0.5)
        finals.append(state)
    output = torch.stack(outputs).unflatten(0, (rows, width)).to(dtype)
    return output, torch.stack(finals) if output_final_state else None


def install():
    """Makes the package importable. Call it before a model's file is imported."""
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
    module.chunk_gated_delta_rule = module.fused_recurrent_gated_delta_rule = gated_delta_rule
