"""The whole pass over a job's data: file -> rows -> examples -> tokens, counted and split."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from transformers import PreTrainedTokenizerBase

from core.data.classes import labelled_texts
from core.data.example import BadRow, Example, SkippedRow
from core.data.images.encoding import ImageEncoder
from core.data.measured import Origins
from core.data.mix import MixedSource, joint_sha256, sources_of
from core.data.shapes import to_examples
from core.data.split import hold_out, repeats_of, split_to_repeat
from core.data.tally import Sharing, Tally
from core.data.token_file import TokenWriter
from core.data.tokens import Encoded, LeftOut, RowEncoder
from core.data.usage import JUDGED_KINDS, UsageTracker
from core.errors import TuneryError
from core.fixes import fixes_of, propose
from core.protocol.tasks import PlanTask
from core.spec.data import DataSpec
from core.spec.data_summary import DataSummary, Source, SourceSummary
from core.spec.job import TrainingSpec

TO_SKIP_BAD_ROWS = (
    " To leave such rows out, set "
    + propose("data.on_bad_row", "skip", '"on_bad_row": "skip" under "data"')
    + "."
)
_BATCH_ROWS = 512
_BATCH_CHARACTERS = 2**20
_BATCH_IMAGE_BYTES = 2**24


@dataclass(frozen=True)
class PreparedData:
    summary: DataSummary
    longest_sequence: int
    padded_batch_tokens: int
    has_conversations: bool
    reply_length: int | None = None  # the length to which diffusion pads completions
    maskable_share: float = 0  # for diffusion, the largest trained share of any sequence
    sharing: Sharing | None = None
    ids_in_loss: frozenset[int] = frozenset()
    held_out: Origins = field(default_factory=lambda: Origins(np.arange(0), np.zeros(0, bool)))


class DataPass:
    """Reads every row once. Writes the tokens to the task's output folder, if it has one."""

    def __init__(
        self,
        data: DataSpec,
        training: TrainingSpec,
        tokenizer: PreTrainedTokenizerBase,
        encoder: RowEncoder,
        usage: UsageTracker,
        task: PlanTask,
        note: Callable[[str], None],
        images: ImageEncoder,
    ) -> None:
        self._data, self._training, self._task, self._note = data, training, task, note
        self._encoder, self._usage, self._images = encoder, usage, images
        self._tally = Tally(tokenizer, images)
        self._writer = TokenWriter(task.output) if task.output else None
        self._row_of, self._is_cut, self._rows_read = array("q"), array("b"), 0

    def run(self) -> PreparedData:
        tally = self._tally
        read = [*self._read_all("train"), *self._read_all("eval")]
        held_out = self._held_out(read)
        ends = np.cumsum([each.examples for each in read])
        spans = [slice(end - each.examples, end) for each, end in zip(read, ends, strict=True)]
        repeats = np.concatenate(
            [
                repeats_of(~held_out[span], each.weight, (self._training.seed, at))
                for at, (each, span) in enumerate(zip(read, spans, strict=True))
            ]
        )
        summary = tally.finish(held_out, repeats)
        for each, span in zip(read, spans, strict=True):
            each.train, each.eval = int(repeats[span].sum()), int(held_out[span].sum())
            each.tokens = tally.tokens_of(span)
        summary.shapes = sorted({shape for each in read for shape in each.shapes})
        if self._data.listed("train") or self._data.listed("eval"):
            summary.sources = read
        tally.summary.unused = self._usage.report.pieces()
        for warning in self._usage.report.warnings():
            self._note(warning)
        if self._writer:
            self._writer.finish(held_out, repeats)
        return PreparedData(
            summary,
            tally.longest_sequence,
            tally.padded_batch_tokens(self._training.batch_size),
            tally.has_conversations,
            ids_in_loss=frozenset(tally.ids_in_loss),
            sharing=tally.sharing(self._training.batch_size),
            held_out=Origins(
                np.asarray(self._row_of)[held_out], np.asarray(self._is_cut, bool)[held_out]
            ),
        )

    def _held_out(self, read: list[SourceSummary]) -> np.ndarray:
        data, sizes = self._data, [each.examples for each in read]
        if data.eval is not None:
            return np.repeat([each.source == "eval" for each in read], sizes)
        kept = split_to_repeat(self._task, self._tally.summary.data_sha256["train"], sum(sizes))
        if kept is not None:
            return kept
        wanted = min(int(sum(sizes) * data.eval_fraction), data.max_eval_rows)
        hashes = np.asarray(self._tally.prompt_hashes)
        drawn = hold_out(hashes, wanted, self._training.seed, sizes)
        return self._tally.labels.with_every_label_trained(drawn, hashes)

    def _read_all(self, field: Source) -> list[SourceSummary]:
        """Reads the sources of `data.train` or `data.eval`. Their rows are numbered as one."""
        sources, read, self._rows_read = sources_of(self._data, field), [], 0
        for at, source in enumerate(sources):
            self._tally.begin_source(source.name, len(sources) - at)
            self._usage.report.source_name = source.name
            read.append(self._read(source))
            if not read[-1].examples:
                raise self._nothing_usable(source)
        if read:
            self._tally.summary.data_sha256[field] = joint_sha256([each.sha256 for each in read])
        return read

    def _read(self, source: MixedSource) -> SourceSummary:
        """Reads and encodes one source."""
        name = source.name or source.param
        found = SourceSummary(source=source.field, name=name, weight=source.weight)
        suggested_to = found if source.name else self._tally.summary

        def suggest(columns: dict[str, str]) -> None:
            suggested_to.suggested_columns = suggested_to.suggested_columns or columns

        try:
            with source.blamed():
                opened, note = source.open(self._task, self._note), source.naming(self._note)
                if self._usage.kind == "classes":
                    examples = labelled_texts(opened.rows, source.settings, note)
                else:
                    examples = to_examples(
                        opened.rows,
                        source.settings,
                        note,
                        takes_pairs=self._usage.kind in JUDGED_KINDS,
                        takes_images=self._images.takes_images,
                        suggest=suggest,
                    )
                for batch in in_batches(source.marked(examples)):
                    self._take(source, found, self._images.admit(batch))
        except TuneryError as error:
            if source.param == "data.eval":
                error.message = f"In the held-out data: {error.message}"
            raise
        found.sha256 = opened.sha256
        return found

    def _take(
        self, source: MixedSource, found: SourceSummary, batch: list[Example | BadRow]
    ) -> None:
        tally, examples, name = self._tally, [], source.field
        shapes = {example.shape for example in batch if isinstance(example, Example)}
        found.shapes = sorted({*found.shapes, *shapes})
        for given, row in zip(batch, self._encoder.encode(batch), strict=True):
            is_malformed = isinstance(row, BadRow) and not isinstance(row, SkippedRow)
            if isinstance(row, BadRow) and is_malformed and source.settings.on_bad_row == "fail":
                raise TuneryError(
                    f"Row at line {row.line}: " + row.reason + TO_SKIP_BAD_ROWS,
                    code="invalid_row",
                )
            if isinstance(row, Encoded):
                tally.measure(row)
                row = row if row.examples else LeftOut(row.line, row.why_empty)
            if isinstance(row, Encoded):
                assert isinstance(given, Example)
                tally.use(row)
                self._usage.account_for(name, given)
                examples += row.examples
                self._row_of.extend([self._rows_read] * len(row.examples))
                self._is_cut.extend([row.cut_tokens > 0] * len(row.examples))
            else:
                tally.reject(name, row.line, source.with_own_fixes(row.reason))
                found.rejected += 1
            self._rows_read += 1
        found.read += len(batch)
        found.examples += len(examples)
        if self._writer and examples:
            self._writer.write(examples)

    def _nothing_usable(self, source: MixedSource) -> TuneryError:
        own = source.field, source.name
        rejections = [r for r in self._tally.rejections if (r.source, r.source_name) == own]
        name = f"{source.param} ({source.name})" if source.name else source.param
        why = " ".join(
            f"{r.rows} left out (first at line {r.lines[0]}): {r.reason}" for r in rejections[:3]
        )
        return TuneryError(
            f"No row of {name} can be used. {why or 'It has no rows.'}",
            code="no_usable_rows",
            fixes=fixes_of(r.reason for r in rejections[:3]),
            param=source.param,
        )


def in_batches(examples: Iterable[Example | BadRow]) -> Iterator[list[Example | BadRow]]:
    """Yields batches that are bounded by size too, so memory stays flat on long rows and images."""
    batch: list[Example | BadRow] = []
    characters = image_bytes = 0
    for example in examples:
        batch.append(example)
        if isinstance(example, Example):
            characters += len(example.text or "") + sum(len(t["content"]) for t in example.turns)
            image_bytes += sum(len(file.content) for file in example.images.values())
        is_large = characters >= _BATCH_CHARACTERS or image_bytes >= _BATCH_IMAGE_BYTES
        if len(batch) == _BATCH_ROWS or is_large:
            yield batch
            batch, characters, image_bytes = [], 0, 0
    if batch:
        yield batch
