"""Logs a job to one TensorBoard event file. Bytes past the recorded length are rewritten."""

import json
import os
import textwrap
import time

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from api.background.trackers.run import Run
from api.background.trackers.summary import flatten
from core.protocol.trackers import EVENT_FILE, Close, Open, Point, Position


class TensorboardRun(Run):
    def __init__(self, job: Open) -> None:
        job.folder.mkdir(exist_ok=True)
        self.path, self._file = str(job.folder), (job.folder / EVENT_FILE).open("ab")
        is_whole = self._file.tell() >= job.position.file_bytes
        self.position = job.position if is_whole else Position()
        self._file.truncate(self.position.file_bytes)
        self._records = RecordWriter(self._file)
        if not self.position.file_bytes:
            self._write(Event(file_version="brain.Event:2"))
            settings = {k: v for k, v in flatten(job.spec).items() if v is not None}
            self._write(Event(summary=hparams_pb(settings)))
        self._write_text("spec", job.spec)
        self._flush()

    def log(self, points: list[Point]) -> None:
        for point in points:
            self._write_scalars(point.step, point.numbers)
        self._flush()

    def close(self, ending: Close) -> None:
        figures = {k: v for k, v in ending.summary.items() if not isinstance(v, str)}
        grouped = {name.replace(".", "/", 1): value for name, value in figures.items()}
        self._write_scalars(self.position.training, grouped)
        self._write_text("summary", ending.summary)
        self._flush()

    def _write_scalars(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write(Event(step=step, summary=Summary(value=scalars)))

    def _write_text(self, tag: str, content: object) -> None:
        """Writes JSON as a code block, because TensorBoard would render users' text as Markdown."""
        text = textwrap.indent(json.dumps(content, indent=2, ensure_ascii=False), "    ")
        self._write(Event(step=self.position.training, summary=text_pb(tag, text)))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._records.write(event.SerializeToString())

    def _flush(self) -> None:
        self._file.flush()
        self.position.file_bytes = os.fstat(self._file.fileno()).st_size
