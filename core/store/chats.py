"""Tracks open requests for chat and scores, and the memory that chat processes hold.

SQL says which worker serves which request. The request and its response are files, deleted when the
request ends, because a database would keep the text in its log and its free pages.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from sqlalchemy import delete, func, select

from core.errors import TuneryError
from core.folders import remove
from core.scheduling.chat_reservations import best_reservation
from core.scheduling.schedule import device_states_after
from core.scheduling.snapshot import ChatReservation
from core.store import queue, workers
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import Json, OpenChat, StoredChatReservation, User, Worker

QUESTION, ANSWER = "question.json", "answer.jsonl"
MAX_OPEN_FOR_USER = 16
HEAD_START_SECONDS = 2  # for a worker with the model loaded, or else for one with a GPU
RETRY_SECONDS = (5, 3600)
ORPHAN_SECONDS = 120


def ask(tx: Transaction, user: User, chat_id: str, base: str, lease_seconds: float) -> None:
    """Opens a request for a worker to claim. Raises at the user's limit, or if no worker runs."""
    own = select(func.count()).where(OpenChat.owner_id == user.id, OpenChat.wanted_until > tx.now)
    if (tx.scalar(own) or 0) >= MAX_OPEN_FOR_USER:
        raise TuneryError(
            f"A user may have {MAX_OPEN_FOR_USER} requests for chat or scores open at once. Wait "
            "for an answer.",
            code="limit_reached",
        )
    if not workers.live_workers(tx):
        raise no_worker()
    times = {"created_at": tx.now, "wanted_until": tx.now + lease_seconds}
    tx.add(OpenChat(id=chat_id, owner_id=user.id, base=base, refusals={}, **times))


def no_worker() -> TuneryError:
    message = "No worker is running, and workers run the models. Start `tunery worker`."
    return TuneryError(message, code="no_worker")


def waiting(tx: Transaction) -> list[OpenChat]:
    unclaimed = select(OpenChat).where(OpenChat.worker_id.is_(None), OpenChat.wanted_until > tx.now)
    return list(tx.scalars(unclaimed.order_by(OpenChat.created_at)))


def next_for(tx: Transaction, worker_id: str, served_at: Mapping[str, float]) -> OpenChat | None:
    """Returns the next request that this worker should serve, or None.

    Users take turns: `served_at` says when this worker last served each of them.
    """
    chats = [chat for chat in waiting(tx) if worker_id not in chat.refusals]
    if not chats:
        return None
    live = workers.live_workers(tx)
    loaded = {
        reservation.worker_id: reservation.base
        for reservation in tx.scalars(select(StoredChatReservation))
    }

    def is_mine(chat: OpenChat) -> bool:
        merits = {
            worker.id: (loaded.get(worker.id) == chat.base, _has_gpu(worker))
            for worker in live
            if worker.id not in chat.refusals
        }
        is_best = worker_id in merits and merits[worker_id] == max(merits.values())
        return is_best or tx.now - chat.created_at > HEAD_START_SECONDS

    return min(filter(is_mine, chats), key=lambda c: served_at.get(c.owner_id, 0), default=None)


def _has_gpu(worker: Worker) -> bool:
    return not worker.is_draining and any(device["kind"] == "cuda" for device in worker.devices)


def is_wanted(tx: Transaction, chat_id: str) -> bool:
    wanted = (OpenChat.id == chat_id) & (OpenChat.wanted_until > tx.now)
    return tx.scalar(select(OpenChat.id).where(wanted)) is not None


def refuse(tx: Transaction, chat_id: str, worker_id: str, error: Json) -> None:
    """Records that a worker lacks the memory for a request, and leaves it to other workers."""
    if chat := tx.get(OpenChat, chat_id):
        chat.worker_id, chat.refusals = None, chat.refusals | {worker_id: error}


def find_reservation(
    tx: Transaction, worker_id: str, memory_bytes: Mapping[str, int]
) -> ChatReservation | None:
    """Returns a chat reservation that fits beside the worker's running and starting jobs, or
    None."""
    snapshot = queue.read_queue(tx).snapshot
    device_states, present = (
        device_states_after(snapshot, worker_id),
        snapshot.chat_reservations.get(worker_id),
    )
    return (
        best_reservation(memory_bytes, device_states, present.device if present else None)
        if device_states
        else None
    )


def reserve(tx: Transaction, worker_id: str, reservation: ChatReservation, base: str) -> None:
    held = {"device": reservation.device, "memory_bytes": reservation.memory_bytes}
    tx.merge(StoredChatReservation(worker_id=worker_id, base=base, is_leaving=False, **held))


def release(tx: Transaction, worker_id: str) -> None:
    tx.execute(delete(StoredChatReservation).where(StoredChatReservation.worker_id == worker_id))


def must_leave(tx: Transaction, worker_id: str) -> bool:
    """Returns whether the worker's chat process must give its memory back."""
    reservation = tx.get(StoredChatReservation, worker_id)
    return reservation is None or reservation.is_leaving


def seconds_until_free(tx: Transaction, worker_id: str) -> int:
    """Estimates the seconds until the first of the worker's jobs ends, within `RETRY_SECONDS`."""
    running = queue.read_queue(tx).snapshot.running
    ends = [each.job.seconds for each in running if each.device_ids[0][0] == worker_id]
    least, most = RETRY_SECONDS
    return round(min(max(min(ends, default=0), least), most))


def close(tx: Transaction, storage: Storage, chat_id: str) -> None:
    tx.execute(delete(OpenChat).where(OpenChat.id == chat_id))
    tx.after_commit(partial(remove, storage.chat(chat_id)))


def forget_abandoned(tx: Transaction, storage: Storage) -> None:
    """Deletes the requests and files that an API left open when it was killed."""
    wanted = set()
    for chat in tx.scalars(select(OpenChat)).all():
        wanted.add(chat.id) if chat.wanted_until > tx.now else close(tx, storage, chat.id)
    for folder in storage.chats.iterdir():
        with suppress(FileNotFoundError):
            if folder.name not in wanted and time.time() - folder.stat().st_mtime > ORPHAN_SECONDS:
                tx.after_commit(partial(remove, folder))
