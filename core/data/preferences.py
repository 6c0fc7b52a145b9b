"""Encodes preference data: pairs for DPO and reward models, and labelled completions for KTO."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice, takewhile

from transformers import PreTrainedTokenizerBase

from core.data.example import BadRow, Example, Message
from core.data.template import RowError
from core.data.tokens import (
    Encoded,
    Encoder,
    LeftOut,
    RowEncoder,
    Sequence,
    tokenize,
)
from core.errors import TuneryError
from core.fixes import propose
from core.spec.data_summary import Side

MAX_RANKED = 32


def wrong_shape(example: Example, algorithm: str, needs: str) -> TuneryError:
    return TuneryError(
        f"{algorithm} needs {needs}, but the rows have the shape `{example.shape}`. Name the "
        "columns in data.columns, or choose another algorithm.",
        code="wrong_shape",
    )


class _SidesEncoder:
    """Encodes each completion of a row after the same prompt. Subclasses build the examples."""

    needs: str

    def __init__(self, side_encoder: RowEncoder, algorithm: str) -> None:
        self._side_encoder, self._algorithm = side_encoder, algorithm

    def replies_of(self, example: Example) -> list[list[Message]]:
        """Returns the completions to encode, or an empty list if the row has the wrong shape."""
        raise NotImplementedError

    def examples_of(self, example: Example, sides: list[Sequence]) -> list[list[Sequence]]:
        raise NotImplementedError

    def encode(self, examples: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        rows = [self._one_for_each_reply(example) for example in examples]
        results = self._side_encoder.encode([side for sides in rows for side in sides])
        for example, sides in zip(examples, rows, strict=True):
            found = list(islice(results, len(sides)))
            unusable = [side for side in found if not isinstance(side, Encoded)]
            encoded = [side for side in found if isinstance(side, Encoded)]
            if unusable or isinstance(example, BadRow):
                yield unusable[0]
            else:
                yield self._joined(example, encoded)

    def _one_for_each_reply(self, example: Example | BadRow) -> list[Example | BadRow]:
        if isinstance(example, BadRow):
            return [example]
        replies = self.replies_of(example)
        if not replies:
            raise wrong_shape(example, self._algorithm, self.needs)
        if len(replies) > MAX_RANKED:
            return [BadRow(example.line, f"It ranks over {MAX_RANKED} replies. Keep fewer.")]
        return [replace(example, replies=[reply], label=None) for reply in replies]

    def _joined(self, example: Example, sides: list[Encoded]) -> Encoded | LeftOut:
        row = Encoded(
            example.line,
            examples=[],
            length=max(side.length for side in sides),
            cut_tokens=sum(side.cut_tokens for side in sides),
            cut_trained_tokens=sum(side.cut_trained_tokens for side in sides),
        )
        if empty := [side for side in sides if not side.examples]:
            return replace(row, why_empty=empty[0].why_empty)
        if any(len(side.examples[0]) > 1 for side in sides):
            return LeftOut(
                example.line,
                (
                    "A side has several replies, and the chat template rewrites earlier ones, so "
                    "it is not one sequence. Keep one reply a side, or set "
                    + propose("chat_template", "chatml")
                    + "."
                ),
            )
        examples = self.examples_of(example, [side.examples[0][0] for side in sides])
        equal = "Its sides are equal, so it shows no preference."
        if row.cut_tokens:
            equal = "Its sides are equal as far as training.max_length. Raise that."
        return replace(row, examples=examples, why_empty=equal)


class PairEncoder(_SidesEncoder):
    """Makes examples of two sequences, the better first. A ranking gives every pair in it."""

    needs = "pairs (`chosen` and `rejected`) or rankings"

    def replies_of(self, example: Example) -> list[list[Message]]:
        return example.replies if example.label is None else []

    def examples_of(self, example: Example, sides: list[Sequence]) -> list[list[Sequence]]:
        return [
            [_as(better, "chosen"), _as(worse, "rejected")]
            for better, worse in combinations(sides, 2)
            if not _are_equal(better, worse)
        ]


class LabelEncoder(_SidesEncoder):
    """Makes examples of one sequence, labelled good or bad.

    From a pair or a ranking, it takes the best completion as good and the worst as bad.
    """

    needs = "replies with a good or bad `label`, or pairs"

    def replies_of(self, example: Example) -> list[list[Message]]:
        return example.replies[:1] + example.replies[1:][-1:]

    def examples_of(self, example: Example, sides: list[Sequence]) -> list[list[Sequence]]:
        if example.label is not None:
            return [[_as(sides[0], "good" if example.label else "bad")]]
        best, worst = sides
        return [] if _are_equal(best, worst) else [[_as(best, "good")], [_as(worst, "bad")]]


class ConversationEncoder:
    """Encodes a whole conversation for a reward model, exactly as `apply_chat_template` does.

    A score is read at the last token, so even a newline after the end-of-turn token must stay.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, encoder: Encoder) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder

    def encode(self, examples: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        drafts = [self._texts(example) for example in examples]
        texts = [text for draft in drafts if isinstance(draft, tuple) for text in draft]
        ids = iter(tokenize(self._tokenizer, texts))
        for example, draft in zip(examples, drafts, strict=True):
            if isinstance(draft, BadRow):
                yield draft
                continue
            prompt, whole = next(ids), next(ids)
            same = takewhile(bool, (a == b for a, b in zip(prompt, whole, strict=False)))
            shared = max(sum(same), 1)
            sequence = Sequence(whole, [at >= shared for at in range(len(whole))])
            yield self._encoder.within_embedding(self._encoder.truncated(example.line, [sequence]))

    def _texts(self, example: Example | BadRow) -> tuple[str, str] | BadRow:
        if isinstance(example, BadRow):
            return example
        chat, messages, tools = self._encoder.chat, example.messages, example.tools
        try:
            whole = chat.text(messages + example.replies[0], tools, prompt=False)
            return chat.text(messages, tools, prompt=True), whole
        except RowError as error:
            return BadRow(example.line, str(error))


def _are_equal(one: Sequence, other: Sequence) -> bool:
    return one.ids == other.ids and one.images == other.images


def _as(sequence: Sequence, side: Side) -> Sequence:
    return replace(sequence, about={"side": side})
