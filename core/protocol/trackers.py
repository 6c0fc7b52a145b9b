"""The messages between the API and the process that holds a tracker's library."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from core.spec.trackers import Tracker

Series = Literal["training", "held_out"]
EVENT_FILE = "events.out.tfevents.tunery"


class Position(BaseModel):
    """The last step of each series that a tracker has received.

    Steps that are trained again after a crash come before it, and so are not sent twice.
    """

    training: int = 0
    held_out: int = -1
    file_bytes: int = 0  # the length of TensorBoard's event file


class Point(BaseModel):
    series: Series
    step: int
    values: dict[str, float | None]

    @property
    def numbers(self) -> dict[str, float]:
        """The values with NaN in place of None, because JSON has no NaN and trackers have no
        null."""
        return {name: float("nan") if v is None else v for name, v in self.values.items()}


class Open(BaseModel):
    """Asks the tracker to create the job's run, or to resume it if it exists."""

    kind: Literal["open"] = "open"
    tracker: Tracker
    job_id: str
    name: str
    owner: str
    spec: dict[str, Any]
    folder: Path
    position: Position


class Log(BaseModel):
    kind: Literal["log"] = "log"
    points: list[Point]


class Close(BaseModel):
    """The job has ended, or has left its devices for now."""

    kind: Literal["close"] = "close"
    status: str
    summary: dict[str, float | str]


class TrackerResponse(BaseModel):
    position: Position = Position()
    url: str | None = None
    path: str | None = None
    error: str | None = None


REQUEST: TypeAdapter[Open | Log | Close] = TypeAdapter(
    Annotated[Open | Log | Close, Field(discriminator="kind")]
)
