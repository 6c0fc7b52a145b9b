"""Loss flags: the keys with which other tools mark a turn, or a part of one, as not to be trained.

Tunery trains a turn whole or not at all, with a weight of 1. A flag that asks for anything else,
or whose meaning differs between tools, makes a bad row.
"""

from functools import lru_cache
from typing import Any

from core.data.shapes import names
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.ledger import Fields
from core.data.shapes.values import as_label, is_blank

# For each flag, what it says when it is true or 1: that the turn is trained, or that it is not.
_MEANS_TRAINED = dict.fromkeys(
    names.folded(
        "weight train training trainable train_on loss loss_weight loss_scale loss_mask "
        "step_loss_mask compute_loss learn learnable supervise supervised"
    ),
    True,
) | dict.fromkeys(names.folded("masked is_masked no_loss skip_loss ignore_loss"), False)
_SPANS = names.folded("train_detail train_details training_detail training_details")
_FLAG_WORDS = frozenset(
    names.folded(
        "loss mask masks masked masking train trained training trainable weight weights learn "
        "learnable supervise supervised"
    )
)
PARTLY_TRAINED = (
    "Only a part of it is marked to be trained, and a turn is trained whole or not at all. Split "
    'it into turns, and give "weight": 0 to those that are context.'
)


@lru_cache(maxsize=4096)
def is_flag(key: str) -> bool:
    """Whether a key's name suggests that it is about the loss."""
    return not _FLAG_WORDS.isdisjoint(names.words(key)) and not names.is_bookkeeping(key)


def is_known_flag(key: str) -> bool:
    return names.fold(key) in _MEANS_TRAINED


def take_flags(fields: Fields, text: str) -> bool | None:
    """Returns whether an assistant's turn or part is to be trained, or None if it has no flag."""
    said = {}
    for key in filter(is_flag, fields.value):
        value, name = fields.value[key], names.fold(key)
        if is_blank(value):
            continue
        if name in _MEANS_TRAINED:
            said[key] = _is_on(key, fields.take(key)) == _MEANS_TRAINED[name]
        elif name in _SPANS:
            said[key] = _spans_train(key, fields.take(key), text)
        elif _could_be_a_flag(value):
            raise ParseError(
                f"{brief(key)} looks like a loss flag, but its meaning differs between tools. "
                'Replace it with "weight": 0 (context only) or 1 (trained), or remove it.'
            )
    if len(set(said.values())) > 1:
        raise ParseError(f"Its loss flags {' and '.join(map(brief, said))} disagree. Keep one.")
    return next(iter(said.values()), None)


def take_context_flags(fields: Fields) -> None:
    """Marks as read the flags that say a user, system or tool turn is not trained.

    Such turns never are, so the flags need no warning.
    """
    for key in filter(is_flag, fields.value):
        means_trained = _MEANS_TRAINED.get(names.fold(key))
        if means_trained is not None and _as_switch(fields.value[key]) is (not means_trained):
            fields.take(key)


def _could_be_a_flag(value: Any) -> bool:
    if isinstance(value, list):
        return not isinstance(value[0], str)
    return isinstance(value, int | float | dict) or str(value).lower() in ("true", "false")


def _as_switch(value: Any) -> bool | None:
    if isinstance(value, int | float):
        return bool(value) if value in (0, 1) else None
    return None if str(value).strip().startswith("-") else as_label(value)


def _is_on(key: str, value: Any) -> bool:
    is_on = _as_switch(value)
    if is_on is None:
        raise ParseError(
            f"Its {key} must be 0 or 1 (false or true), but is {brief(value)}. A turn is trained "
            "in full or not at all."
        )
    return is_on


def _spans_train(key: str, spans: Any, text: str) -> bool:
    """Whether Axolotl's list of character ranges trains the text.

    Raises if it trains only a part. Ranges include both ends, and text between them is not trained.
    """
    try:
        marked = [(s["begin_offset"], s["end_offset"], _is_on("train", s["train"])) for s in spans]
        trained = sorted((int(begin), int(end)) for begin, end, is_on in marked if is_on)
    except (TypeError, KeyError, ValueError, OverflowError):
        raise ParseError(
            f"{brief(key)} must list objects with begin_offset, end_offset and train, but is "
            f"{brief(spans)}."
        ) from None
    covered = 0
    for begin, end in trained:
        covered = max(covered, end + 1) if begin <= covered else covered
    if trained and (covered < len(text) or len(trained) < len(marked)):
        raise ParseError(PARTLY_TRAINED)
    return bool(trained)
