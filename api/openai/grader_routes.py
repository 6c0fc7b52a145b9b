"""OpenAI's routes for trying a grader."""

import json
import time
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from api.http.dependencies import Caller, Notify, TheService
from api.openai.graders import Grader
from api.openai.refusals import OpenAiRoute
from api.routes.plans import try_graders
from core.errors import TuneryError
from core.spec.base import Record
from core.spec.chat import OpenAiSection
from core.spec.grader_trial import GraderTrial, GraderTrialResult

router = APIRouter(
    prefix="/fine_tuning/alpha/graders", tags=["OpenAI fine-tuning"], route_class=OpenAiRoute
)
# The client requires all of these flags. They are always false here, because a grader's failure is
# an error and never a score of 0.
_FLAGS = (
    "formula_parse", "invalid_variable", "model_grader_parse", "model_grader_refusal",
    "model_grader_server", "other", "python_grader_runtime", "python_grader_server",
    "sample_parse", "truncated_observation", "unresponsive_reward",
)  # fmt: skip


class GraderToValidate(OpenAiSection):
    """A grader, in OpenAI's terms."""

    grader: Grader
    """As in `method.reinforcement`."""


class GraderToRun(GraderToValidate):
    """A grader, and a completion to try it on."""

    model_sample: str = Field(max_length=1_000_000)
    """The completion to score."""
    item: dict[str, Any] = {}
    """The data row, which the grader reads as `item`."""


class ValidGrader(Record):
    """A grader that a job would accept."""

    grader: dict[str, Any]
    """The grader, as a job would show it."""


class GraderRun(Record):
    """A grader's scores for one completion."""

    reward: float
    """The score."""
    sub_rewards: dict[str, float]
    """The scores within a multi grader."""
    metadata: dict[str, Any]
    """The grader's `name` and `type`, all `scores`, and the seconds that the request took."""
    model_grader_token_usage_per_model: dict[str, int] = {}
    """Always empty."""


@router.post("/validate")
def validate_openai_grader(asked: GraderToValidate, _: Caller) -> ValidGrader:
    """Check a grader as a job's creation would."""
    return ValidGrader(grader=asked.grader.shown())


@router.post("/run", response_model=GraderRun)
async def run_openai_grader(
    request: Request, asked: GraderToRun, service: TheService, user: Caller, notify: Notify
) -> Any:
    """Score one completion as a job would, by way of `POST /v1/graders/try`."""
    grader, began = asked.grader, time.monotonic()
    trial = {
        "graders": grader.tunery_graders(service.settings.judge_endpoints),
        "completion": asked.model_sample,
        "columns": asked.item,
    }
    result = await try_graders(request, GraderTrial.model_validate(trial), service, user, notify)
    if not isinstance(result, GraderTrialResult):
        if result.status_code == 202:
            raise TuneryError("No worker was free to grade it in time. Try again.", code="busy")
        if result.status_code == 422:  # its `param` points into the translated graders
            error = json.loads(result.body)["error"]
            raise TuneryError(error["message"], code=error["code"], param="grader")
        return result
    parts = getattr(grader, "graders", ())
    metadata = {
        "name": grader.name,
        "type": grader.type,
        "scores": result.scores,
        "errors": {f"{flag}_error": False for flag in _FLAGS},
        "execution_time": time.monotonic() - began,
    }
    sub_rewards = {name: result.scores[name] for name in parts}
    return GraderRun(reward=result.reward, sub_rewards=sub_rewards, metadata=metadata)
