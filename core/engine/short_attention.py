"""Attention over a prefix tree of short sequences on a CPU, in matrix products.

torch's fused kernel computes up to 512 keys' scores at once, hidden or not, and shares its backward
pass among no more threads than there are key heads. Here a few queries at a time meet only the keys
that come before them, and the heads that share their keys go through one product. The attention
weights are kept for the backward pass, so this serves only where they are few.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from core.engine.kernel_choice import kernels_in_use
from core.engine.layout import Blocks

MOST_KEYS = 512
QUERIES_AT_ONCE = 64


class _Chunk(NamedTuple):
    rows: slice  # of the queries, which have a row for each node and each head of its group
    keys: slice
    mask: torch.Tensor  # [nodes, 1, keys], added to the scores of the last keys


def suits(value: torch.Tensor, blocks: Blocks) -> bool:
    """Whether to use `attend`. On a CPU with 16-bit arithmetic, torch's kernel is faster."""
    if not value.is_cpu or max(block.keys for block in blocks.blocks) > MOST_KEYS:
        return False
    return value.dtype == torch.float32 or kernels_in_use().of(value.dtype).many_rows == "widened"


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, blocks: Blocks, scale: float | None
) -> torch.Tensor:
    """Takes [1, heads, nodes, width], and returns [1, nodes, heads, width]."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    with torch.autocast("cpu", enabled=False):
        return _Attention.apply(query, key, value, blocks, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        query, key, value, ctx.blocks, ctx.scale = inputs
        _, key_heads, nodes, _ = key.shape
        queries = _by_key_head(query[0], key_heads, ctx.scale)
        keys, values = (_of_blocks(states, ctx.blocks) for states in (key, value))
        ctx.chunks = list(_chunks(ctx.blocks, query.shape[1] // key_heads))
        weights, outputs = [], []
        for rows, seen, mask in ctx.chunks:
            scores = torch.bmm(queries[:, rows], keys[:, seen].mT)
            scores.unflatten(1, (len(mask), -1))[..., -mask.shape[2] :].add_(mask)
            weights.append(torch.softmax(scores, dim=2, out=scores))
            outputs.append(torch.bmm(scores, values[:, seen]))
        ctx.save_for_backward(queries, keys, values, *weights)
        return _by_node(torch.cat(outputs, dim=1), nodes).to(value.dtype)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        queries, keys, values, *kept = ctx.saved_tensors
        nodes, of_outputs = gradient.shape[1], _by_key_head(gradient[0].transpose(0, 1), len(keys))
        of_queries, of_keys, of_values = [], torch.zeros_like(keys), torch.zeros_like(values)
        for (rows, seen, _), weights in zip(ctx.chunks, kept, strict=True):
            of_output = of_outputs[:, rows]
            of_values[:, seen].add_(torch.bmm(weights.mT, of_output))
            of_weights = torch.bmm(of_output, values[:, seen].mT)
            of_scores = torch._softmax_backward_data(of_weights, weights, 2, weights.dtype)
            of_queries.append(torch.bmm(of_scores, keys[:, seen]))
            of_keys[:, seen].add_(torch.bmm(of_scores.mT, queries[:, rows]))
        of_query = _by_node(torch.cat(of_queries, dim=1), nodes, ctx.scale).transpose(1, 2)
        of_key, of_value = (_of_nodes(each, ctx.blocks, nodes) for each in (of_keys, of_values))
        return of_query, of_key, of_value, None, None


def _chunks(blocks: Blocks, group: int) -> Iterator[_Chunk]:
    """Cuts each block's queries into runs. Nodes are in depth-first order, so a query sees no
    key that comes after it."""
    causal = torch.full((QUERIES_AT_ONCE, QUERIES_AT_ONCE), -torch.inf).triu_(1)[:, None]
    first_query = first_key = 0
    for block in blocks.blocks:
        for start in range(0, block.queries, QUERIES_AT_ONCE):
            end = min(start + QUERIES_AT_ONCE, block.queries)
            seen = block.keys - block.queries + end
            if block.mask is None:
                mask = causal[: end - start, :, : end - start]
            else:
                mask = block.mask[0, 0, start:end, None, :seen]
            rows = slice((first_query + start) * group, (first_query + end) * group)
            yield _Chunk(rows, slice(first_key, first_key + seen), mask)
        first_query, first_key = first_query + block.queries, first_key + block.keys


def _by_key_head(states: torch.Tensor, key_heads: int, factor: float = 1.0) -> torch.Tensor:
    """Turns [heads, nodes, width] into [key heads, nodes * group, width], in float32."""
    grouped = states.unflatten(0, (key_heads, -1)).transpose(1, 2).float()
    return torch.mul(grouped, factor, out=grouped.new_empty(grouped.shape)).flatten(1, 2)


def _by_node(states: torch.Tensor, nodes: int, factor: float = 1.0) -> torch.Tensor:
    """Turns [key heads, nodes * group, width] into [1, nodes, heads, width]."""
    grouped = states.unflatten(1, (nodes, -1)).transpose(0, 1)
    _, key_heads, group, width = grouped.shape
    result = states.new_empty(1, nodes, key_heads * group, width)
    torch.mul(grouped, factor, out=result.view(grouped.shape))
    return result


def _of_blocks(states: torch.Tensor, blocks: Blocks) -> torch.Tensor:
    """Returns each block's keys or values, one block after another, in float32."""
    heads = states[0].float().contiguous()
    return heads if blocks.keys is None else heads.index_select(1, blocks.keys)


def _of_nodes(of_blocks: torch.Tensor, blocks: Blocks, nodes: int) -> torch.Tensor:
    """Returns the gradient of the states that `_of_blocks` was given."""
    if blocks.keys is None:
        return of_blocks[None]
    rows = of_blocks.transpose(0, 1).contiguous()
    summed = rows.new_zeros(nodes, *rows.shape[1:]).index_add_(0, blocks.keys, rows)
    return summed.transpose(0, 1)[None]
