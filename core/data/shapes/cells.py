"""A row's values by role."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from core.data.example import ReadFile, Row, RowWithFiles
from core.data.shapes import images, names
from core.data.shapes.detect import RowLayout
from core.data.shapes.faults import ParseError, listed
from core.data.shapes.json_values import decoded
from core.data.shapes.ledger import CellPath, Ledger
from core.data.shapes.values import is_blank


@dataclass(frozen=True)
class Cells:
    layout: RowLayout
    fields: dict[str, Any]
    keys: dict[str, str]  # the row's column for each role
    free: list[str]  # the columns that have no role
    read_file: ReadFile | None = None
    ledger: Ledger = field(default_factory=Ledger)

    def get(self, role: str) -> Any:
        """Returns the role's value, or None if it is absent, null or empty."""
        value = self.fields[self.keys[role]] if role in self.keys else None
        if is_blank(value):
            return None
        return decoded(value, self.title(role)) if role in self.layout.encoded else value

    def require(self, role: str) -> Any:
        """Returns the role's value. Raises if it is absent or empty."""
        value = self.get(role)
        if value is not None:
            return value
        if role in self.keys:
            raise ParseError(f"{self.title(role)} is empty. Fill it in or remove the row.")
        raise ParseError(
            f"The row has no {self.title(role)}, as other rows do. It has {listed(self.fields)}."
        )

    def title(self, role: str) -> str:
        """Returns the quoted name of the role's column, for error messages."""
        return f"'{self.keys.get(role) or self.layout.columns[role]}'"

    def place(self, role: str) -> CellPath:
        return CellPath((self.keys.get(role, role),), role, self.ledger)


class Binder:
    """Matches each row's keys to the layout's roles. Rows may lack keys or spell them otherwise."""

    def __init__(self, layout: RowLayout, is_mapped: bool) -> None:
        self._layout = layout
        self._is_mapped = is_mapped
        self._match = lru_cache(maxsize=256)(self._match_keys)

    def bind(self, row: Row) -> Cells:
        keys, free = self._match(tuple(row.fields))
        for key in () if self._is_mapped else free:
            is_image = names.fold(key) in names.SYNONYMS["images"]
            medium = "an image" if is_image else images.unsupported_medium(key)
            if not medium or is_blank(row.fields[key]):
                continue
            if not is_image or "images" not in keys:
                reason = "A document can have none" if is_image else "That is not supported"
                raise ParseError(
                    f"The row has {medium} in {listed([key])}. {reason}. To train without it, "
                    "name the other columns in data.columns."
                )
            if is_blank(row.fields[keys["images"]]):  # Some rows fill `image`, and others `images`.
                keys, free = keys | {"images": key}, [other for other in free if other != key]
        read_file = row.read_file if isinstance(row, RowWithFiles) else None
        return Cells(self._layout, row.fields, keys, free, read_file)

    def _match_keys(self, given: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
        layout, free, keys = self._layout, list(given), {}
        for column in layout.template.columns if layout.template else ():
            if key := names.find(column, free):
                free.remove(key)
        for role, column in layout.columns.items():
            if key := names.find(column, list(given)):
                keys[role] = key
        free = [key for key in free if key not in keys.values()]
        for role, synonyms in layout.optional.items():
            key = next((key for key in free if names.fold(key) in synonyms), None)
            if key and role not in keys:
                keys[role] = key
                free.remove(key)
        return keys, free
