"""Opens, renews and closes the connections of users' processes that serve their jobs' handlers.

Several processes may serve one handler of a job. The newest gets the calls, so a process that is
started again takes over at once.
"""

from functools import partial

from sqlalchemy import delete, func, select

from core.errors import TuneryError, did_you_mean
from core.folders import remove
from core.protocol.calls import BATCHES
from core.spec.client_handlers import described
from core.store import code_hashes, job_handlers, states
from core.store.accounts import find
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import ClientConnection, Job, User, new_id

LEASE_SECONDS = 15
RENEW_SECONDS = 3
HANG_UP_SECONDS = 4  # after its request was cut off, in which a live process asks again
KEEP_SECONDS = 3600  # after its lease, in which a process may go on with the same connection
MAX_LIVE_FOR_USER = 100


def open_connection(
    tx: Transaction, storage: Storage, user: User, job_ids: list[str], handlers: dict[str, str]
) -> ClientConnection:
    jobs = [find(tx, user, Job, job_id) for job_id in dict.fromkeys(job_ids)]
    for job in jobs:
        if job.owner_id != user.id:  # not even an admin, whose code would then train the model
            message = f"Only the owner of {job.id}, {job.owner.name}, may serve its graders."
            raise TuneryError(message, code="forbidden")
    _check_are_named(jobs, list(handlers))
    _check_limit(tx, user)
    connection = ClientConnection(
        id=new_id("connection"),
        owner_id=user.id,
        job_ids=[job.id for job in jobs],
        handlers=handlers,
    )
    renew(tx, storage, connection)
    return connection


def find_connection(tx: Transaction, user: User, connection_id: str) -> ClientConnection:
    connection = tx.scalar(select(ClientConnection).filter_by(id=connection_id, owner_id=user.id))
    if connection is None:
        message = "There is no such connection. Open another with POST /v1/connections."
        raise TuneryError(message, code="not_found")
    return connection


def is_renewal_due(tx: Transaction, connection: ClientConnection) -> bool:
    return connection.alive_until - tx.now < LEASE_SECONDS - RENEW_SECONDS


def renew(tx: Transaction, storage: Storage, connection: ClientConnection) -> None:
    """Extends a connection's lease, and records its hashes in the jobs whose calls it gets."""
    connection.alive_until = tx.now + LEASE_SECONDS
    tx.add(connection)
    (storage.connection(connection.id) / BATCHES).mkdir(parents=True, exist_ok=True)
    live = job_handlers.serving(tx)
    unfinished = Job.id.in_(connection.job_ids) & Job.status.not_in(states.ENDED)
    for job in tx.scalars(select(Job).where(unfinished)).all():
        for name, sha256 in connection.handlers.items():
            if name in (job.client_handlers or {}) and live[job.id, name][0] == connection.id:
                code_hashes.record(tx, job, name, sha256)


def note_hang_up(tx: Transaction, connection: ClientConnection) -> None:
    """Shortens the lease of a process whose request was cut off, as it is when that is killed."""
    connection.alive_until = min(connection.alive_until, tx.now + HANG_UP_SECONDS)


def close(tx: Transaction, storage: Storage, connection: ClientConnection) -> None:
    tx.delete(connection)
    tx.after_commit(partial(remove, storage.connection(connection.id)))


def forget_old(tx: Transaction, storage: Storage) -> None:
    """Deletes the connections that lapsed long ago, and every folder that has no connection."""
    lapsed = ClientConnection.alive_until < tx.now - KEEP_SECONDS
    tx.execute(delete(ClientConnection).where(lapsed))
    kept = set(tx.scalars(select(ClientConnection.id)))
    for folder in storage.connections.iterdir():
        if folder.name not in kept:
            tx.after_commit(partial(remove, folder))


def _check_are_named(jobs: list[Job], handlers: list[str]) -> None:
    named = sorted({name for job in jobs for name in job.client_handlers or {}})
    for name in handlers:
        if name not in named:
            own_name = name.partition("/")[2]
            fix = did_you_mean(own_name, (each.partition("/")[2] for each in named))
            fix = fix or f" It has: {', '.join(map(described, named)) or 'none'}."
            raise TuneryError(
                f'The spec of {jobs[0].id} has no {described(name)} of the type "client".{fix}',
                code="invalid_value",
                param="handlers",
            )


def _check_limit(tx: Transaction, user: User) -> None:
    own = (ClientConnection.owner_id == user.id) & (ClientConnection.alive_until > tx.now)
    if (tx.scalar(select(func.count()).where(own)) or 0) >= MAX_LIVE_FOR_USER:
        raise TuneryError(
            f"A user may have {MAX_LIVE_FOR_USER} processes that serve graders. Stop one, or let "
            "one process serve several jobs.",
            code="limit_reached",
        )
