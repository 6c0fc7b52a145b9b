"""Attention over a prefix tree, as one of transformers' attention implementations.

The model sees one row that holds every node. Queries, keys and values are [1, heads, nodes, width].
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention import varlen
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from core.engine import short_attention
from core.engine.gather import gather_rows
from core.engine.layout import TreeMask
from core.engine.tree import PrefixTree

EAGER, SDPA, VARLEN = "prefix_tree_eager", "prefix_tree_sdpa", "prefix_tree_varlen"
# Past this, a variable-length kernel's copies of keys and their gradients grow too large.
MOST_COPIES = 4
_tree: ContextVar[PrefixTree] = ContextVar("tree")


@contextmanager
def over(tree: PrefixTree) -> Iterator[None]:
    """Makes forward passes inside the block attend over this tree.

    The backward pass may come after the block, since the layers that it recomputes keep their mask.
    """
    token = _tree.set(tree)
    try:
        yield
    finally:
        _tree.reset(token)


def _tree_mask(*, mask_function: Callable, device: torch.device, **_: Any) -> TreeMask:
    return TreeMask(_tree.get(), mask_function, device)


def _attend(
    kernel: Callable,
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: TreeMask,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    return kernel(module, query, key, value, attention_mask, **settings), None


def _eager(module: Any, *inputs: Any, **settings: Any) -> torch.Tensor:
    """Attends with the model's own function, which knows of its soft-capping and its sinks."""
    kernel = sys.modules[type(module).__module__].eager_attention_forward
    return _in_blocks(partial(kernel, module, **settings), *inputs, needs_masks=True)


def _sdpa(module: Any, *inputs: Any, **settings: Any) -> torch.Tensor:
    _refuse_extras(settings)
    query, key, value, tree_mask = inputs
    blocks = tree_mask.blocks(value, needs_masks=False)
    is_plain = not settings.get("dropout") and not tree_mask.looks_ahead
    if is_plain and short_attention.suits(value, blocks):
        return short_attention.attend(query, key, value, blocks, settings.get("scaling"))
    return _in_blocks(partial(_sdpa_block, module, **settings), *inputs, needs_masks=False)


def _varlen(module: Any, *inputs: Any, **settings: Any) -> torch.Tensor:
    query, key, value, tree_mask = inputs
    suits = tree_mask.window and tree_mask.copies <= MOST_COPIES and not settings.get("dropout")
    if not (suits and has_varlen_kernel(key, value)):
        return _sdpa(module, *inputs, **settings)
    _refuse_extras(settings)
    attend = partial(_in_spans, tree_mask=tree_mask, scale=settings.get("scaling"))
    if tree_mask.copies > 2 and torch.is_grad_enabled():  # keep the keys, and not their copies
        attend = partial(checkpoint, attend, use_reentrant=False)
    return attend(query.to(value.dtype), key.to(value.dtype), value)


def has_varlen_kernel(key: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether torch's variable-length flash attention supports these keys and values."""
    width = value.shape[-1]
    is_16_bit = value.is_cuda and value.dtype.itemsize == 2
    return (
        is_16_bit and _is_ampere(value.device) and key.shape[-1] == width <= 256 and not width % 8
    )


@cache
def _is_ampere(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


def _in_spans(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    tree_mask: TreeMask,
    scale: float | None,
) -> torch.Tensor:
    """Attends with one call of the variable-length kernel.

    Where a span has fewer queries than keys, the kernel takes the queries to be the last.
    """
    spans = tree_mask.spans(query.device)
    assert tree_mask.window
    keys, values = _by_node(key, spans.keys), _by_node(value, spans.keys)
    groups = query.shape[1] // key.shape[1]
    options: dict[str, Any] = {}
    if _takes_grouped_keys(varlen.varlen_attn):
        options["enable_gqa"] = groups > 1
    elif groups > 1:
        keys, values = (_for_each_head(states, groups) for states in (keys, values))
    output: Any = varlen.varlen_attn(
        _by_node(query, None),
        keys,
        values,
        spans.query_starts,
        spans.key_starts,
        spans.most_queries,
        spans.most_keys,
        scale=scale,
        window_size=(-1 if tree_mask.is_causal else tree_mask.window - 1, 0),
        **options,
    )
    return output[None]


@cache
def _takes_grouped_keys(kernel: Callable) -> bool:
    """Returns whether the kernel has `enable_gqa`, which torch 2.11's lacks."""
    try:
        inspect.signature(kernel).bind_partial(enable_gqa=True)
    except TypeError:
        return False
    return True


def _for_each_head(states: torch.Tensor, groups: int) -> torch.Tensor:
    """Repeats each head of [nodes, heads, width] for the query heads that share it."""
    return states[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2).contiguous()


def _in_blocks(kernel: Callable, *inputs: Any, needs_masks: bool) -> torch.Tensor:
    query, key, value, tree_mask = inputs
    found = tree_mask.blocks(value, needs_masks=needs_masks)
    # Use `split` and not slices, because each slice's gradient would be as large as the whole.
    queries = _by_node(query, None).split([block.queries for block in found.blocks])
    sizes = [block.keys for block in found.blocks]
    keys, values = (_by_node(states, found.keys).split(sizes) for states in (key, value))
    outputs = []
    for block, *parts in zip(found.blocks, queries, keys, values, strict=True):
        ancestors = block.keys - block.queries if block.mask is None else 0
        if ancestors:
            parts[0] = pad(parts[0], (0, 0, 0, 0, ancestors, 0))
        output, _ = kernel(*(part[None].transpose(1, 2) for part in parts), block.mask)
        outputs.append(output[:, ancestors:] if ancestors else output)
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]


def _sdpa_block(module: Any, *inputs: Any, **settings: Any) -> tuple[torch.Tensor, None]:
    query, key, value, mask = inputs
    if query.is_cuda:
        return sdpa_attention_forward(module, *inputs, **settings)
    # With a mask, transformers copies the keys for each head. The CPU's kernel has no need of that.
    output = scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout_p=settings.get("dropout", 0.0),
        is_causal=mask is None,
        scale=settings.get("scaling"),
        enable_gqa=True,
    )
    return output.transpose(1, 2), None


def _by_node(states: torch.Tensor, index: torch.Tensor | None) -> torch.Tensor:
    """Returns the states as [nodes, heads, width], of the nodes in `index` or of all."""
    nodes = states.squeeze(0).transpose(0, 1)
    return nodes if index is None else gather_rows(nodes, index)


def _refuse_extras(settings: dict[str, Any]) -> None:
    for name in ("softcap", "s_aux", "position_bias"):
        if settings.get(name) is not None:
            raise NotImplementedError(f'its attention has a {name}, which needs "eager"')


for _name, _function in ((EAGER, _eager), (SDPA, _sdpa), (VARLEN, _varlen)):
    AttentionInterface.register(_name, partial(_attend, _function))
    AttentionMaskInterface.register(_name, _tree_mask)
