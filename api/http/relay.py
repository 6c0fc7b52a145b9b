"""Passes a chat or score request to a worker and relays its response, while the caller waits."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated

import anyio
from fastapi import Depends, Request
from sqlalchemy import select, update
from starlette.concurrency import run_in_threadpool

from api.http.dependencies import Caller, TheService
from core.errors import TuneryError
from core.folders import remove
from core.protocol.chat import REPLY, Began, Done, Piece, Question
from core.protocol.tasks import Failed
from core.service import Service
from core.spec.chat import ChatRequest, ScoreRequest
from core.store import aliases, catalog, chats, workers
from core.store.accounts import user_of, visible_to
from core.store.database import Transaction
from core.store.tables import Job, OpenChat, User, new_id

POLL_SECONDS = 0.02
CHECK_SECONDS = 0.25
QUIET_SECONDS = 15


class TryLater(TuneryError):
    def __init__(self, message: str, *, code: str, seconds: int) -> None:
        super().__init__(message, code=code)
        self.seconds = seconds


class Relay:
    def __init__(self, request: Request, service: Service, user: User) -> None:
        self.id = new_id("chatcmpl")
        self._request, self._service, self._user = request, service, user
        self._folder, self._bytes_read = service.storage.chat(self.id), 0
        self._is_open = False
        self._job_id: str | None = None
        self._claimed_at: float | None = None

    async def ask(self, asked: ChatRequest | ScoreRequest) -> None:
        await run_in_threadpool(self._open, asked)
        self._request.app.state.sweeper.notify()

    async def replies(self) -> AsyncIterator[Began | Piece | Done | None]:
        """Yields the worker's messages up to `Done`, and None after each long silence.

        It raises if the request fails or times out, so it never waits for ever.
        """
        heard_at = checked_at = time.monotonic()
        while not await self._request.is_disconnected():
            for line in await run_in_threadpool(self._read):
                reply, heard_at = REPLY.validate_json(line), time.monotonic()
                if isinstance(reply, Done | Failed):
                    await self.close()
                if isinstance(reply, Failed):
                    raise TuneryError(reply.message, code=reply.code, param=reply.param)
                assert isinstance(reply, Began | Piece | Done)
                yield reply
                if isinstance(reply, Done):
                    return
            if time.monotonic() - checked_at > CHECK_SECONDS:
                await run_in_threadpool(self._check)
                checked_at = time.monotonic()
            if (silence := time.monotonic() - heard_at) > QUIET_SECONDS:
                heard_at = time.monotonic()
                yield None
            await asyncio.sleep(POLL_SECONDS + min(silence / 50, CHECK_SECONDS))
        raise TuneryError("The caller hung up.", code="invalid_request")

    async def close(self) -> None:
        """Closes the request, which also tells the worker to stop."""
        if self._is_open:
            self._is_open = False
            with anyio.CancelScope(shield=True):
                await run_in_threadpool(self._close)

    def _open(self, asked: ChatRequest | ScoreRequest) -> None:
        service, trained = self._service, None
        with service.database.read() as tx:
            base = aliases.resolve(tx, self._user, asked.model)
            asked = asked.model_copy(update={"model": base})
            if catalog.is_trained(asked.model):
                trained, base = catalog.trained(tx, service.storage, self._user, asked.model)
                self._job_id = trained.job_id
        self._is_open = True
        self._folder.mkdir()
        question = Question(request=asked, trained=trained).model_dump_json()
        (self._folder / chats.QUESTION).write_bytes(question.encode())
        (self._folder / chats.ANSWER).touch()
        with service.database.write() as tx:
            chats.ask(tx, self._user, self.id, base, service.settings.lease_seconds)

    def _close(self) -> None:
        remove(self._folder)  # first, since the database may be down
        with self._service.database.write() as tx:
            chats.close(tx, self._service.storage, self.id)

    def _read(self) -> list[bytes]:
        """Returns the response file's new whole lines.

        The file is reopened each time, which makes a network file system check for new data.
        """
        try:
            with (self._folder / chats.ANSWER).open("rb") as file:
                file.seek(self._bytes_read)
                new = file.read()
        except FileNotFoundError:
            raise _dropped() from None
        whole = new[: new.rfind(b"\n") + 1]
        self._bytes_read += len(whole)
        return whole.splitlines()

    def _check(self) -> None:
        settings = self._service.settings
        if self._request.app.state.is_stopping():
            raise TryLater("The API is stopping. Try again.", code="unavailable", seconds=5)
        with self._service.database.read() as tx:
            chat, now = tx.get(OpenChat, self.id), tx.now
            live = {worker.id for worker in workers.live_workers(tx)}
            self._check_is_allowed(tx)
        # A worker drops an expired request without telling anyone.
        if chat is None or chat.wanted_until <= now:
            raise _dropped()
        if chat.worker_id is None:
            self._claimed_at = None
            check_waiting(chat, live, now - chat.created_at, settings.chat_wait_seconds)
        else:
            self._claimed_at = self._claimed_at or now
            _check_claimed(chat, live, now - self._claimed_at, settings.chat_answer_seconds)
        if chat.wanted_until - now < settings.lease_seconds * 2 / 3:
            with self._service.database.write() as tx:
                own = update(OpenChat).where(OpenChat.id == self.id, OpenChat.wanted_until > tx.now)
                tx.execute(own.values(wanted_until=tx.now + settings.lease_seconds))

    def _check_is_allowed(self, tx: Transaction) -> None:
        """Raises if the key was revoked, or the job unshared, while the response is being
        written."""
        user = user_of(tx, self._request.state.key)
        if user is None:
            raise TuneryError("The key is no longer valid.", code="invalid_api_key")
        visible = select(Job.id).where(Job.id == self._job_id, visible_to(user, Job))
        if self._job_id and not tx.scalar(visible):
            raise catalog.unknown(self._job_id)


def check_waiting(chat: OpenChat, live: set[str], waited: float, most: float) -> None:
    """Raises if no worker can take an unclaimed request, or if it has waited too long."""
    if not live:
        raise chats.no_worker()
    if live <= chat.refusals.keys():
        refusals = [chat.refusals[worker] for worker in live]
        error = min(refusals, key=lambda error: error.get("retry_seconds", float("inf")))
        if seconds := error.get("retry_seconds"):
            raise TryLater(error["message"], code=error["code"], seconds=seconds)
        raise TuneryError(error["message"], code=error["code"], param=error["param"])
    if waited > most:
        raise TryLater(
            f"Every worker was busy with other answers for {most:g} s (TUNERY_CHAT_WAIT_SECONDS). "
            "Try again.",
            code="busy",
            seconds=10,
        )


def _check_claimed(chat: OpenChat, live: set[str], taken: float, most: float) -> None:
    if chat.worker_id not in live:
        message = "The worker that was answering died or froze. Try again."
        raise TuneryError(message, code="worker_lost")
    if taken > most:
        raise TuneryError(
            f"The answer took over {most:g} s (TUNERY_CHAT_ANSWER_SECONDS). Ask for fewer tokens.",
            code="timed_out",
        )


def _dropped() -> TuneryError:
    message = "The request was dropped: the API or the database stood still, or the disk failed."
    return TryLater(f"{message} Try again.", code="unavailable", seconds=1)


async def _relay(request: Request, service: TheService, user: Caller) -> AsyncIterator[Relay]:
    """Provides a request's relay, and closes it once the response has been sent or has failed."""
    relay = Relay(request, service, user)
    try:
        yield relay
    finally:
        await relay.close()


TheRelay = Annotated[Relay, Depends(_relay)]
