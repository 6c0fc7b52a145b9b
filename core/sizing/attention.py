"""The memory that attention takes for one token in one layer, which depends on its kernel."""

from typing import TYPE_CHECKING

from core.engine import short_attention
from core.engine.layout import small_block
from core.sizing.shape import Shape
from core.spec.weights import DTYPE_BYTES

if TYPE_CHECKING:
    from core.sizing.memory import Load

# On the fast path a shared prefix's keys are copied for each block that attends to them.
KEY_COPIES = 1.25


def score_bytes(shape: Shape, load: "Load") -> float:
    size = DTYPE_BYTES[load.dtype]
    copies = (size == 2) + shape.soft_capped + 2 * shape.attention_dropout
    return count_scores(shape, load) * (4 + size * copies)


def count_scores(shape: Shape, load: "Load") -> int:
    """Returns how many attention scores a token has in memory at once."""
    keys = load.longest
    if load.is_fast:  # short branches share a block
        small = small_block(load.kind, is_eager=True)
        keys = max(keys, min(load.shared_prefix + max(small, load.shared_prefix), load.tokens))
    return shape.heads * keys * _holds_scores(shape, load)


def attention_width(shape: Shape, load: "Load") -> float:
    """Returns how many numbers a token keeps as queries, keys, values and outputs.

    The fast path joins its blocks' outputs in a copy.
    """
    if not load.is_fast:
        return 4 * shape.attention
    is_much_shared = 2 * load.shared_prefix > load.longest
    has_masks = load.kind == "cuda" and (load.dtype != "bfloat16" or is_much_shared)
    keys = shape.attention if _holds_scores(shape, load) or has_masks else shape.keys  # per head
    return 3 * shape.attention + 2 * keys * KEY_COPIES


def short_attention_bytes(shape: Shape, load: "Load") -> float:
    """Returns what one token keeps in a layer where `short_attention` serves, all in float32.

    It may serve some passes of any job, since a file of long rows can hold short ones too.
    """
    if not load.is_fast or load.kind != "cpu" or _holds_scores(shape, load):
        return 0
    most = short_attention.MOST_KEYS
    prefix = load.shared_prefix if load.shared_prefix < most else 0
    block = max(load.longest, prefix + max(small_block("cpu", is_eager=False), prefix))
    # the keys that the average query sees
    seen = (prefix + min(block, most) + short_attention.QUERIES_AT_ONCE) / 2
    kept = shape.attention + 2 * shape.keys * KEY_COPIES + shape.heads * seen
    return 4 * kept + DTYPE_BYTES[load.dtype] * shape.attention


def _holds_scores(shape: Shape, load: "Load") -> bool:
    """Returns whether attention runs unfused.

    SDPA's fused kernel for CPUs has no dropout, and on a GPU only its flash kernel takes fewer
    heads of keys than of queries.
    """
    if load.attention != "sdpa":
        return load.attention == "eager"
    if load.kind == "cpu":
        return shape.attention_dropout
    return shape.keys < shape.attention and not load.has_flash_kernel
