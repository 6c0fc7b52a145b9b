"""Counting what the data holds as it streams past, in a few numbers for each example."""

import hashlib
import json
from array import array
from dataclasses import dataclass
from functools import partial
from itertools import compress, groupby

import numpy as np
from transformers import PreTrainedTokenizerBase

from core.data.example import ImageSpan
from core.data.images.encoding import ImageEncoder
from core.data.label_tally import LabelTally
from core.data.tokens import Encoded, Sequence
from core.engine.tree import common_length, count_distinct
from core.spec.data_summary import (
    DataSummary,
    ImageSummary,
    Lengths,
    PreviewRow,
    Rejection,
    Source,
    Span,
    TokenCounts,
)

PREVIEW_ROWS = 5
MOST_PREVIEW_ROWS = 20  # up to which each source in a list shows a row
LISTED = 100
LISTED_LINES = 10_000  # in total; beyond that, each reason still lists its first LISTED lines


@dataclass(frozen=True)
class Sharing:
    """Token counts with shared prefixes counted once, which size the fast path's memory."""

    prefix: int  # the tokens with which every sequence begins
    example: int  # the most in one example
    batch: int  # the most in one batch


class Tally:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, images: ImageEncoder | None = None
    ) -> None:
        self._images = images
        self.summary = DataSummary()
        self.longest_sequence = 0
        self.has_conversations = False
        self.ids_in_loss: set[int] = set()
        self.prompt_hashes = array("q")
        self.labels = LabelTally()
        self._tokenizer = tokenizer
        self._example_hashes = array("q")
        self._tokens = array("i")
        self._distinct = array("i")
        self._common: list[int] | None = None
        self._trained = array("i")
        self._row_lengths = array("i")
        self._is_bad = array("b")
        self._repeats = np.zeros(0, dtype=np.int64)
        self._rejections: dict[tuple[Source, str | None, str], Rejection] = {}
        self._source_name: str | None = None
        self._previewed_rows, self._preview_room = 0, PREVIEW_ROWS

    def begin_source(self, name: str | None, sources_left: int) -> None:
        """Says whose rows follow. `sources_left` counts this one and those that share its field."""
        self._source_name = name
        share = (PREVIEW_ROWS - self._previewed_rows) // sources_left
        is_shown = name is not None and self._previewed_rows < MOST_PREVIEW_ROWS
        self._preview_room = max(share, int(is_shown))

    @property
    def rejections(self) -> list[Rejection]:
        return list(self._rejections.values())

    def reject(self, source: Source, line: int, reason: str) -> None:
        self.summary.rows.rejected += 1
        name = self._source_name
        if (source, name, reason) not in self._rejections and len(self._rejections) >= LISTED:
            reason = "Other reasons."
        rejection = self._rejections.setdefault(
            (source, name, reason),
            Rejection(source=source, source_name=name, reason=reason, rows=0, lines=[]),
        )
        rejection.reason = reason  # Validation dropped the fixes attached to the string.
        rejection.rows += 1
        if len(rejection.lines) < LISTED or self.summary.rows.rejected <= LISTED_LINES:
            rejection.lines.append(line)

    def measure(self, row: Encoded) -> None:
        """Counts a row's length and its truncation, whether or not the row is then used."""
        self._row_lengths.append(row.length)
        truncation = self.summary.truncation
        truncation.rows += row.cut_tokens > 0
        truncation.tokens += row.cut_tokens
        truncation.trained_tokens += row.cut_trained_tokens

    def use(self, row: Encoded) -> None:
        """Counts a row that will be used, and adds the first few rows to the preview."""
        self.summary.rows.used += 1
        self.has_conversations |= not row.is_document
        for example in row.examples:
            first = example[0]
            is_all_prompt = row.is_document or True not in first.trained
            prompt = first.ids if is_all_prompt else first.ids[: first.trained.index(True)]
            self._is_bad.append(first.about.get("side") == "bad")
            self.labels.add(first.about.get("label"))
            asked = [image for image in first.images if image["end"] <= len(prompt)]
            self.prompt_hashes.append(_hash(prompt, asked, first.task))
            images = [image for sequence in example for image in sequence.images]
            self._example_hashes.append(
                _hash([i for s in example for i in s.ids], images, first.task)
            )
            self._tokens.append(sum(len(sequence.ids) for sequence in example))
            self._count_sharing(example)
            for sequence in example:
                self.ids_in_loss.update(compress(sequence.ids, sequence.trained))
            self._trained.append(sum(sum(sequence.trained) for sequence in example))
            self.longest_sequence = max(self.longest_sequence, *(len(s.ids) for s in example))
        self.count_images(row)
        if self._preview_room:
            self._preview_room -= 1
            self._previewed_rows += 1
            is_labelled = row.examples[0][0].about.get("side") in ("good", "bad")
            self.summary.preview += [
                PreviewRow(
                    line=row.line,
                    source_name=self._source_name,
                    spans=self.spans(s),
                    side=s.about.get("side"),
                    label=s.about.get("label"),
                )
                for example in row.examples[: 2 if is_labelled else 1]
                for s in example
            ]

    def count_images(self, row: Encoded) -> None:
        """Counts the images of a row that will be used. Its sequences may repeat them."""
        spans = (span for example in row.examples for s in example for span in s.images)
        longest = max((s.images for example in row.examples for s in example), key=len)
        keys = [span["key"] for span in longest]
        keys += sorted({span["key"] for span in spans} - set(keys))
        if not (keys and self._images):
            return
        found = self.summary.images = self.summary.images or ImageSummary(
            processor_settings=self._images.store.processor.settings
        )
        found.rows += 1
        found.count += len(keys)
        found.most_in_example = max(found.most_in_example, len(keys))
        found.distinct, found.bytes = len(self._images.sizes), self._images.stored_bytes
        for key in keys:
            tokens = self._images.expansion(key).slots
            found.tokens += tokens
            if tokens > found.most_tokens:
                found.most_tokens, found.largest = tokens, self._images.sizes[key]

    def finish(self, held_out: np.ndarray, repeats: np.ndarray) -> DataSummary:
        """Completes the summary. `repeats` is how often an epoch has each example."""
        self._repeats = repeats
        summary, training = self.summary, repeats > 0
        summary.rejections = self.rejections
        summary.labels = self.labels.counts(held_out, repeats)
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        summary.tokenizer_sha256 = hashlib.sha256(vocabulary.encode()).hexdigest()
        rows = summary.rows
        rows.read = rows.used + rows.rejected
        rows.train, rows.eval = int(repeats.sum()), int(held_out.sum())
        rows.duplicates = int(training.sum()) - len(
            np.unique(np.asarray(self._example_hashes)[training])
        )
        rows.labelled_bad = int(np.asarray(self._is_bad) @ repeats)
        prompts = np.asarray(self.prompt_hashes)
        rows.eval_overlap = int(np.isin(prompts[held_out], prompts[training]).sum())
        summary.tokens = self.tokens_of(slice(None))
        if self._row_lengths:
            found = np.percentile(self._row_lengths, [50, 90, 99, 100], method="inverted_cdf")
            summary.lengths = Lengths(**dict(zip(Lengths.model_fields, found, strict=True)))
        return summary

    def tokens_of(self, examples: slice) -> TokenCounts:
        """Returns the tokens that these examples have in an epoch."""
        total, trained = (
            int(np.asarray(each)[examples] @ self._repeats[examples])
            for each in (self._tokens, self._trained)
        )
        return TokenCounts(total=total, trained=trained)

    def padded_batch_tokens(self, rows: int) -> int:
        """Returns an upper bound on a batch's tokens if every sequence is padded to the longest."""
        largest = self._largest(self._tokens, rows)
        return int(np.ceil(largest / self.longest_sequence).sum()) * self.longest_sequence

    def sharing(self, rows: int) -> Sharing:
        """Returns the distinct-token counts for batches of `rows` examples."""
        largest, common = self._largest(self._distinct, rows), len(self._common or [])
        return Sharing(common, int(largest[-1]), common + int((largest - common).sum()))

    def _largest(self, sizes: array, rows: int) -> np.ndarray:
        """Returns the sizes in the largest batch, which may hold an example several times."""
        last = np.argsort(sizes)[-rows:]
        return np.asarray(sizes)[last].repeat(self._repeats[last].clip(min=1))[-rows:]

    def _count_sharing(self, example: list[Sequence]) -> None:
        told_apart = [_with_ids_of_images(sequence) for sequence in example]
        alone = len(example) == 1
        distinct = len(told_apart[0]) if alone else count_distinct(list(map(np.array, told_apart)))
        self._distinct.append(distinct)
        for ids in told_apart:
            common = self._common = ids if self._common is None else self._common
            if ids[: len(common)] != common:
                self._common = common[: common_length(np.array(common), np.array(ids))]

    def spans(self, sequence: Sequence) -> list[Span]:
        """Returns a sequence as the preview shows it."""
        # Decoding a span alone would lose the space before its first word, so each is decoded
        # together with the span before it.
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        spans, last_start, start = [], 0, 0
        images = {at: span for span in sequence.images for at in range(span["start"], span["end"])}
        kinds = ((trained, images.get(at)) for at, trained in enumerate(sequence.trained))
        for (trained, image), run in groupby(kinds):
            end = start + len(list(run))
            if image and self._images:
                seen = self._images.preview(image["key"])
                text = f"[image, {seen.width} x {seen.height}, {seen.tokens} tokens]"
                spans.append(Span(text=text, trained=False, image=seen))
            else:
                shown = len(decode(sequence.ids[last_start:start]))
                text = decode(sequence.ids[last_start:end])[shown:]
                spans.append(Span(text=text, trained=trained))
            last_start, start = start, end
        return spans


def _with_ids_of_images(sequence: Sequence) -> list[int]:
    """Returns the ids with a number of each image's own at its start, as images share no tokens."""
    if not sequence.images:
        return sequence.ids
    ids = list(sequence.ids)
    for image in sequence.images:
        ids[image["start"]] = -1 - int(image["key"][:15], 16)
    return ids


def _hash(ids: list[int], images: list[ImageSpan], task: str) -> int:
    keys = "".join(image["key"] for image in images).encode() + task.encode()
    digest = hashlib.blake2b(array("i", ids).tobytes() + keys, digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
