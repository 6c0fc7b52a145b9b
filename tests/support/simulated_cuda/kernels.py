"""Stand-ins for the kernels that only a GPU has. Each checks what the real one requires."""

from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention
from trl.kernels import chunked_logprob
from trl.trainer import utils

from tests.support.simulated_cuda.tensors import card_of, cards, current


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa=False
):
    """Computes what torch documents of its variable-length flash attention."""
    [number] = {card_of(tensor) for tensor in (query, key, value, cu_seq_q, cu_seq_k)}
    assert cards[number].capability >= (8, 0), "flash attention needs Ampere"
    assert query.dtype == key.dtype == value.dtype and query.dtype.itemsize == 2
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert all(tensor.stride(-1) == 1 for tensor in (query, key, value))
    assert enable_gqa or query.shape[1] == key.shape[1], "the heads differ without enable_gqa"
    cards[number].calls["varlen_attn"] += 1
    reach, outputs = window_size[0] if window_size[0] >= 0 else max_k, []
    for queries, keys in zip(pairwise(cu_seq_q.tolist()), pairwise(cu_seq_k.tolist()), strict=True):
        parts = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        places = torch.arange(len(parts[1]), device=query.device)
        behind = places[-len(parts[0]) :, None] - places
        output = scaled_dot_product_attention(
            *(part.transpose(0, 1)[None] for part in parts),
            (behind >= 0) & (behind <= reach),
            scale=scale,
            enable_gqa=True,
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def varlen_attn_of_torch_2_11(query, key, value, cu_seq_q, cu_seq_k, *most, scale, window_size):
    settings = {"scale": scale, "window_size": window_size}
    return varlen_attn(query, key, value, cu_seq_q, cu_seq_k, *most, **settings)


class _TritonKernel:
    """Runs TRL's plain torch version of a kernel, under the rules of a Triton launch."""

    def __init__(self, in_torch):
        self._in_torch = in_torch

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, tile, *args, enable_fp_fusion, **kwargs):
        number = card_of(tile)
        if not cards[number].has_compiler:
            raise RuntimeError("Failed to find C compiler. Please specify via CC.")
        # Triton launches on the current device. Only autograd's threads switch to a tensor's.
        if number != current[0] and torch._C._current_graph_task_id() < 0:
            raise ValueError("Pointer argument (at 0) cannot be accessed from Triton")
        cards[number].calls["triton"] += 1
        self._in_torch(tile, *args, **kwargs)


def install():
    varlen.varlen_attn = varlen_attn
    chunked_logprob._TRITON_AVAILABLE = True
    chunked_logprob.triton = SimpleNamespace(cdiv=lambda size, block: -(-size // block))
    chunked_logprob._forward_kernel = _TritonKernel(chunked_logprob._forward_tile)
    chunked_logprob._backward_kernel = _TritonKernel(chunked_logprob._backward_tile)
    chunked_logprob._MM_OUT_DTYPE = False  # the CPU's addmm has no `out_dtype`
    utils._supports_trl_loss_kernel = lambda *_: False
