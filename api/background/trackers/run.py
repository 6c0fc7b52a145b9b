"""What each tracker's module provides."""

from abc import ABC, abstractmethod

from core.protocol.trackers import Close, Point, Position


class Run(ABC):
    """One job's run in one tracker, constructed from an `Open` request.

    The constructor moves `position` back if the tracker has received less than SQL recorded.
    """

    position: Position
    url: str | None = None
    path: str | None = None

    @abstractmethod
    def log(self, points: list[Point]) -> None: ...

    @abstractmethod
    def close(self, ending: Close) -> None: ...

    def abandon(self) -> None:  # noqa: B027
        """Called when the API is gone. Override it if the library buffers what it is given."""
