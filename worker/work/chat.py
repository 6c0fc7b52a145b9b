"""Serves chat and score requests one at a time, from a process that keeps its model loaded."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

import psutil
from sqlalchemy.exc import DBAPIError

from core.errors import TuneryError
from core.protocol.chat import (
    HOST,
    Abandon,
    Done,
    Order,
    Prepare,
    Prepared,
    Proceed,
    Reply,
    ServingTask,
)
from core.protocol.tasks import Failed
from core.scheduling.snapshot import ChatReservation
from core.spec.hardware import Device
from core.store import chats
from core.store.database import Transaction
from core.store.tables import OpenChat
from worker.devices.discovery import find_devices
from worker.work.chat_process import ChatProcess
from worker.work.supervisor import Context

logger = logging.getLogger("tunery")
POLL_SECONDS = 0.1  # while a model is loaded; a wake-up through SQLite can take a second
LOOK_SECONDS = 3
# How long a completion may go on once a job needs its memory or its caller has left.
GRACE_SECONDS = 10


class _Unwanted(Exception):
    """The caller has gone, and the process is ready for another order."""


class _NoMemory(Exception):
    pass


class Chat:
    def __init__(
        self, context: Context, worker_id: str, devices: list[Device], on_free: Callable[[], None]
    ) -> None:
        self.reservation: ChatReservation | None = None
        self._context, self._id, self._on_free = context, worker_id, on_free
        service = context.service
        self._database, self._storage = service.database, service.storage
        self._task = ServingTask(
            access=service.settings.access,
            jobs_folder=service.storage.jobs,
            devices=[*(d for d in devices if d.kind == "cuda"), *find_devices("cpu")],
        )
        self._process: ChatProcess | None = None
        self._loaded: str | None = None  # the base model of the chat reservation
        # a claimed request whose caller has not been told that it ended
        self._untold: str | None = None
        self._served_at: dict[str, float] = {}
        self._idle_until = 0.0
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def join(self) -> None:
        self.wake()
        self._thread.join(GRACE_SECONDS)

    def _serve(self) -> None:
        while not self._context.stopping.is_set():
            try:
                self._take_turn()
            except Exception as error:
                if isinstance(error, DBAPIError):
                    logger.warning("Chat cannot reach the database: %s", error.orig)
                else:
                    logger.exception("Chat failed.")
                self._end_process()
                self._context.stopping.wait(1)
        self._end_process()

    def _take_turn(self) -> None:
        self._woken.clear()
        if self._untold:  # the disk or the database failed, and the caller is still waiting
            with self._database.write() as tx:
                chats.close(tx, self._storage, self._untold)
            self._untold = None
        with self._database.read() as tx:
            is_asked = chats.next_for(tx, self._id, self._served_at) is not None
            must_leave = self.reservation is None or chats.must_leave(tx, self._id)
        is_spent = not is_asked and time.monotonic() > self._idle_until
        if must_leave or is_spent or not self._is_alive():
            self._leave()
        if is_asked and (chat := self._claim()):
            self._handle(chat)
            self._idle_until = time.monotonic() + self._context.service.settings.chat_idle_seconds
        else:
            self._woken.wait(POLL_SECONDS if self._process else LOOK_SECONDS)

    def _is_alive(self) -> bool:
        if self._process is None:
            return False
        try:
            for _ in range(3):  # both pipes must be read to their end before the keeper's report
                self._process.receive(0)
        except TuneryError as error:
            logger.warning(error.message)
            return False
        self._process.beat()
        return True

    def _claim(self) -> OpenChat | None:
        with self._database.write() as tx:
            if chat := chats.next_for(tx, self._id, self._served_at):
                chat.worker_id, self._served_at[chat.owner_id] = self._id, tx.now
            return chat

    def _handle(self, chat: OpenChat) -> None:
        """Serves a request, and tells the caller the outcome whatever happens."""
        self._untold = chat.id
        try:
            self._answer(chat)
        except _Unwanted:
            with self._database.write() as tx:  # its API may have been killed
                chats.close(tx, self._storage, chat.id)
        except _NoMemory:
            with self._database.write() as tx:
                message = "Jobs hold the memory that this model needs, on GPUs and CPUs alike."
                error = {"message": f"{message} Try again later.", "code": "no_room"}
                wait = {"retry_seconds": chats.seconds_until_free(tx, self._id)}
                chats.refuse(tx, chat.id, self._id, error | wait)
        except Exception as error:
            self._end_process()  # its state is unknown
            self._relay(chat, Failed.of(error))
            if not isinstance(error, TuneryError):
                self._untold = None
                raise
        self._untold = None

    def _answer(self, chat: OpenChat) -> None:
        prepared = self._prepare(chat, self._process.device if self._process else HOST)
        if prepared is None:
            return
        reservation = self._reserve(chat, prepared)
        if not (self._process and self._process.device == reservation.device):
            self._end_process()
            if self._prepare(chat, reservation.device) is None:
                return
        proceed = Proceed(device=reservation.device, memory_bytes=reservation.memory_bytes)
        for reply in self._carry_out(chat, proceed):
            self._relay(chat, reply)
            if isinstance(reply, Failed):
                self._end_process()  # it may hold half a model, or a broken CUDA context

    def _prepare(self, chat: OpenChat, device: str) -> Prepared | None:
        """Prepares a request, or returns None if it was refused. The loaded model stays loaded."""
        self._process = self._process or ChatProcess(self._context, self._task, device)
        question = self._storage.chat(chat.id) / chats.QUESTION
        with self._database.read() as tx:
            hub_user = self._context.service.hub_user(tx, chat.owner_id)
        self._process.hide(hub_user.token)
        [reply] = self._carry_out(chat, Prepare(question=question, hub_user=hub_user))
        if isinstance(reply, Prepared):
            return reply
        if isinstance(reply, Failed) and reply.code == "does_not_fit":
            with self._database.write() as tx:
                chats.refuse(tx, chat.id, self._id, reply.model_dump())
        else:
            self._relay(chat, reply)
        return None

    def _reserve(self, chat: OpenChat, prepared: Prepared) -> ChatReservation:
        """Reserves memory for a request.

        A change of base model or device ends the process first, as only that frees all its memory.
        """
        while True:
            with self._database.write() as tx:
                reservation = self._find_reservation(tx, prepared)
                held = self.reservation and (self.reservation.device, self._loaded)
                if held in (None, (reservation.device, prepared.base)):
                    chats.reserve(tx, self._id, reservation, chat.base)
                    self.reservation, self._loaded = reservation, prepared.base
                    return reservation
            self._leave()

    def _find_reservation(self, tx: Transaction, prepared: Prepared) -> ChatReservation:
        sizes, held = dict(prepared.memory_bytes), self.reservation
        if held and held.device in sizes and self._loaded == prepared.base:
            # The process holds its previous memory until it has switched to the new request.
            sizes[held.device] = max(sizes[held.device], held.memory_bytes)
        own = held.memory_bytes if held and held.device == HOST else 0
        if sizes.get(HOST, 0) > psutil.virtual_memory().available + own:
            del sizes[HOST]  # other programs hold it, which jobs' estimates do not show
        if reservation := chats.find_reservation(tx, self._id, sizes):
            return reservation
        raise _NoMemory

    def _carry_out(self, chat: OpenChat, order: Order) -> Iterator[Reply]:
        """Sends an order to the chat process, and yields its messages up to the final one."""
        process, is_wanted = self._process, True
        assert process
        process.order(order)
        looked_at, give_up_at = time.monotonic(), None
        while True:
            for reply in process.receive(POLL_SECONDS):
                if is_wanted:
                    yield reply
                if isinstance(reply, Prepared | Done | Failed):
                    if is_wanted:
                        return
                    if isinstance(reply, Failed) and isinstance(order, Proceed):
                        self._end_process()
                    raise _Unwanted
            if time.monotonic() - looked_at < POLL_SECONDS:
                continue
            looked_at = time.monotonic()
            process.check_is_working()
            with self._database.read() as tx:
                has_left = not chats.is_wanted(tx, chat.id)
                must_leave = self.reservation is not None and chats.must_leave(tx, self._id)
            process.beat()
            if is_wanted and has_left:
                is_wanted = False
                process.order(Abandon())
            if self._context.stopping.is_set():
                raise TuneryError("The worker is stopping. Try again.", code="worker_lost")
            if has_left or must_leave:
                give_up_at = give_up_at or looked_at + GRACE_SECONDS
                if looked_at > give_up_at:
                    message = "A job needed the memory, so the answer was cut off. Try again."
                    raise TuneryError(message, code="no_room")

    def _relay(self, chat: OpenChat, reply: Reply) -> None:
        """Appends a message to the response file, which the API reads.

        The file is reopened each time, as a network file system shows writes only after a close.
        """
        path = self._storage.chat(chat.id) / chats.ANSWER
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:  # the request has ended, and its file must stay gone
            return
        with os.fdopen(descriptor, "wb") as file:
            file.write(reply.model_dump_json().encode() + b"\n")

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()

    def _leave(self) -> None:
        """Ends the process and then releases its reservation, so the memory is free before the
        queue counts it as free."""
        self._end_process()
        if self.reservation:
            with self._database.write() as tx:
                chats.release(tx, self._id)
            self.reservation = self._loaded = None
            self._on_free()
