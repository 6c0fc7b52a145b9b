"""Finds aliases, and resolves a model's names to ids. `alias_changes.py` sets them."""

from copy import deepcopy

from sqlalchemy import Select, select

from core.errors import TuneryError, did_you_mean
from core.spec.inputs import inputs_of
from core.store import openai_names, references, states
from core.store.accounts import visible_to
from core.store.database import Transaction
from core.store.tables import Alias, Job, Json, User


def visible(user: User) -> Select[Alias]:
    """Returns a query for the user's own aliases, and those whose job the user may see."""
    return select(Alias).join(Alias.job).where((Alias.owner_id == user.id) | visible_to(user, Job))


def is_visible(tx: Transaction, user: User, name: str) -> bool:
    return tx.scalar(visible(user).where(Alias.name == name)) is not None


def find(tx: Transaction, user: User, name: str) -> Alias:
    """Returns an alias that the user may see, or raises."""
    if alias := tx.scalar(visible(user).where(Alias.name == name)):
        return alias
    known = tx.scalars(visible(user).with_only_columns(Alias.name).limit(1000))
    nearest = did_you_mean(name[:100], known)
    message = f"There is no alias '{name[:100]}'.{nearest} GET /v1/aliases lists them."
    raise TuneryError(message, code="not_found")


def usable(tx: Transaction, user: User, name: str) -> Alias | None:
    """Returns the alias of this name, if there is one and the user may see its job."""
    return tx.scalar(select(Alias).join(Alias.job).where(Alias.name == name, visible_to(user, Job)))


def resolve(tx: Transaction, user: User, model: str, param: str = "model") -> str:
    """Returns the id behind an alias or an `ft:` name, or else the name itself.

    It refuses the names of OpenAI's own models.
    """
    resolved = _resolve(tx, user, model, param)
    openai_names.refuse_hosted(resolved, param)
    return resolved


def resolved_in(tx: Transaction, user: User, spec: Json) -> Json:
    """Returns a copy of the spec with ids in place of its models' aliases and `ft:` names."""
    spec = deepcopy(spec)
    for model in inputs_of(spec, "model"):
        model.section[_field(model.param)] = _resolve(tx, user, model.value, model.param)
    _refuse_other_uses(tx, user, spec)
    return spec


def _refuse_other_uses(tx: Transaction, user: User, spec: Json) -> None:
    """Refuses an alias in the fields that cannot take a trained model.

    It would be looked for as a hub id or as a job's id, and the error would say that it is unknown.
    """
    fields = [
        (param, name, 'which makes no predictions. Give the id of a "predict" job')
        for param, name in references.prediction_ids(spec).items()
    ]
    if base := spec.get("base_model"):
        fields.append(("base_model", base, "but this takes a hub id or a folder. Give one of them"))
    for param, name, problem in fields:
        if alias := usable(tx, user, name):
            message = f"{name} is an alias of the trained model {alias.model}, {problem}."
            raise TuneryError(message, code="invalid_reference", param=param)


def record(tx: Transaction, job: Job, given: Json) -> None:
    """Notes on a new job what each alias in the spec that it was given stands for."""
    used = []
    for model in inputs_of(given, "model"):
        if alias := tx.get(Alias, model.value):
            use = {"alias": alias.name, "version": alias.version, "model": alias.model}
            used.append(use | {"param": model.param})
            message = f"The alias {alias.name} (version {alias.version}) stands for {alias.model}."
            states.add_event(tx, job, "alias", message, "info", **used[-1])
    job.resolved_aliases = used


def was_submitted_with(tx: Transaction, job: Job, given: Json) -> bool:
    """Returns whether a job was submitted with this spec, even if its aliases have since moved."""
    then = {(use["param"], use["alias"]): use["model"] for use in job.resolved_aliases or []}
    spec = deepcopy(given)
    for model in inputs_of(spec, "model"):
        model.section[_field(model.param)] = then.get((model.param, model.value), model.value)
    return job.spec == spec or job.spec == resolved_in(tx, job.owner, spec)


def _resolve(tx: Transaction, user: User, model: str, param: str) -> str:
    if model.startswith("ft:"):
        return openai_names.resolve(tx, user, model, param)
    if tx.get(Alias, model) is None:
        return model
    if alias := usable(tx, user, model):
        return alias.model
    # Passed on, the name would be looked for on the hub, where it might be another model's.
    raise TuneryError(
        f"There is no model '{model}' that you may use. An alias works for the team only while "
        "its job is shared.",
        code="model_not_found",
        param=param,
    )


def _field(param: str) -> str:
    return param.rpartition(".")[2]
