"""A job's sources of data, each with its own reading options. A single source is a mix of one."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from core.data.example import BadRow, Example
from core.data.sources import OpenSource
from core.errors import TuneryError
from core.fixes import Fix, Proposal, fixes_of
from core.protocol.tasks import PlanTask
from core.spec.data import READING_OPTIONS, DataSpec, ListedFile, ListedSource, OneSource
from core.spec.data_summary import DataSummary, Source, SourceSummary


@dataclass(frozen=True)
class MixedSource:
    """One source of `data.train` or `data.eval`."""

    field: Source
    param: str  # its place in the spec, such as `data.train` or `data.train.2`
    name: str | None  # None if it is not in a list
    location: OneSource
    settings: DataSpec  # `data`, with the source's own reading options
    weight: float = 1

    def open(self, task: PlanTask, note: Callable[[str], None]) -> OpenSource:
        """Opens the source's rows, up to `max_rows`. Its warnings name the source."""
        opened = OpenSource(self.location, self.param, self.settings, task, self.naming(note))
        opened.rows = islice(opened.rows, self.settings.max_rows)
        return opened

    def marked(self, examples: Iterable[Example | BadRow]) -> Iterator[Example | BadRow]:
        """Yields the examples with this source's name, which graders and their errors need."""
        for each in examples:
            if self.name and isinstance(each, Example):
                yield replace(each, source_name=self.name)
            else:
                yield each

    def naming(self, note: Callable[[str], None]) -> Callable[[str], None]:
        """Returns a function that gives `note` warnings about this source."""
        return lambda warning: note(self.named(warning))

    def named(self, message: str) -> str:
        """Returns a message that says which source of a list it is about."""
        if self.name is None:
            return message
        return f"In {self.param} ({self.name}): " + self.with_own_fixes(message)

    def with_own_fixes(self, message: str) -> str:
        """Returns the message with fixes that change this source alone."""
        return Proposal(message, map(self._own_fix, fixes_of([message])))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Makes an error in the block name this source, and its own setting."""
        try:
            yield
        except TuneryError as error:
            error.message = self.named(error.message)
            if error.param != (own := self._own_field(error.param or "")) and error.param:
                error.message += f" To change this source alone, set {own}."
            error.param = own or self.param
            error.fixes = list(map(self._own_fix, error.fixes))
            raise

    def _own_fix(self, fix: Fix) -> Fix:
        return fix.model_copy(update={"field": self._own_field(fix.field)})

    def _own_field(self, field: str) -> str:
        section, _, inner = field.partition(".")
        is_option = section == "data" and inner.partition(".")[0] in READING_OPTIONS
        return f"{self.param}.{inner}" if is_option and self.name else field


def sources_of(data: DataSpec, field: Source) -> list[MixedSource]:
    """Returns the sources of `data.train` or `data.eval`, in the order in which they are read."""
    given, listed = getattr(data, field), data.listed(field)
    if not listed:
        return [] if given is None else [MixedSource(field, f"data.{field}", None, given, data)]
    names = [each.name or _default_name(each) for each in listed]
    uses = Counter(names)
    return [
        MixedSource(
            field,
            f"data.{field}.{at}",
            f"{name} #{at}" if uses[name] > 1 and not each.name else name,
            each.file if isinstance(each, ListedFile) else each,
            data.model_copy(update=each.reading_options()),
            each.weight,
        )
        for at, (name, each) in enumerate(zip(names, listed, strict=True))
    ]


def held_out_sources(data: DataSpec) -> list[MixedSource]:
    """Returns the sources that the held-out rows come from."""
    return sources_of(data, "eval") or sources_of(data, "train")


def measured_sources(summary: DataSummary) -> list[SourceSummary]:
    """Returns the plan's figures of the sources that the held-out rows come from."""
    return [each for each in summary.sources if each.source == "eval"] or summary.sources


def source_of_rows(summary: DataSummary, rows: np.ndarray) -> np.ndarray:
    """Returns the index among those sources of each held-out row, which are numbered as one."""
    ends = np.cumsum([each.read for each in measured_sources(summary)])
    return np.searchsorted(ends, rows, side="right")


def rows_in_sources(summary: DataSummary, rows: np.ndarray) -> np.ndarray:
    """Returns the number of each held-out row within its own source."""
    starts = np.cumsum([0, *(each.read for each in measured_sources(summary))])
    return rows - starts[source_of_rows(summary, rows)]


def joint_sha256(digests: list[str]) -> str:
    """Returns one digest for several sources. A list of one file has that file's digest."""
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def _default_name(source: ListedSource) -> str:
    fields = dict(source)
    name = next(fields[k] for k in ("file", "hub", "path", "sample", "predictions") if k in fields)
    return "/".join([name, *filter(None, [fields.get("config"), fields.get("data_dir")])])
