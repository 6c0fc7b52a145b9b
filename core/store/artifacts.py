"""Publishing a job's checked exports."""

from pathlib import Path

from core.folders import publish, read_manifest
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import Artifact, Job


def publish_exports(
    tx: Transaction, storage: Storage, job: Job, exports: Path, names: list[str]
) -> None:
    """Moves the exports into the job's artifacts, and records them.

    Call it in the transaction that checks the lease, so that a stale attempt publishes nothing.
    """
    for name in names:
        # Already moved if this transaction is being tried again.
        if (exports / name).is_dir():
            publish(exports / name, storage.artifact(job.id, name))
    # A job that had to merge its parent's adapter before training has already written that merge as
    # its `base` artifact.
    for name in [*names, *(["base"] if storage.artifact(job.id, "base").is_dir() else [])]:
        folder = storage.artifact(job.id, name)
        tx.add(
            Artifact(
                job_id=job.id,
                name=name,
                path=storage.relative(folder),
                manifest=read_manifest(folder).model_dump(),
                created_at=tx.now,
            )
        )
