"""Counts the unused pieces of all rows, and puts them into a few warnings."""

from collections import Counter
from collections.abc import Iterable, Iterator

from core.data.example import ITEM, Example, Path, Unused
from core.data.shapes.names import is_bookkeeping
from core.spec.data_summary import Source, UnusedPiece

# The reason and the fix for a piece that only identifies something.
BOOKKEEPING = (
    "The chat template does not write it.",
    'Set "chat_template" to Jinja text that writes it.',
)
MOST_PATHS = 200
_MOST_NAMED = 20  # in one warning
_LONGEST_KEY = 100
_BEYOND_THE_LIMIT = Unused(
    ("*",),
    f"Only the first {MOST_PATHS} paths are listed, and `*` stands for the rest.",
    "Remove the keys that the model does not need.",
)
_Key = tuple[Path, str, str | None]  # a piece's path, the reason, and the name of its source


class UsageReport:
    def __init__(self) -> None:
        self.source_name: str | None = None  # of the source in a list whose rows are counted now
        self._pieces: dict[_Key, UnusedPiece] = {}
        self._sizes: dict[_Key, int] = {}
        self._cautions: Counter[str] = Counter()
        self._first_seen: dict[str, str] = {}

    def count(
        self, source: Source, example: Example, pieces: Iterable[Unused], cautions: Iterable[str]
    ) -> None:
        """Counts one row. A piece that the row holds many times counts once."""
        for key in {self._listed(piece, source, example) for piece in pieces}:
            self._pieces[key].rows += 1
        for caution in cautions:
            self._cautions[caution] += 1
            where = " of the held-out data" if source == "eval" else ""
            where = f" of {self.source_name}" if self.source_name else where
            self._first_seen.setdefault(caution, f"line {example.line}{where}")

    def pieces(self) -> list[UnusedPiece]:
        """Returns the unused pieces, longest columns first, as those likely matter most."""
        return [self._pieces[key] for key in sorted(self._pieces, key=lambda k: -self._sizes[k])]

    def warnings(self) -> Iterator[str]:
        """Yields one warning for each reason, and one for all ids and timestamps."""
        pieces = self.pieces()
        by_reason: dict[str, list[UnusedPiece]] = {}
        for piece in pieces:
            if not piece.is_bookkeeping:
                by_reason.setdefault(piece.reason, []).append(piece)
        for reason, alike in by_reason.items():
            yield f"Not used: {_named(alike)}. {reason} " + alike[0].fix
        for caution, rows in self._cautions.items():
            yield f"In {_rows(rows)} (first at {self._first_seen[caution]}), " + caution
        if bookkeeping := [piece for piece in pieces if piece.is_bookkeeping]:
            yield f"Ids, timestamps and the like are not used: {_named(bookkeeping)}."

    def _listed(self, piece: Unused, source: Source, example: Example) -> _Key:
        """Lists a piece that is new, and returns the key under which it is counted."""
        name = self.source_name
        if (piece.path, piece.reason, name) not in self._pieces and len(self._pieces) >= MOST_PATHS:
            piece, name = _BEYOND_THE_LIMIT, None
        key = piece.path, piece.reason, name
        if key not in self._pieces:
            self._pieces[key] = UnusedPiece(
                path=_written(piece.path),
                rows=0,
                source=source,
                source_name=name,
                first_line=example.line,
                reason=piece.reason,
                fix=piece.fix[:2000],
                is_bookkeeping=piece.reason == BOOKKEEPING[0] or is_bookkeeping(piece.path[-1]),
            )
            if len(piece.fix) <= 2000:  # Validation dropped the fixes attached to the string.
                self._pieces[key].fix = piece.fix
            is_column = len(piece.path) == 1
            self._sizes[key] = len(str(example.columns.get(piece.path[0]))) if is_column else 0
        return key


def _written(path: Path) -> str:
    """Writes a path as `messages[].content[].text`."""
    steps = (key if key == ITEM else f".{key[:_LONGEST_KEY]}" for key in path[1:])
    return path[0][:_LONGEST_KEY] + "".join(steps)


def _named(pieces: list[UnusedPiece]) -> str:
    named = ", ".join(map(_with_rows, pieces[:_MOST_NAMED]))
    more = len(pieces) - _MOST_NAMED
    return f"{named} and {more} more (see `unused`)" if more > 0 else named


def _with_rows(piece: UnusedPiece) -> str:
    where = f" of {piece.source_name}" if piece.source_name else ""
    return f"{piece.path!r} ({_rows(piece.rows)}{where})"


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
