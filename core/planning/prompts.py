"""Reads, checks and tokenises the held-out prompts that the report's two models complete."""

from collections.abc import Callable
from itertools import chain, islice

import numpy as np

from core.data.chat import ChatFormat
from core.data.example import BadRow, Example
from core.data.images.encoding import without_files
from core.data.measured import PROMPTS, Origins, write_measured
from core.data.mix import MixedSource, held_out_sources, measured_sources, source_of_rows
from core.data.prepare import TO_SKIP_BAD_ROWS
from core.data.prompts import PromptEncoder
from core.data.shapes import to_examples
from core.data.token_file import TokenWriter
from core.data.tokens import Encoded, Encoder, Sequence, tokenize
from core.data.usage import JUDGED_KINDS
from core.errors import TuneryError
from core.graders import Answer
from core.graders.automatic import compare
from core.planning.draft import Draft
from core.planning.grading import GraderTrials
from core.planning.references import KIND_SAMPLE, as_written, kind_of, up_to_last_call
from core.spec.data_summary import CompletionKind
from core.spec.plan import Plan


class HeldOutPrompts:
    """Reads the held-out rows again, because the first pass kept tokens and graders need text."""

    def __init__(self, plan: Plan, draft: Draft, rows: np.ndarray) -> None:
        assert plan.spec.data
        self._plan, self._tokenizer, self._task = plan, draft.tokenizer, draft.task
        self._images, self._sources = draft.images, held_out_sources(plan.spec.data)
        self._examples: dict[int, Example] = {}
        listed, source_of = measured_sources(plan), source_of_rows(plan, rows)
        kinds, first_row = [], 0
        for at, source in enumerate(self._sources):
            kinds.append(self._read(source, first_row, set(rows[source_of == at].tolist())))
            if listed:
                listed[at].completion_kind = kinds[-1]
                first_row += listed[at].read
        # Any completion can be compared as text, so that serves sources of several kinds.
        found = set(filter(None, kinds))
        self.kind: CompletionKind | None = "text" if len(found) > 1 else next(iter(found), None)
        if not plan.spec.evaluation.graders:  # a document has no prompt, and graders say so
            self._examples = {r: e for r, e in self._examples.items() if e.text is None}
        self.compared = 0  # how many of the written prompts have a reference of that kind

    def _read(self, source: MixedSource, first_row: int, wanted: set[int]) -> CompletionKind | None:
        """Keeps the wanted rows of one source, and returns the kind of its completions."""
        spec = self._plan.spec
        whole = to_examples(
            source.open(self._task, _said_before).rows,
            source.settings,
            _said_before,
            takes_pairs=spec.objective is not None and spec.objective.data_kind in JUDGED_KINDS,
            takes_images=self._images.takes_images,
        )
        examples = (
            without_files(each) if isinstance(each, Example) else each
            for each in source.marked(whole)
        )
        head = [] if spec.evaluation.graders else list(islice(examples, KIND_SAMPLE))
        kind = kind_of([example for example in head if isinstance(example, Example)])
        rows = range(first_row, max(wanted, default=-1) + 1)
        for row, example in zip(rows, chain(head, examples), strict=False):
            if row in wanted and isinstance(example, Example):
                self._examples[row] = up_to_last_call(example) if kind == "tool_calls" else example
        return kind

    def keep(self, rows: np.ndarray) -> None:
        """Leaves out all but these rows."""
        wanted = set(rows.tolist())
        self._examples = {row: each for row, each in self._examples.items() if row in wanted}

    def longest_reply(self) -> int:
        """Returns the length in tokens of the longest completion, or 0 if no row has one."""
        chat = ChatFormat(self._tokenizer, self._plan.vocabulary)
        replies = [text for each in self._examples.values() if (text := as_written(each, chat))]
        return max(map(len, tokenize(self._tokenizer, replies)), default=0)

    def write(self, longest_prompt: int, note: Callable[[str], None]) -> list[int]:
        """Writes the prompts that fit, and returns the length of each."""
        spec, kept = self._plan.spec, self._encoded(longest_prompt, note)
        if spec.evaluation.graders and not kept:
            raise TuneryError(
                f"No held-out row can be graded: its prompt must fit in {longest_prompt} tokens, "
                "and it must hold what the graders read. Fix the rows, or lower max_new_tokens.",
                code="no_usable_rows",
                param=f"data.{self._sources[0].field}",
            )
        if spec.evaluation.graders and len(kept) < len(self._examples):
            note(
                f"{len(self._examples) - len(kept)} held-out rows are not graded: their prompts "
                f"are over {longest_prompt} tokens, or they lack what a grader reads."
            )
        if kind := self.kind:
            rows = (Answer(**example[0].about) for example in kept.values())
            self.compared = sum(compare(kind, row) is not None for row in rows)
        if self._task.output and kept:
            folder = self._task.output / PROMPTS
            folder.mkdir()
            writer = TokenWriter(folder)
            writer.write(list(kept.values()))
            writer.finish(np.ones(len(kept), dtype=bool))
            origins = Origins(np.array(list(kept)), np.zeros(len(kept), dtype=bool))
            write_measured(folder, origins, np.arange(len(kept)))
        return [len(example[0].ids) for example in kept.values()]

    def _encoded(
        self, longest_prompt: int, note: Callable[[str], None]
    ) -> dict[int, list[Sequence]]:
        spec, kept = self._plan.spec, {}
        graders = spec.evaluation.graders
        trials = GraderTrials(graders, self._task, "evaluation.graders")
        with trials.grader_set:
            encoder = PromptEncoder(
                self._tokenizer,
                Encoder(
                    self._tokenizer, self._plan.vocabulary, spec.training.max_length, self._images
                ),
                "evaluation.graders",
                longest_prompt,
                trials.check,
            )
            encoded = encoder.encode(list(self._examples.values()))
            for row, found in zip(self._examples, encoded, strict=True):
                if isinstance(found, Encoded) and found.examples:
                    kept[row] = found.examples[0]
                elif isinstance(found, BadRow) and graders:
                    self._refuse(row, found)
            trials.warn(spec, self._tokenizer, note)
        return kept

    def _refuse(self, row: int, fault: BadRow) -> None:
        """Raises an error for a row that cannot be graded, unless its source skips bad rows."""
        source = self._sources[int(source_of_rows(self._plan, np.array(row)))]
        if source.settings.on_bad_row == "fail":
            with source.blamed():
                message = f"Held-out row at line {fault.line}: " + fault.reason + TO_SKIP_BAD_ROWS
                raise TuneryError(message, code="invalid_row")


def _said_before(_warning: str) -> None:
    """Drops a warning, because the first pass over the file has given it already."""
