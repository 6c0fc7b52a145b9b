"""The rows of a database that the first release filled."""

from sqlalchemy import MetaData, select

from core.store import accounts
from tests.support.store_steps import CPU, ERROR, SPEC

MANIFEST = {"files": {"a": {"bytes": 100, "sha256": ""}, "b": {"bytes": 11, "sha256": ""}}}
JOBS = {
    "job-done": {"status": "succeeded", "attempt": 1, "report": {"verdict": "better"}},
    "job-running": {"status": "running", "attempt": 1, "lease_expires_at": 130.0},
    "job-child": {"status": "queued", "parent_id": "job-done", "parent_checkpoint_id": "ckpt-1"},
    "job-failed": {"status": "failed", "error": ERROR},
}


def first_release_rows():
    made, owned = {"created_at": 1.0}, {"owner_id": "user-1", "created_at": 1.0}
    yield "users", {"id": "user-1", "name": "admin", "is_admin": True} | made
    key = {"id": "key-admin", "user_id": "user-1", "sha256": accounts._digest("old")}
    yield "api_keys", key | {"name": "admin"} | made
    yield (
        "files",
        {"id": "file-1", "filename": "é", "purpose": "", "bytes": 5, "sha256": ""} | owned,
    )
    box = {"hostname": "box", "devices": [{"id": "cpu"}], "started_at": 1.0, "alive_until": 2.0}
    yield "workers", {"id": "worker-1"} | box
    progress = {"stage": None, "step": 0, "total_steps": 4}
    common = {"priority": 0, "spec": SPEC, "attempt": 0, "progress": progress} | owned
    for job_id, fields in JOBS.items():
        yield "jobs", {"id": job_id, "needs": {"kind": "cpu", "memory_bytes": 1}} | common | fields
        plan = {"id": f"plan-{job_id}", "job_id": job_id, "stage": "plan", "status": "succeeded"}
        yield "plans", plan | {"spec": SPEC, "attempt": 2, "lost_attempts": 1} | owned
    attempt = {"number": 1, "worker_id": "worker-1", "devices": [CPU.model_dump()]}
    attempt |= {"started_at": 100.0, "made_progress": True}
    yield "attempts", attempt | {"job_id": "job-running"}
    of_done, stored = {"job_id": "job-done"}, {"path": "p", "manifest": MANIFEST} | made
    yield "attempts", attempt | of_done | {"ended_at": 160.0, "outcome": "succeeded"}
    yield "job_labels", of_done | {"key": "k", "value": "v"}
    yield "events", of_done | {"type": "status", "level": "info", "message": "m", "data": {}} | made
    yield "metrics", of_done | {"step": 1, "values": {"loss": 0.5}}
    yield "checkpoints", of_done | {"id": "ckpt-1", "step": 4} | stored
    yield "artifacts", of_done | {"name": "merged"} | stored


def fill_as_first_release(connection):
    tables = MetaData()
    tables.reflect(connection)
    for name, row in first_release_rows():
        connection.execute(tables.tables[name].insert().values(row))


def dump(database):
    tables = MetaData()
    tables.reflect(database.engine)
    with database.engine.connect() as connection:
        return {
            name: [
                dict(row)
                for row in connection.execute(select(table).order_by(*table.primary_key)).mappings()
            ]
            for name, table in tables.tables.items()
            if name != "alembic_version"
        }
