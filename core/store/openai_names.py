"""The `ft:` names of the models that were made through OpenAI's routes."""

import re

from sqlalchemy import select

from core.errors import TuneryError
from core.store.accounts import visible_to
from core.store.database import Transaction
from core.store.tables import Checkpoint, Job, User

_NAME = re.compile(r"(?P<name>ft:.*:(?P<job>[0-9a-f]{24}))(:ckpt-step-(?P<step>[0-9]{1,10}))?")
_HOSTED = re.compile(r"(gpt-[0-9]|chatgpt-|o[0-9](-|$)|(text-)?(davinci|curie|babbage|ada)\b)[^/]*")
_OPEN_MODEL = "Name an open model, such as Qwen/Qwen3-4B-Instruct-2507"
KEY = "alias"  # where `Job.openai` has stored the name since the first release
OF_JOB = Job.openai[KEY].as_string()


def make(job: Job, model: str, suffix: str | None) -> str:
    """Returns a job's name, `ft:base:owner:suffix:id`. Training from such a name keeps its base."""
    base = model.split(":")[1] if model.startswith("ft:") else model.rstrip("/").rpartition("/")[2]
    parts = [base[:100], job.owner.name, suffix or "", job.id.removeprefix("job-")]
    return ":".join(["ft", *(re.sub(r"[^\w.-]", "-", part) for part in parts)])


def of_checkpoint(name: str, step: int) -> str:
    return f"{name}:ckpt-step-{step}"


def is_hosted(model: str) -> bool:
    """Returns whether the name is that of one of OpenAI's own models."""
    return _HOSTED.fullmatch(model) is not None


def refuse_hosted(model: str, param: str) -> None:
    """Raises if the name is that of one of OpenAI's own models."""
    if is_hosted(model):
        message = f"'{model[:100]}' is OpenAI's, and its weights are closed. {_OPEN_MODEL}."
        raise TuneryError(message, code="model_not_found", param=param)


def resolve(tx: Transaction, user: User, model: str, param: str) -> str:
    """Returns the id of the job or checkpoint behind an `ft:` name."""
    if match := _NAME.fullmatch(model):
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
