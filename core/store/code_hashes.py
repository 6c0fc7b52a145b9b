"""Records the hashes of the code that grades a job, and warns when one changes."""

from core.spec.client_handlers import described
from core.store.database import Transaction
from core.store.states import add_event
from core.store.tables import Job


def record(tx: Transaction, job: Job, name: str, sha256: str) -> None:
    """Records the hash of the code that now runs as `name`, such as `grader/sql`."""
    known = job.code_hashes or {}
    if known.get(name) == sha256:
        return
    job.code_hashes = known | {name: sha256}
    if name in known and job.started_at is not None:
        step = job.progress["step"]
        message = (
            f"The code of the {described(name)} has changed, at step {step}: its SHA-256 was "
            f"{known[name][:12]}, and is now {sha256[:12]}. Scores from before and after may not "
            "compare."
        )
        data = {"name": name, "sha256": sha256, "earlier_sha256": known[name], "step": step}
        add_event(tx, job, "code_changed", message, "warn", **data)
    else:
        message = f"The code of the {described(name)} has the SHA-256 {sha256[:12]}."
        add_event(tx, job, "code_hash", message, name=name, sha256=sha256)
