"""What each tracker's module provides."""

from abc import ABC, abstractmethod

from core.protocol.trackers import Close, Point, Position


class Run(ABC):
    """Made from an `Open`. It sets `position` back if the tracker has less than was stored."""

    position: Position
    url: str | None = None
    path: str | None = None

    @abstractmethod
    def log(self, points: list[Point]) -> None: ...

    @abstractmethod
    def close(self, ending: Close) -> None: ...

    def abandon(self) -> None:  # noqa: B027
        """The API is gone. For a library that holds back what it was given."""
