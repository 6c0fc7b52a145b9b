"""The response bodies that OpenAI's clients expect."""

from typing import Any, Literal

from api.openai.requests import MethodType
from core.spec.base import Record
from core.store.tables import JobStatus

Status = Literal["validating_files", "queued", "running", "succeeded", "failed", "cancelled"]


class FineTuningError(Record):
    """Why a job failed."""

    code: str
    """The same code as in the error under `/v1/jobs`."""
    message: str
    """The cause and the fix."""
    param: str | None
    """The field of the request at fault, such as `training_file`."""


class ResolvedHyperparameters(Record):
    """The hyperparameters that the job trains with. Each method adds some of its own."""

    model_config = {"extra": "allow"}

    n_epochs: int | Literal["auto"]
    """Passes over the file, rounded up."""
    batch_size: int
    """Rows per step."""
    learning_rate_multiplier: float
    """The learning rate, as a multiple of the algorithm's fixed rate."""


class ResolvedSettings(Record):
    """One method's settings."""

    hyperparameters: ResolvedHyperparameters
    """What the job trains with."""


class ResolvedReinforcement(ResolvedSettings):
    """The settings of reinforcement fine-tuning."""

    grader: dict[str, Any]
    """The grader as it was given. A multi grader shows its first part in `graders`, and all of them
    in `graders_by_name`."""


class ResolvedMethod(Record):
    """How a job learns."""

    type: MethodType
    """The method."""
    supervised: ResolvedSettings | None = None
    """The settings, if `type` is `supervised`."""
    dpo: ResolvedSettings | None = None
    """The settings, if `type` is `dpo`."""
    reinforcement: ResolvedReinforcement | None = None
    """The settings, if `type` is `reinforcement` and the grader is one of OpenAI's."""


class FineTuningJob(Record):
    """A job, in OpenAI's terms."""

    id: str
    """The job's id, also under `/v1/jobs`."""
    object: Literal["fine_tuning.job"] = "fine_tuning.job"
    """The kind of object."""
    model: str
    """The model that it starts from."""
    fine_tuned_model: str | None
    """The trained model's name, once the job has succeeded. Give it as `model`, here or in chat."""
    status: Status
    """A job that is paused, or waits for another, is `queued`."""
    tunery_status: JobStatus
    """The status under `/v1/jobs`. Not part of OpenAI's API."""
    error: FineTuningError | None
    """Why it failed."""
    training_file: str
    """The training file's id. Empty if the data is not an upload."""
    validation_file: str | None
    """The validation file's id."""
    result_files: list[str]
    """Once it has succeeded, the id of its metrics as a file."""
    method: ResolvedMethod | None
    """How it learns. Null for an algorithm that OpenAI did not have."""
    hyperparameters: ResolvedHyperparameters
    """The hyperparameters of `method`, repeated where older clients read them."""
    seed: int
    """The random seed."""
    trained_tokens: int | None
    """Once it has succeeded, the tokens of all its steps, prompts included."""
    organization_id: str
    """Its owner's name."""
    user_provided_suffix: str | None
    """The job's name."""
    metadata: dict[str, str] | None
    """Its labels."""
    integrations: list[dict[str, Any]]
    """Its run in Weights & Biases."""
    created_at: int
    """When it was submitted."""
    estimated_finish: int | None
    """While it trains, when its last step should be done."""
    finished_at: int | None
    """When it ended."""


class FineTuningEvent(Record):
    """Something that happened to a job, or one step's metrics."""

    id: str
    """Give this as `after` for older events."""
    object: Literal["fine_tuning.job.event"] = "fine_tuning.job.event"
    """The kind of object."""
    type: Literal["message", "metrics"]
    """Whether this is a message or a step's metrics."""
    level: str
    """`info`, `warn` or `error`."""
    message: str
    """What happened, in words."""
    data: dict[str, Any]
    """A step's metrics. Empty for a message."""
    created_at: int
    """When it happened."""


class FineTuningCheckpoint(Record):
    """The model at one step."""

    id: str
    """The checkpoint's id, also under `/v1/jobs`."""
    object: Literal["fine_tuning.job.checkpoint"] = "fine_tuning.job.checkpoint"
    """The kind of object."""
    fine_tuned_model_checkpoint: str
    """Give this as `model`, here or in chat."""
    fine_tuning_job_id: str
    """Its job."""
    step_number: int
    """The step."""
    metrics: dict[str, int | float | None]
    """The metrics of that step."""
    created_at: int
    """When it was saved."""
