"""Says which checkpoints and cached repositories must stay, and why."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sqlalchemy import select

from core.protocol.chat import Question
from core.spec.inputs import inputs_of
from core.store import chats, checkpoints, dependencies, protection, references, states
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import (
    Artifact,
    Checkpoint,
    Job,
    Json,
    OpenChat,
    PlanRequest,
    StoredChatReservation,
)

# A repository's type, its hub id, and a commit. None stands for any commit.
Revision = tuple[str, str, str | None]
_UNFINISHED, _IN_CHAT = "A job or plan that needs it has not ended.", "Chat is using it."


def repositories_in(spec: Json, plan: Any) -> Iterator[Revision]:
    """Yields the data sets that a spec names, and the models that a plan or a part of it pins.

    Without a plan, it yields the spec's models.
    """
    for source in inputs_of(spec, "data"):
        if isinstance(source.value, dict) and "hub" in source.value:
            yield "dataset", source.value["hub"], None
    if plan:
        yield from _pinned(plan)
    else:
        for model in inputs_of(spec, "model"):
            yield "model", model.value, None


def _pinned(part: Any) -> Iterator[Revision]:
    """Yields every `ModelSource` in a stored plan, whichever role its model has."""
    if isinstance(part, dict):
        if isinstance(part.get("name"), str) and isinstance(part.get("revision"), str):
            yield "model", part["name"], part["revision"]
        part = list(part.values())
    for inner in part if isinstance(part, list) else ():
        yield from _pinned(inner)


def models_in_chat(tx: Transaction, storage: Storage) -> set[str]:
    """Returns the hub ids, and the ids of the jobs, that chat has loaded or is asked for."""
    names = {*tx.scalars(select(StoredChatReservation.base)), *tx.scalars(select(OpenChat.base))}
    for chat_id in tx.scalars(select(OpenChat.id)):
        with suppress(FileNotFoundError):  # the request has just ended
            text = (storage.chat(chat_id) / chats.QUESTION).read_bytes()
            names.add(Question.model_validate_json(text).request.model)
    trained = [name for name in names if references.model_ids({"model": name})]
    jobs = (tx.scalar(select(Job.id).where(references.is_job_of(name))) for name in trained)
    return names | set(filter(None, jobs))


def needed_revisions(tx: Transaction, storage: Storage, pruned: set[str]) -> dict[Revision, str]:
    """Returns the revisions that must stay in the cache, each with the reason.

    The hub may withdraw a revision, so the base of an adapter stays for as long as the adapter.
    `pruned` has the ids of checkpoints that count as gone, which in a dry run they are not yet.
    """
    in_chat = models_in_chat(tx, storage)
    needed: dict[Revision, str] = {("model", name, None): _IN_CHAT for name in in_chat}
    saved = tx.execute(select(Checkpoint.job_id, Checkpoint.id))
    with_weights = {job_id for job_id, checkpoint_id in saved if checkpoint_id not in pruned}
    with_weights |= set(tx.scalars(select(Artifact.job_id).where(Artifact.name == "adapter")))
    columns = select(PlanRequest.spec, PlanRequest.result, dependencies.is_unsettled())
    rows = columns.add_columns(Job.id, Job.status).select_from(PlanRequest)
    rows = rows.outerjoin(Job, Job.id == PlanRequest.job_id).execution_options(yield_per=100)
    for spec, plan, is_unsettled, job_id, status in tx.execute(rows):
        if is_unsettled and status not in states.ENDED:
            needed |= dict.fromkeys(repositories_in(spec, None), _UNFINISHED)
        if status not in states.ENDED and (job_id or is_unsettled):
            needed |= dict.fromkeys(_pinned(plan), _UNFINISHED)
        elif job_id in with_weights or job_id in in_chat:
            for revision in _pinned(plan):
                needed.setdefault(revision, "A job's adapter or checkpoint was made with it.")
        elif status in ("failed", "cancelled"):  # A retry would download while it holds a device.
            for revision in _pinned(plan):
                needed.setdefault(revision, "A failed or cancelled job needs it for a retry.")
    return needed


def why_checkpoints_stay(tx: Transaction, job: Job, in_chat: set[str]) -> dict[str, str]:
    """Returns the reason for each checkpoint of the job that must stay, by its id."""
    exports = set(tx.scalars(select(Artifact.name).where(Artifact.job_id == job.id)))
    holds_result = "adapter" if (job.plan.result or {}).get("lora") else "merged"
    reasons = {}
    for number, checkpoint in enumerate(checkpoints.newest_first(tx, job.id)):
        is_result = checkpoint.step == checkpoints.result_step(job)
        rules = {
            _UNFINISHED: job.status not in states.ENDED,
            _IN_CHAT: job.id in in_chat,
            "A retry would resume from it.": job.status != "succeeded" and number == 0,
            "No export holds its weights as they were trained.": is_result
            and holds_result not in exports,
        }
        own_reason = next((reason for reason, applies in rules.items() if applies), None)
        if reason := own_reason or protection.why_protected(tx, job, checkpoint):
            reasons[checkpoint.id] = reason
    return reasons
