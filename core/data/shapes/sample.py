"""The first rows of a source, as evidence of what each column holds."""

from collections.abc import Callable
from typing import Any

from core.data.example import Row
from core.data.shapes import names
from core.data.shapes.faults import ParseError
from core.data.shapes.values import is_blank


class ColumnSample:
    def __init__(self, rows: list[Row]) -> None:
        self._values: dict[str, list[Any]] = {}
        for row in rows:
            for column, value in row.fields.items():
                self._values.setdefault(column, []).extend([] if is_blank(value) else [value])
        self.columns = list(self._values)
        self.rows = rows

    def values(self, column: str) -> list[Any]:
        """Returns the column's values that are not blank."""
        return self._values[column]

    def named(self, synonyms: tuple[str, ...], taken: list[str]) -> list[str]:
        """Returns the columns with one of these names that are not `taken`.

        They come in the order of `synonyms`, with empty columns last.
        """
        free = [c for c in self.columns if names.fold(c) in synonyms and c not in taken]
        return sorted(free, key=lambda c: (not self._values[c], synonyms.index(names.fold(c))))

    def mostly(self, column: str, test: Callable[[Any], bool]) -> bool:
        """Whether at least half of the values pass, so that a few broken rows decide nothing."""
        values = self._values[column]
        return bool(values) and 2 * sum(_passes(test, value) for value in values) >= len(values)


def _passes(test: Callable[[Any], bool], value: Any) -> bool:
    try:
        return test(value)
    except ParseError:
        return False
