"""Keeps track of which pieces of a row were read.

Code that reads an object opens it as `Fields` and takes the keys that it understands. A key that
nothing takes is unused. So a key of a format that Tunery has never met is reported as well.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from core.data.example import ITEM, Message, Origin, Path
from core.data.shapes.names import fold
from core.data.shapes.values import is_blank

# Keys whose value only states what Tunery assumes anyway.
_SAYS_NOTHING = (
    ("type", "message"),
    ("status", "completed"),
    ("status", "success"),
    ("is_error", False),
    ("channel", "final"),
    ("eot", True),
    ("ipython", False),
)


class Ledger:
    """The objects that were opened in one row, and the messages that were made of them."""

    def __init__(self) -> None:
        self.opened: list[Fields] = []
        self.tool_paths: list[Path] = []
        self.images: dict[str, int] = {}  # a number for each image's data URL or path
        self._messages: dict[int, tuple[Message, Origin]] = {}  # by identity: turns may be equal

    def record(self, message: Message, origin: Origin) -> None:
        self._messages[id(message)] = message, origin

    def origin(self, message: Message) -> Origin:
        return self._messages[id(message)][1]

    def untaken(self) -> Iterator[Path]:
        """Yields the path of each key that holds a value and was not taken."""
        for fields in self.opened:
            yield from ((*fields.place.path, key) for key in fields.untaken())

    def discarded(self, kept: list[Message]) -> Iterator[Path]:
        """Yields the path of each message that was read and whose text is not among `kept`."""
        if len(kept) == len(self._messages):
            return
        texts = {message["content"].strip() for message in kept}
        for message, origin in self._messages.values():
            text = message["content"].strip()
            if text not in texts and not any(text in other for other in texts):
                yield origin.path


@dataclass(slots=True)
class CellPath:
    """Where a value stands in its row. `role` is the role of its column."""

    path: Path = ()
    role: str = ""
    ledger: Ledger = field(default_factory=Ledger)

    def at(self, key: str) -> "CellPath":
        return CellPath((*self.path, key), self.role, self.ledger)

    def items(self, value: Any) -> list[tuple[Any, "CellPath"]]:
        """Returns a list's items with their place. Any other value counts as a single item."""
        if not isinstance(value, list):
            return [(value, self)]
        place = self.at(ITEM)
        return [(item, place) for item in value]

    def open(self, value: dict[str, Any]) -> "Fields":
        fields = Fields(value, self)
        self.ledger.opened.append(fields)
        return fields

    def made(self, message: Message, keys: dict[str, Path] | None = None) -> Message:
        """Records that the message was read at this path, and returns the message."""
        self.ledger.record(message, Origin(self.path, self.role, keys or {}))
        return message


class Fields:
    """An object in a row, which remembers the keys that were read.

    Case and punctuation do not matter in keys: `toolUse` matches `tool_use`.
    """

    def __init__(self, value: dict[str, Any], place: CellPath) -> None:
        self.value, self.place = value, place
        self._keys = {fold(key): key for key, held in value.items() if held is not None}
        self._taken: set[str] = set()

    def find(self, *names: str) -> str | None:
        """Returns the first of these keys that holds something, or else the first empty one."""
        keys = [self._keys[name] for name in map(fold, names) if name in self._keys]
        if len(keys) > 1:
            keys.sort(key=lambda key: self.value[key] in ("", [], {}))
        return keys[0] if keys else None

    def peek(self, *names: str) -> Any:
        """Returns the value of the key that `find` gives, without taking it."""
        key = self.find(*names)
        return None if key is None else self.value[key]

    def take(self, *names: str) -> Any:
        """Returns the value of the key that `find` gives, which then counts as read."""
        return self.enter(*names)[0]

    def enter(self, *names: str) -> tuple[Any, CellPath]:
        """Like `take`, but also returns the value's path, for reading the pieces inside it."""
        key = self.find(*names)
        if key is None:
            return None, self.place
        self._taken.add(key)
        return self.value[key], self.place.at(key)

    @property
    def is_spent(self) -> bool:
        return len(self._taken) == len(self.value)

    def take_all(self) -> dict[str, Any]:
        self._taken.update(self.value)
        return self.value

    def untaken(self) -> list[str]:
        """Returns the keys that nothing took. One that repeats a taken key's text is left out."""
        if self.is_spent:
            return []
        texts = [self.value[key] for key in self._taken if isinstance(self.value[key], str)]
        return [
            key
            for key, held in self.value.items()
            if key not in self._taken
            and not is_blank(held)
            and held not in texts
            and (key, held) not in _SAYS_NOTHING
        ]
