"""A row's values by role, and the notes on columns that have none."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from core.data.example import Row
from core.data.shapes import names
from core.data.shapes.detect import Layout
from core.data.shapes.faults import RowError, brief, listed
from core.data.shapes.json_values import decoded
from core.data.shapes.values import is_blank

_MOST_COLUMNS_NOTED = 50


@dataclass(frozen=True)
class Cells:
    layout: Layout
    fields: dict[str, Any]
    keys: dict[str, str]  # by role

    def get(self, role: str) -> Any:
        """The role's value, or None if it is absent, null or empty."""
        value = self.fields[self.keys[role]] if role in self.keys else None
        if is_blank(value):
            return None
        return decoded(value, self.title(role)) if role in self.layout.encoded else value

    def require(self, role: str) -> Any:
        value = self.get(role)
        if value is not None:
            return value
        if role in self.keys:
            raise RowError(f"{self.title(role)} is empty. Fill it in or remove the row.")
        raise RowError(
            f"The row has no {self.title(role)}, as other rows do. It has {listed(self.fields)}."
        )

    def title(self, role: str) -> str:
        return f"'{self.keys.get(role) or self.layout.columns[role]}'"


class Binder:
    """Matches each row's keys to the layout, since rows need not spell or have the same ones."""

    def __init__(self, layout: Layout, is_mapped: bool, note: Callable[[str], None]) -> None:
        self._layout = layout
        self._is_mapped = is_mapped
        self._note = note
        self._noted: set[str] = set()
        self._match = lru_cache(maxsize=256)(self._match_keys)

    def bind(self, row: Row) -> Cells:
        keys, media = self._match(tuple(row.fields))
        if held := [key for key in media if row.fields[key] not in (None, "", [])]:
            raise RowError(
                f"The row has {listed(held)}, and only text can be trained. To train without it, "
                "name the text columns in data.columns."
            )
        return Cells(self._layout, row.fields, keys)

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
        self._note_unused(free)
        media = [] if self._is_mapped else [key for key in free if names.fold(key) in names.MEDIA]
        return keys, media

    def _note_unused(self, unused: list[str]) -> None:
        fresh = [key for key in unused if key not in self._noted and not names.is_bookkeeping(key)]
        if fresh and len(self._noted) < _MOST_COLUMNS_NOTED:
            self._noted.update(fresh)
            self._note(_unused_note(self._layout, fresh))


def _unused_note(layout: Layout, unused: list[str]) -> str:
    columns = f"the column{'s' * (len(unused) > 1)} {listed(unused)}"
    if layout.shape not in ("text", "prompt"):
        return (
            f"Training ignores {columns} and reads {_pasted(layout.columns)}. "
            "To change that, set data.columns or data.prompt_template."
        )
    request = layout.columns.get("text") or layout.columns.get("prompt")
    mapping = ({"prompt": request} if request else {}) | {"completion": unused[0]}
    reading = (
        f"{brief(request)} is trained as plain text, without {columns}"
        if layout.shape == "text"
        else f"The rows are prompts without replies, and only graders see {columns}"
    )
    return (
        f"{reading}. To teach the model to answer with {brief(unused[0])}, set {_pasted(mapping)}."
    )


def _pasted(mapping: dict[str, str]) -> str:
    return f'"columns": {json.dumps(mapping, ensure_ascii=False)}'
