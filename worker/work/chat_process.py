"""The worker's side of its chat process: giving it orders, and noticing that it died or froze."""

import sys
import time

from core.errors import TuneryError
from core.protocol.chat import HOST, REPLY, Order, Reply, ServingTask
from worker.process.children import BEAT, LAPSED
from worker.process.vitals import Vitals
from worker.work.supervisor import Context

_FIX = "Try again; the worker's log may have the cause."


class ChatProcess:
    def __init__(self, context: Context, task: ServingTask, device: str) -> None:
        self.device = device  # the one that it can see
        settings = context.service.settings
        self._stall_seconds = min(settings.stall_seconds, settings.lease_seconds)
        gpus = [] if device == HOST else [device]
        self._child = context.forks.start("chat", task.model_dump(mode="json"), gpus, _log)
        self._watch_anew()

    def order(self, order: Order) -> None:
        self._watch_anew()
        self._child.send_line(order.model_dump_json().encode())

    def hide(self, token: str | None) -> None:
        """Removes the next caller's hub token from what the process writes."""
        self._child.hide(token)

    def receive(self, seconds: float) -> list[Reply]:
        """Returns the messages that have arrived. Raises once the process has ended."""
        replies = [REPLY.validate_json(line) for line in self._child.receive_lines(seconds)]
        if replies:
            self._heard_at = time.monotonic()
        if self._child.is_running:
            return replies
        if self._child.ending == LAPSED:
            message = f"The worker froze or lost the database, and its chat process ended. {_FIX}"
            raise TuneryError(message, code="worker_lost")
        if self._vitals.was_killed_for_memory():
            message = "The box ran out of memory, and the chat process was ended to spare its jobs."
            raise TuneryError(f"{message} Try again later.", code="out_of_memory")
        message = f"The chat process {self._child.how_it_ended}. {_FIX}"
        raise TuneryError(message, code="process_crashed")

    def check_is_working(self) -> None:
        """Raises if the process has stalled. Call it only while the process has work to do."""
        if self._vitals.stall() and time.monotonic() - self._heard_at > self._stall_seconds:
            message = f"The chat process did nothing for {self._stall_seconds:g} s, and was ended."
            raise TuneryError(f"{message} {_FIX}", code="stalled")

    def beat(self) -> None:
        """Sends a heartbeat. Without them the keeper kills the process, because others will soon
        count its memory as free."""
        self._child.say(BEAT)

    def close(self) -> None:
        self._child.close()

    def _watch_anew(self) -> None:
        self._vitals, self._heard_at = Vitals(self._child, self._stall_seconds), time.monotonic()


def _log(lines: bytes) -> None:
    sys.stderr.write(lines.decode(errors="replace"))
