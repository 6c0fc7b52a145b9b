"""The `ft:` names of the models that were made through OpenAI's routes."""

import re
from copy import deepcopy

from sqlalchemy import select

from core.errors import TuneryError
from core.spec.inputs import inputs_of
from core.store.accounts import visible_to
from core.store.database import Transaction
from core.store.tables import Checkpoint, Job, Json, User

_ALIAS = re.compile(r"(?P<name>ft:.*:(?P<job>[0-9a-f]{24}))(:ckpt-step-(?P<step>[0-9]{1,10}))?")
_HOSTED = re.compile(r"(gpt-[0-9]|chatgpt-|o[0-9](-|$)|(text-)?(davinci|curie|babbage|ada)\b)[^/]*")
_OPEN_MODEL = "Name an open model, such as Qwen/Qwen3-4B-Instruct-2507"
OF_JOB = Job.openai["alias"].as_string()


def make(job: Job, model: str, suffix: str | None) -> str:
    """Returns a job's alias, `ft:base:owner:suffix:id`. Training from an alias keeps its base."""
    base = model.split(":")[1] if model.startswith("ft:") else model.rstrip("/").rpartition("/")[2]
    parts = [base[:100], job.owner.name, suffix or "", job.id.removeprefix("job-")]
    return ":".join(["ft", *(re.sub(r"[^\w.-]", "-", part) for part in parts)])


def of_checkpoint(alias: str, step: int) -> str:
    return f"{alias}:ckpt-step-{step}"


def resolve(tx: Transaction, user: User, model: str, param: str = "model") -> str:
    """Returns the id of the job or checkpoint behind an alias. Other names come back unchanged."""
    if _HOSTED.fullmatch(model):
        message = f"'{model[:100]}' is OpenAI's, and its weights are closed. {_OPEN_MODEL}."
        raise TuneryError(message, code="model_not_found", param=param)
    if not model.startswith("ft:"):
        return model
    if match := _ALIAS.fullmatch(model):
        is_job = (Job.id == f"job-{match['job']}") & (match["name"] == OF_JOB)
        query = select(Job.id)
        if match["step"]:
            query = select(Checkpoint.id).join(Job).where(Checkpoint.step == int(match["step"]))
        if found := tx.scalar(query.where(is_job, visible_to(user, Job))):
            return found
    raise TuneryError(
        f"There is no model '{model[:200]}' in GET /v1/models. A checkpoint may have been pruned, "
        "and a model that was tuned at OpenAI has to be trained again here.",
        code="model_not_found",
        param=param,
    )


def resolved_in(tx: Transaction, user: User, spec: Json) -> Json:
    """Returns a copy of the spec with ids in place of its models' `ft:` names."""
    spec = deepcopy(spec)
    for model in inputs_of(spec, "model"):
        if model.value.startswith("ft:"):
            field = model.param.rpartition(".")[2]
            model.section[field] = resolve(tx, user, model.value, model.param)
    return spec
