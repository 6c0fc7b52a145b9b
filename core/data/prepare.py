"""The whole pass over a job's data: file -> rows -> examples -> tokens, counted and split."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from transformers import PreTrainedTokenizerBase

from core.data.example import BadRow, Example, SkippedRow
from core.data.images.encoding import ImageEncoder
from core.data.measured import Origins
from core.data.shapes import to_examples
from core.data.sources import OpenSource
from core.data.split import hold_out, split_to_repeat
from core.data.tally import Sharing, Tally
from core.data.token_file import TokenWriter
from core.data.tokens import Encoded, LeftOut, RowEncoder
from core.data.usage import JUDGED_KINDS, UsageTracker
from core.errors import TuneryError
from core.fixes import fixes_of, propose
from core.protocol.tasks import PlanTask
from core.spec.data import DataSource, DataSpec
from core.spec.data_summary import DataSummary, Source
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
        images: ImageEncoder | None = None,
    ) -> None:
        self._data, self._training, self._task, self._note = data, training, task, note
        self._encoder, self._usage, self._images = encoder, usage, images
        self._tally = Tally(tokenizer, images)
        self._writer = TokenWriter(task.output) if task.output else None
        self._row_of, self._is_cut, self._rows_read = array("q"), array("b"), 0

    def run(self) -> PreparedData:
        data, tally = self._data, self._tally
        training_examples = self._read("train", data.train) if data.train else 0
        if data.eval is None:
            wanted = min(int(training_examples * data.eval_fraction), data.max_eval_rows)
            sha256 = tally.summary.data_sha256["train"]
            held_out = split_to_repeat(self._task, sha256, training_examples)
            if held_out is None:
                held_out = hold_out(np.asarray(tally.prompt_hashes), wanted, self._training.seed)
        else:
            held_out = np.repeat([False, True], [training_examples, self._read("eval", data.eval)])
        tally.summary.unused = self._usage.report.pieces()
        for warning in self._usage.report.warnings():
            self._note(warning)
        if self._writer:
            self._writer.finish(held_out)
        return PreparedData(
            tally.finish(held_out),
            tally.longest_sequence,
            tally.padded_batch_tokens(self._training.batch_size),
            tally.has_conversations,
            ids_in_loss=frozenset(tally.ids_in_loss),
            sharing=tally.sharing(self._training.batch_size),
            held_out=Origins(
                np.asarray(self._row_of)[held_out], np.asarray(self._is_cut, bool)[held_out]
            ),
        )

    def _read(self, name: Source, source: DataSource) -> int:
        """Reads and encodes one source, and returns how many examples it gave."""
        before, self._rows_read = len(self._tally.prompt_hashes), 0
        try:
            opened = OpenSource(source, self._data, self._task, self._note)
            rows = islice(opened.rows, self._data.max_rows)
            takes_pairs = self._usage.kind in JUDGED_KINDS
            examples = to_examples(
                rows,
                self._data,
                self._note,
                takes_pairs=takes_pairs,
                takes_images=self._images is not None and self._images.takes_images,
                suggest=self._suggest,
            )
            for batch in in_batches(examples):
                self._take(name, self._images.admit(batch) if self._images else batch)
        except TuneryError as error:
            error.param = error.param or f"data.{name}"
            if name == "eval":
                error.message = f"In the held-out data: {error.message}"
            raise
        self._tally.summary.data_sha256[name] = opened.sha256
        found = len(self._tally.prompt_hashes) - before
        if not found:
            raise self._nothing_usable(name)
        return found

    def _suggest(self, columns: dict[str, str]) -> None:
        summary = self._tally.summary
        summary.suggested_columns = summary.suggested_columns or columns

    def _take(self, name: Source, batch: list[Example | BadRow]) -> None:
        tally, examples = self._tally, []
        for shape in {example.shape for example in batch if isinstance(example, Example)}:
            tally.summary.shapes = sorted({*tally.summary.shapes, shape})
        for given, row in zip(batch, self._encoder.encode(batch), strict=True):
            is_malformed = isinstance(row, BadRow) and not isinstance(row, SkippedRow)
            if isinstance(row, BadRow) and is_malformed and self._data.on_bad_row == "fail":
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
                tally.reject(name, row.line, row.reason)
            self._rows_read += 1
        if self._writer and examples:
            self._writer.write(examples)

    def _nothing_usable(self, name: Source) -> TuneryError:
        rejections = [r for r in self._tally.rejections if r.source == name]
        why = " ".join(
            f"{r.rows} left out (first at line {r.lines[0]}): {r.reason}" for r in rejections[:3]
        )
        return TuneryError(
            f"No row of data.{name} can be used. {why or 'It has no rows.'}",
            code="no_usable_rows",
            fixes=fixes_of(r.reason for r in rejections[:3]),
            param=f"data.{name}",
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
