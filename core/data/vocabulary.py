"""Fits the tokenizer to a job: its special tokens, chat template and end-of-turn token."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers import AddedToken, PreTrainedTokenizerBase

from core.data.dialect import ASK, CALL, TOOLS, Dialect
from core.data.example import Message
from core.data.template import (
    SHIPPED_TOKENS,
    RowError,
    bad_template,
    install_template,
    leading_bos,
)
from core.errors import TuneryError, unsupported
from core.fixes import propose
from core.models.families import FAMILIES, Family
from core.spec.job import JobSpec
from core.spec.objective import Head, scores_sequences
from core.spec.vocabulary import SpecialTokens, Vocabulary

_PROBE: list[Message] = [
    {"role": "user", "content": "QQfirst"},
    {"role": "assistant", "content": "QQreply"},
    {"role": "user", "content": "QQsecond"},
]


@dataclass(frozen=True)
class TokenSettings:
    """The fields of a spec that change the tokenizer, for callers that have no job."""

    special_tokens: SpecialTokens = field(default_factory=SpecialTokens)
    added_tokens: list[str] = field(default_factory=list)
    chat_template: str | None = None
    chat_template_args: dict[str, Any] = field(default_factory=dict)


def fit_vocabulary(
    tokenizer: PreTrainedTokenizerBase,
    spec: JobSpec | TokenSettings,
    embedding_rows: int,
    own_stop_ids: list[int],
    note: Callable[[str], None],
    head: Head = "tokens",
    family: Family | None = None,
) -> Vocabulary:
    """Changes the tokenizer as the spec asks, and returns what the model needs to match it."""
    if family or scores_sequences(head):
        _fall_back(tokenizer, (family or FAMILIES["encoder"]).fallbacks)
    own_stop_ids = [stop for stop in own_stop_ids if 0 <= stop < embedding_rows]
    own_stop_ids = own_stop_ids or [i for i in [tokenizer.eos_token_id] if i is not None]
    size = len(tokenizer)
    _set_special_tokens(tokenizer, spec.special_tokens, own_stop_ids)
    template = spec.chat_template or (family.template if family else None)
    origin = install_template(tokenizer, template, spec.chat_template_args)
    tokenizer.add_tokens(SHIPPED_TOKENS.get(origin, []), special_tokens=True)
    _add_ordinary_tokens(tokenizer, spec)
    end_of_turn = _set_family_tokens(tokenizer, family) if family else []

    terminator, markers = _read_markers(tokenizer, end_of_turn or own_stop_ids, note)
    if head == "score":
        _keep_padding_apart(tokenizer)
    special = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id} - {None}
    new = set(range(size, len(tokenizer)))
    named = set(tokenizer.convert_tokens_to_ids(spec.special_tokens.additional + spec.added_tokens))
    if any(token >= embedding_rows for token in new | named | special | markers):
        new |= set(range(embedding_rows, len(tokenizer)))
        embedding_rows = len(tokenizer)
    # A model that does not stop on the template's end-of-turn token has likely never seen the
    # template's other special tokens either.
    knows_markers = terminator in own_stop_ids or scores_sequences(head)
    unlearnt = set() if knows_markers else markers - {leading_bos(tokenizer)}
    added = tokenizer.convert_ids_to_tokens(sorted(new))
    if added:
        note(f"Tokens that the model lacks are added and trained: {' '.join(added[:20])}")
    stop_ids = list(dict.fromkeys([terminator, tokenizer.eos_token_id, *own_stop_ids]))
    stop_ids += [end for end in _end_of_call(tokenizer, stop_ids) if end < embedding_rows]
    return Vocabulary(
        template=origin,
        terminator=tokenizer.convert_ids_to_tokens(terminator),
        stop_ids=stop_ids,
        added_tokens=added,
        trained_token_ids=sorted(new | (unlearnt - set(own_stop_ids))),
        embedding_rows=embedding_rows,
    )


def _fall_back(tokenizer: PreTrainedTokenizerBase, fallbacks: dict[str, str]) -> None:
    for role, other in fallbacks.items():
        if not getattr(tokenizer, role) and getattr(tokenizer, other):
            tokenizer.add_special_tokens({role: getattr(tokenizer, other)})


def _set_family_tokens(tokenizer: PreTrainedTokenizerBase, family: Family) -> list[int]:
    """Registers the family's mask and end-of-turn tokens, and returns the latter's id, if any."""
    if tokenizer.mask_token != family.mask_token:
        tokenizer.add_special_tokens({"mask_token": family.mask_token})
    if family.end_of_turn not in tokenizer.get_vocab():
        return []
    if family.end_of_turn not in tokenizer.get_added_vocab():
        tokenizer.add_tokens([family.end_of_turn], special_tokens=True)
    return [tokenizer.convert_tokens_to_ids(family.end_of_turn)]


def _set_special_tokens(
    tokenizer: PreTrainedTokenizerBase, asked: SpecialTokens, own_stop_ids: list[int]
) -> None:
    if asked.bos not in (None, tokenizer.bos_token) and leading_bos(tokenizer) is not None:
        raise unsupported(
            "special_tokens.bos",
            f"This tokenizer starts all text with {tokenizer.bos_token} whatever is set, so "
            "inference would differ from training. Leave this out.",
        )
    roles = {"bos_token": asked.bos, "eos_token": asked.eos, "pad_token": asked.pad}
    tokenizer.add_special_tokens({role: token for role, token in roles.items() if token})
    tokenizer.add_tokens(asked.additional, special_tokens=True)
    if tokenizer.eos_token is None and own_stop_ids:
        own_eos = tokenizer.convert_ids_to_tokens(own_stop_ids[0])
        tokenizer.add_special_tokens({"eos_token": own_eos} if own_eos else {})
    if tokenizer.eos_token is None:
        raise TuneryError(
            (
                "The model has no end-of-sequence token. Name one: "
                + propose("special_tokens", {"eos": "</s>"})
                + "."
            ),
            code="missing_token",
            param="special_tokens.eos",
        )
    if tokenizer.pad_token is None:
        # Padding is masked by position, so a real EOS with the same id is still trained.
        tokenizer.pad_token = tokenizer.eos_token


def _add_ordinary_tokens(tokenizer: PreTrainedTokenizerBase, spec: JobSpec | TokenSettings) -> None:
    def refusal(token: str, problem: str) -> TuneryError:
        param = f"added_tokens.{spec.added_tokens.index(token)}"
        return TuneryError(f"The token {token} {problem}", code="invalid_value", param=param)

    special = {*tokenizer.special_tokens_map.values(), *spec.special_tokens.additional}
    if both := [token for token in spec.added_tokens if token in special]:
        raise refusal(both[0], "is also named as a special token. List it in only one place.")
    if not spec.added_tokens:
        return
    tokenizer.add_tokens(
        [AddedToken(t, special=False, normalized=False) for t in spec.added_tokens]
    )
    still_special = [t for t in tokenizer.extra_special_tokens if t not in spec.added_tokens]
    tokenizer.extra_special_tokens = still_special
    for token in spec.added_tokens:
        id = tokenizer.convert_tokens_to_ids(token)
        decoded = tokenizer.decode([id], clean_up_tokenization_spaces=False)
        if decoded.strip() != token.strip():
            raise refusal(
                token,
                f"would be decoded as {decoded}, since this tokenizer reads some of its letters as "
                "bytes. Spell it without accents.",
            )


def _keep_padding_apart(tokenizer: PreTrainedTokenizerBase) -> None:
    """Changes the pad token if conversations end with it. transformers reads a score at the last
    token that is not padding, while servers read it at the very last token.

    The two must agree.
    """
    text = Dialect(tokenizer).render(_PROBE[:2], [], prompt=False)
    last = tokenizer(text, add_special_tokens=False)["input_ids"][-1]
    if tokenizer.pad_token_id == last:
        others = [t for t in tokenizer.all_special_ids if t != last]
        pad = tokenizer.convert_ids_to_tokens(others[0]) if others else "<|pad|>"
        tokenizer.add_special_tokens({"pad_token": pad})


def _read_markers(
    tokenizer: PreTrainedTokenizerBase, preferred: list[int], note: Callable[[str], None]
) -> tuple[int, set[int]]:
    """Returns the template's end-of-turn token, and all the special tokens that it writes."""
    dialect = Dialect(tokenizer)
    try:
        ended = dialect.render(_PROBE[:2], [], prompt=False)
        continued = dialect.render(_PROBE, [], prompt=True)
    except RowError as error:
        raise bad_template(f"fails on a plain exchange ({error.__cause__})") from error
    if "QQfirst" not in ended or "QQreply" not in ended:
        raise bad_template("does not write the messages' content")

    markers_in = partial(_markers_in, tokenizer)
    bos = leading_bos(tokenizer)
    if bos is not None and markers_in(ended)[:1] != [bos]:
        note(
            f"The tokenizer starts text with {tokenizer.bos_token}, but the chat template does "
            "not, so conversations have none. If the model needs it, add {{ bos_token }}."
        )
    last_ending = ended.partition("QQreply")[2]
    # Some templates add more after the last completion. The end of a turn is the text that follows
    # every completion.
    ending = os.path.commonprefix([last_ending, continued.partition("QQreply")[2]])  # noqa: RUF071
    # Others end no turn, and their models stop on the token that opens the next one.
    following = markers_in(continued.partition("QQreply")[2].partition("QQsecond")[0])[:1]
    candidates = (
        markers_in(ending)
        or markers_in(last_ending)[:1]
        or [token for token in following if token in preferred]
        or [tokenizer.eos_token_id]
    )
    terminator = next((token for token in candidates if token in preferred), candidates[0])
    return terminator, {terminator, *markers_in(continued)}


def _end_of_call(tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> list[int]:
    """Returns the special token that ends a tool call, if the template writes no stop token."""
    dialect = Dialect(tokenizer)
    after_call = _markers_in(tokenizer, dialect.probe([ASK, CALL], TOOLS).partition("QQplace")[2])
    after_text = _markers_in(tokenizer, dialect.probe(_PROBE[:2], []).partition("QQreply")[2])
    if set(after_call) & set(stop_ids) or not set(after_text) & set(stop_ids):
        return []
    twice = dialect.probe([ASK, {**CALL, "tool_calls": CALL["tool_calls"] * 2}], TOOLS)
    in_two_calls = _markers_in(tokenizer, twice.partition("QQplace")[2])
    added = tokenizer.added_tokens_decoder
    return [end for end in after_call[-1:] if added[end].special and in_two_calls.count(end) < 2]


def _markers_in(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    added = tokenizer.added_tokens_decoder
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    return [token for token in ids if token in added and added[token].content.strip()]
