"""Encodes rows for masked diffusion: one sequence for each completion, padded with EOS."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
from transformers import PreTrainedTokenizerBase

from core.data.example import BadRow, Example
from core.data.tokens import Encoded, Encoder, LeftOut, Sequence
from core.spec.diffusion import MAX_REPLY_LENGTH
from core.spec.vocabulary import Vocabulary

HELD_PERCENT, MULTIPLE = 95, 8


class FillingEncoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocabulary: Vocabulary,
        max_length: int,
        reply_length: int | None,
    ) -> None:
        self.reply_length = reply_length  # if not given, the first completions set it
        self.replies = self.longer_replies = 0
        self.maskable_share = 0.0  # the largest share of trained tokens in any sequence
        self._encoder = Encoder(tokenizer, vocabulary, max_length)
        self._stop_ids, self._max_length = vocabulary.stop_ids, max_length
        self._eos = tokenizer.eos_token_id
        self._mask, self._mask_id = tokenizer.mask_token, tokenizer.mask_token_id

    def encode(self, examples: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        rows = [self._apart(row) for row in self._encoder.encode(examples)]
        replies = [
            sequence
            for row in rows
            if isinstance(row, Encoded) and not row.is_document
            for example in row.examples
            for sequence in example
        ]
        if replies and self.reply_length is None:
            held = np.percentile([sum(s.trained) for s in replies], HELD_PERCENT, method="higher")
            self.reply_length = min(-(-int(held) // MULTIPLE) * MULTIPLE, MAX_REPLY_LENGTH)
        for sequence in replies:
            self._fill(sequence)
        for row in rows:
            for example in row.examples if isinstance(row, Encoded) else []:
                shares = (sum(sequence.trained) / len(sequence.ids) for sequence in example)
                self.maskable_share = max(self.maskable_share, *shares)
        yield from rows

    def _apart(self, row: Encoded | LeftOut | BadRow) -> Encoded | LeftOut | BadRow:
        """Splits a row into one sequence for each completion.

        Attention is bidirectional, so a completion could otherwise read the turns that follow it.
        """
        if not isinstance(row, Encoded):
            return row
        examples = [[one for s in example for one in _by_reply(s)] for example in row.examples]
        if any(self._mask_id in s.ids[s.trained.index(True) :] for e in examples for s in e):
            return BadRow(
                row.line,
                f"Its text to learn holds the mask token {self._mask}, which the model cannot "
                "write. Remove it.",
            )
        return replace(row, examples=examples)

    def _fill(self, sequence: Sequence) -> None:
        assert self.reply_length is not None
        missing = self.reply_length - sum(sequence.trained)
        self.replies += 1
        self.longer_replies += missing < 0
        if sequence.ids[-1] in self._stop_ids:  # a truncated completion gets no EOS
            room = self._max_length - len(sequence.ids)
            sequence.extend([self._eos] * min(missing, room), trained=True)


def _by_reply(sequence: Sequence) -> Iterator[Sequence]:
    start = 0
    for trained, run in groupby(sequence.trained):
        length = len(list(run))
        if trained:
            yield Sequence(sequence.ids[: start + length], [False] * start + [True] * length)
        start += length
