"""Examples -> token ids and loss masks. Nothing else in Tunery tokenises training data."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase

from core.data.chat import ChatFormat
from core.data.example import BadRow, Example, ImageSpan, Message
from core.data.images.encoding import ImageEncoder, too_many_image_tokens
from core.data.images.marks import keys_in
from core.data.segments import Segment, Segments, cut_into_segments
from core.data.template import RowError, leading_bos
from core.spec.vocabulary import Vocabulary

NO_REPLY_LEFT = "No reply token fits within training.max_length. Raise it, or shorten the prompt."


@dataclass
class Sequence:
    ids: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)  # its `side`; in RL, what graders read
    images: list[ImageSpan] = field(default_factory=list)
    task: str = ""  # what tells it apart from others with the same tokens, such as an episode's row

    def extend(self, ids: list[int], *, trained: bool) -> None:
        first_of_all = not self.ids
        self.ids += ids
        self.trained += [trained] * len(ids)
        if first_of_all and ids:
            self.trained[0] = False  # nothing predicts the first token


@dataclass(frozen=True)
class Encoded:
    """One row's tokens. Each of its `examples` is one row of a batch.

    A conversation is one example: one sequence, or several if the template rewrites earlier turns.
    A long document is several examples.
    """

    line: int
    examples: list[list[Sequence]]
    length: int  # before truncation
    is_document: bool = False
    cut_tokens: int = 0
    cut_trained_tokens: int = 0
    why_empty: str = NO_REPLY_LEFT  # the reason to give if there are no examples


@dataclass(frozen=True)
class LeftOut:
    """A well-formed row that gives this job nothing to learn. Unlike a BadRow, it fails no plan."""

    line: int
    reason: str


class RowEncoder(Protocol):
    def encode(self, examples: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        """Yields one result for each example."""


class Encoder:
    """Encodes examples for a next-token loss on their completions."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocabulary: Vocabulary,
        max_length: int,
        images: ImageEncoder | None = None,
    ) -> None:
        """`images` must have admitted the images of the examples that are encoded."""
        self._tokenizer, self.images = tokenizer, images
        self.chat = ChatFormat(tokenizer, vocabulary)
        self._vocabulary = vocabulary
        self._bos = leading_bos(tokenizer)
        self._eos = tokenizer.eos_token_id
        self._max_length = max_length
        self._batch: dict[str, list[int]] = {}

    def encode(self, examples: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        """Yields one result for each example. It takes a batch so as to tokenise in parallel."""
        drafts = [self._draft(example) for example in examples]
        texts = list({text: None for draft in drafts for text in _texts_of(draft)})
        self._batch = dict(zip(texts, tokenize(self._tokenizer, texts), strict=True))
        for example, draft in zip(examples, drafts, strict=True):
            if isinstance(draft, LeftOut | BadRow):
                yield draft
            elif isinstance(draft, str):
                yield self.within_embedding(self._document(example.line, draft))
            else:
                assert isinstance(example, Example)
                row = self._conversation(example.line, draft)
                yield self.within_embedding(self.with_images(row, example))

    def _draft(self, example: Example | BadRow) -> str | Segments | LeftOut | BadRow:
        if isinstance(example, BadRow):
            return example
        if example.text is not None:
            return example.text
        if example.label is False:
            return LeftOut(example.line, "Its reply is labelled bad; SFT trains on good replies.")
        messages = example.messages + (example.replies[0] if example.replies else [])
        first = len(example.messages) if example.replies else 1
        replies = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
        if not replies:
            return BadRow(
                example.line,
                "It has no reply to train on. Add one, or name its column in "
                "data.columns.completion.",
            )
        trained = [index for index in replies if messages[index].get("weight") != 0]
        if not trained:
            return LeftOut(example.line, "Every reply has weight 0.")
        try:
            segments = cut_into_segments(self.chat, messages, example.tools, trained, self._fits)
            if example.images:
                self._expand_images(segments, messages[: trained[-1]], example)
        except RowError as error:
            return BadRow(example.line, str(error))
        return segments

    def _expand_images(self, segments: Segments, prompt: list[Message], example: Example) -> None:
        """Puts each image's tokens in place of its placeholder. `prompt` is the last turn's."""
        assert self.images
        keys = keys_in(prompt)
        self.images.check_written(self.chat.text(prompt, example.tools, prompt=True), keys)
        left = iter(keys)
        for number, segment in enumerate(segments.kept):
            left = left if segment.continues else iter(keys)
            segments.kept[number] = replace(segment, lead=self.images.expanded(segment.lead, left))

    def with_images(self, row: Encoded, example: Example) -> Encoded:
        """Records where the example's images stand in the row's sequences.

        None is ever cut through: a truncated sequence ends with a trained token, so an image that
        `max_length` falls into is dropped together with the rest of its prompt.
        """
        if not example.images:
            return row
        assert self.images
        keys = keys_in(example.messages + (example.replies[0] if example.replies else []))
        for sequence in (sequence for each in row.examples for sequence in each):
            sequence.images = self.images.spans(sequence.ids, keys)
        return replace(row, why_empty=row.why_empty + too_many_image_tokens())

    def _fits(self, prompt: str) -> bool:
        is_short = len(prompt.encode()) < self._max_length // 2
        return is_short or len(tokenize(self._tokenizer, [prompt])[0]) < self._max_length

    def _conversation(self, line: int, segments: Segments) -> Encoded:
        sequences: list[Sequence] = []
        texts: list[str] = []  # of the last sequence
        merged = False
        for segment, lead in zip(segments.kept, _leads(segments), strict=True):
            continues = segment.continues
            # The last completion's first token merged with its prompt's end. Inference would see
            # that merged token in the next prompt, so the next turn starts a new sequence.
            if continues and merged and len(sequences[-1].ids) < self._max_length:
                lead, continues = "".join([*texts, segment.lead]), False
            if not continues:
                sequences.append(Sequence())
                texts = []
            texts += [segment.lead if continues else lead, segment.reply]
            context, whole = self._ids(lead), self._ids(lead + segment.reply)
            merged = whole[: len(context)] != context
            reply = self._reply_alone(segment) if merged else whole[len(context) :]
            sequences[-1].extend(context[1:] if continues else context, trained=False)
            sequences[-1].extend(reply, trained=True)
        row = self.truncated(line, sequences)
        cut = row.cut_trained_tokens + sum(
            map(len, tokenize(self._tokenizer, segments.cut_replies))
        )
        # The last sequence already counts the truncated completions, except for what the template
        # drops from them.
        return replace(row, cut_tokens=max(row.cut_tokens, cut), cut_trained_tokens=cut)

    def _reply_alone(self, segment: Segment) -> list[int]:
        """Returns a completion's ids without merging its first token into the prompt.

        It is tokenised after an anchor, since some tokenizers add a space at the start of a text.
        """
        for anchor in ("\n", "0", "."):
            before, whole = self._ids(anchor), self._ids(anchor + segment.reply)
            if whole[: len(before)] == before:
                return whole[len(before) :]
        return self._ids(segment.stop + segment.reply)[1:]

    def truncated(self, line: int, sequences: list[Sequence]) -> Encoded:
        """Cuts a conversation's sequences to `max_length`, and counts the tokens that are lost."""
        limit = self._max_length
        cut = [Sequence(whole.ids[:limit], whole.trained[:limit]) for whole in sequences]
        kept = [_without_untrained_tail(sequence) for sequence in cut if any(sequence.trained)]
        return Encoded(
            line,
            examples=[kept] if kept else [],
            length=max(len(whole.ids) for whole in sequences),
            cut_tokens=sum(len(whole.ids[limit:]) for whole in sequences),
            cut_trained_tokens=sum(sum(whole.trained[limit:]) for whole in sequences),
        )

    def _document(self, line: int, text: str) -> Encoded:
        """Splits a document into examples of at most `max_length` that train each token once.

        Each starts with BOS or, if the tokenizer uses none, with the token before it.
        """
        ids = self._ids(text)
        ids = ids if ids[-1:] == [self._eos] else [*ids, self._eos]
        ids = ids if self._bos is None or ids[0] == self._bos else [self._bos, *ids]
        pieces = []
        for start in range(1, len(ids), self._max_length - 1):
            body = ids[start : start + self._max_length - 1]
            first = ids[start - 1] if self._bos is None else self._bos
            pieces.append([Sequence([first, *body], [False] + [True] * len(body))])
        return Encoded(line, pieces, len(ids), is_document=True)

    def within_embedding(self, row: Encoded) -> Encoded | BadRow:
        """Returns the row, or a BadRow if it has a token that the model has no embedding for."""
        highest = max((max(s.ids) for example in row.examples for s in example), default=0)
        if highest < self._vocabulary.embedding_rows:
            return row
        token = self._tokenizer.convert_ids_to_tokens(highest)
        return BadRow(
            row.line,
            f"It holds the token {token}, which the model has no embedding for. Remove it, or "
            "list it in added_tokens.",
        )

    def _ids(self, text: str) -> list[int]:
        return self._batch[text] if text in self._batch else tokenize(self._tokenizer, [text])[0]


def tokenize(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    if not texts:
        return []
    # As apply_chat_template does it: the template alone writes BOS.
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return encoded["input_ids"]


def _leads(segments: Segments) -> Iterator[str]:
    """Yields the text to tokenise before each completion.

    Tokenizers split at special tokens first, so starting at the previous stop token gives the same
    ids as the whole prompt would. A long conversation then costs linear time.
    """
    stop = ""
    for segment in segments.kept:
        yield stop * segment.continues + segment.lead
        stop = segment.stop


def _texts_of(draft: str | Segments | LeftOut | BadRow) -> Iterator[str]:
    if isinstance(draft, str):
        yield draft
    elif isinstance(draft, Segments):
        for segment, lead in zip(draft.kept, _leads(draft), strict=True):
            yield from (lead, lead + segment.reply)


def _without_untrained_tail(sequence: Sequence) -> Sequence:
    end = len(sequence.ids) - sequence.trained[::-1].index(True)
    return Sequence(sequence.ids[:end], sequence.trained[:end])
