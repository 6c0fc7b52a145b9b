"""The models that a user can try: jobs, checkpoints, and what those started from."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sqlalchemy import exists, select

from core.errors import TuneryError
from core.protocol.chat import Trained
from core.protocol.tasks import Parent
from core.store import openai_names, references
from core.store.accounts import visible_to
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import Alias, Artifact, Checkpoint, Job, User

LISTED_JOBS = 1000
Kind = Literal["base", "job", "checkpoint", "alias"]


@dataclass(frozen=True)
class Entry:
    id: str
    kind: Kind
    created_at: float = 0
    owner: str | None = None
    job_id: str | None = None
    name: str | None = None
    algorithm: str | None = None
    step: int | None = None


def is_trained(model: str) -> bool:
    """Returns whether a model name is the id of a job or a checkpoint."""
    return bool(references.model_ids({"model": model}))


def entries(tx: Transaction, user: User, named: str | None = None) -> list[Entry]:
    """Returns the base models, the newest jobs, each with its checkpoints, and the aliases.

    `named` is a job's or a checkpoint's id, and limits the list to that job.
    """
    is_exported = exists().where(Artifact.job_id == Job.id, Artifact.name != "base")
    columns = select(
        *(Job.id, Job.name, Job.finished_at, User.name.label("owner")),
        Job.spec["model"].as_string().label("model"),
        Job.spec["algorithm", "name"].as_string().label("algorithm"),
        openai_names.OF_JOB.label("openai_name"),
        ((Job.status == "succeeded") & is_exported).label("has_result"),
    )
    planned = columns.join(User).where(visible_to(user, Job), Job.needs.is_not(None))
    if named:
        planned = planned.where(references.is_job_of(named))
    jobs = tx.execute(planned.order_by(Job.number.desc()).limit(LISTED_JOBS)).all()
    saved = defaultdict(list)
    theirs = select(Checkpoint.id, Checkpoint.job_id, Checkpoint.step, Checkpoint.created_at)
    for row in tx.execute(theirs.where(Checkpoint.job_id.in_([job.id for job in jobs]))):
        saved[row.job_id].append(row)

    bases = sorted({job.model for job in jobs if not is_trained(job.model)})
    found = [Entry(base, "base") for base in bases]
    for job in jobs:
        about = (job.owner, job.id, job.name, job.algorithm or "sft")
        own = [Entry(job.id, "job", job.finished_at, *about)] if job.has_result else []
        for row in sorted(saved[job.id], key=lambda row: -row.step):
            own.append(Entry(row.id, "checkpoint", row.created_at, *about, row.step))
        found += own + [
            _under_openai_name(each, job.openai_name) for each in own if job.openai_name
        ]
    return found + _aliases(tx, user, named)


def _aliases(tx: Transaction, user: User, named: str | None) -> list[Entry]:
    algorithm = Job.spec["algorithm", "name"].as_string()
    columns = select(Alias, Job.name, algorithm).join(Alias.job).order_by(Alias.name)
    query = columns.where(visible_to(user, Job), *([references.is_job_of(named)] if named else []))
    return [
        Entry(a.name, "alias", a.updated_at, a.owner.name, a.job_id, name, kind or "sft", a.step)
        for a, name, kind in tx.execute(query)
    ]


def _under_openai_name(entry: Entry, name: str) -> Entry:
    name = name if entry.step is None else openai_names.of_checkpoint(name, entry.step)
    return replace(entry, id=name, kind="alias")


def folders_in(roots: list[Path]) -> list[Entry]:
    """Returns the models that are in the operator's folders or one level below, on this host."""
    configs = [
        path for root in roots for at in ("", "*/") for path in root.glob(f"{at}config.json")
    ]
    return [Entry(str(config.parent), "base") for config in sorted(configs)]


def trained(tx: Transaction, storage: Storage, user: User, named: str) -> tuple[Trained, str]:
    """Returns a job or checkpoint that the user may see, and the name of the model to load."""
    job = tx.scalar(select(Job).where(references.is_job_of(named), visible_to(user, Job)))
    if job is None:
        raise unknown(named)
    references.check(tx, user, {"model": named}, can_wait=False)
    parent, plan = references.models(tx, storage, user, {"model": named})["model"], job.plan.result
    assert isinstance(parent, Parent) and plan
    found = Trained(
        job_id=job.id,
        parent=parent,
        vocabulary=plan["vocabulary"],
        dtype=plan["dtype"],
        system_prompt=(references.trained_data(tx, plan) or {}).get("system_prompt"),
    )
    return found, plan["start"]["base"]["name"] if plan["lora"] else named


def unknown(named: str) -> TuneryError:
    return TuneryError(
        f"There is no model '{named[:100]}' in GET /v1/models. A job is listed once it has "
        "succeeded, and a checkpoint until it is pruned.",
        code="model_not_found",
        param="model",
    )
