"""Sets, rolls back and deletes aliases."""

import re

from sqlalchemy import func, select

from core.errors import TuneryError
from core.protocol.tasks import Manifest
from core.store import aliases, protection, references, states, usage
from core.store.accounts import visible_to
from core.store.database import Transaction
from core.store.tables import Alias, AliasVersion, Checkpoint, Job, User

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_ID = re.compile(r"(job|ckpt)-.*|(file|plan|sweep)-[0-9a-f]+")
# The hub's oldest models have no owner in their names. An alias would hide one from every spec.
_OWNERLESS_MODEL = re.compile(
    r"(distil)?gpt2(-(medium|large|xl))?|(al|camem|distil)?bert-(base|x*large)(-.*)?"
    r"|(distil|xlm-)?roberta-(base|large)(-.*)?|t5-(small|base|large|3b|11b)"
    r"|xlnet-(base|large)-cased|xlm-[cm]lm-.*|ctrl|openai-gpt|transfo-xl-wt103",
    re.IGNORECASE,
)


def point(tx: Transaction, user: User, name: str, model: str) -> Alias:
    """Creates an alias or moves it. If it already points at the model, nothing changes."""
    alias = _find_own(tx, user, name) if aliases.is_visible(tx, user, name) else None
    if alias is None:
        _check_new_name(tx, name)
        alias = Alias(name=name, owner_id=user.id, version=0, created_at=tx.now)
    target = aliases.resolve(tx, user, model)
    if not references.model_ids({"model": target}):
        raise TuneryError(
            f"'{model[:100]}' is not a job, a checkpoint or an alias. Give a trained model's id.",
            code="invalid_reference",
            param="model",
        )
    if target != alias.model:
        _move(tx, user, alias, target)
    return alias


def roll_back(tx: Transaction, user: User, name: str, version: int | None = None) -> Alias:
    """Points an alias at the model of an earlier version, by default the one before."""
    alias = _find_own(tx, user, name)
    number = version or _version_before(tx, alias)
    earlier = tx.get(AliasVersion, (name, number))
    if earlier is None:
        message = f"{name} has no version {number}. Its versions are 1 to {alias.version}."
        raise TuneryError(message, code="invalid_value", param="version")
    if not is_available(tx, user, earlier):
        raise TuneryError(
            f"The model of version {number} of {name} has been deleted, or is not shared with you. "
            "Choose another version from GET /v1/aliases/{name}/history.",
            code="conflict",
        )
    if number != alias.version:
        _move(tx, user, alias, earlier.model, restores=number)
    return alias


def delete(tx: Transaction, user: User, name: str) -> None:
    tx.delete(_find_own(tx, user, name))


def is_available(tx: Transaction, user: User, version: AliasVersion) -> bool:
    """Returns whether a version's model still exists, and the user may see it."""
    found = select(Job.id).where(references.is_job_of(version.model), visible_to(user, Job))
    return tx.scalar(found) is not None


def _version_before(tx: Transaction, alias: Alias) -> int:
    """Returns the version that the current model replaced.

    After a rollback it counts from the restored version, so that a second rollback goes further
    back, and does not return to the model that the first one rejected.
    """
    number = alias.version
    while restored := tx.get_one(AliasVersion, (alias.name, number)).restores:
        number = restored
    if number == 1:
        message = f"{alias.name} points at its first model, so there is none to go back to."
        raise TuneryError(message, code="conflict")
    return number - 1


def _move(
    tx: Transaction, user: User, alias: Alias, model: str, restores: int | None = None
) -> None:
    [needed] = references.check(tx, user, {"model": model}, can_wait=False)
    job = tx.scalars(select(Job).where(Job.id == needed.needed_id)).one()
    checkpoint = tx.get_one(Checkpoint, model) if needed.checkpoint_id else None
    is_running = job.status not in states.ENDED
    if checkpoint and is_running and not protection.why_protected(tx, job, checkpoint):
        # The job will keep one more checkpoint than it was planned with.
        size = Manifest.model_validate(checkpoint.manifest).total_bytes
        usage.check_can_store(tx, job.owner, size, "Keeping the checkpoint")
    alias.job, alias.checkpoint_id = job, needed.checkpoint_id
    alias.step = checkpoint.step if checkpoint else None
    alias.version, alias.updated_at = alias.version + 1, tx.now
    tx.add(alias)
    tx.flush()
    copied = ("name", "version", "job_id", "checkpoint_id", "step")
    fields = {field: getattr(alias, field) for field in copied}
    tx.add(AliasVersion(**fields, restores=restores, set_by=user.name, created_at=tx.now))


def _find_own(tx: Transaction, user: User, name: str) -> Alias:
    alias = aliases.find(tx, user, name)
    if not (user.is_admin or alias.owner_id == user.id):
        message = f"The alias {name} is {alias.owner.name}'s. Only they or an admin may change it."
        raise TuneryError(message, code="forbidden")
    return alias


def _check_new_name(tx: Transaction, name: str) -> None:
    code = "invalid_value"
    if not _NAME.fullmatch(name):
        problem = (
            "An alias has 1 to 64 of the characters A-Z, a-z, 0-9, '.', '_' and '-', and starts "
            "with a letter or a digit."
        )
    elif _ID.fullmatch(name):
        problem = f"'{name}' would be taken for an id."
    elif _OWNERLESS_MODEL.fullmatch(name):
        problem = f"'{name}' is the name of a model on the hub."
    elif tx.scalar(select(Alias.name).where(func.lower(Alias.name) == name.lower())):
        code = "conflict"
        problem = f"'{name}' is taken, perhaps in another case. The team shares one set of names."
    else:
        return
    raise TuneryError(f"{problem} Choose another name.", code=code, param="name")
