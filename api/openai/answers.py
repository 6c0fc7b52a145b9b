"""What OpenAI's clients expect back."""

from typing import Any, Literal

from api.openai.requests import MethodType
from core.spec.base import Record
from core.store.tables import JobStatus

Status = Literal["validating_files", "queued", "running", "succeeded", "failed", "cancelled"]


class FineTuningError(Record):
    """Why a job failed."""

    code: str
    """As in a job's own error."""
    message: str
    """The cause and the mend."""
    param: str | None
    """The field of the request at fault, such as `training_file`."""


class ResolvedHyperparameters(Record):
    """What the job trains with. A method adds its own."""

    model_config = {"extra": "allow"}

    n_epochs: int | Literal["auto"]
    """Passes over the file, rounded up."""
    batch_size: int
    """Rows per step."""
    learning_rate_multiplier: float
    """The learning rate, over Tunery's own for the algorithm."""


class ResolvedSettings(Record):
    """One method's settings."""

    hyperparameters: ResolvedHyperparameters
    """What the job trains with."""


class ResolvedReinforcement(ResolvedSettings):
    """The settings of reinforcement fine-tuning."""

    grader: dict[str, Any]
    """As it was given. A multi grader has its first in `graders`, and all in `graders_by_name`."""


class ResolvedMethod(Record):
    """How a job learns."""

    type: MethodType
    """The method."""
    supervised: ResolvedSettings | None = None
    """For that type."""
    dpo: ResolvedSettings | None = None
    """For that type."""
    reinforcement: ResolvedReinforcement | None = None
    """For that type, if the grader is one of OpenAI's."""


class FineTuningJob(Record):
    """A job, in OpenAI's terms."""

    id: str
    """The job's id, also under `/v1/jobs`."""
    object: Literal["fine_tuning.job"] = "fine_tuning.job"
    """The kind of object."""
    model: str
    """What it starts from."""
    fine_tuned_model: str | None
    """Once it has succeeded: give this as `model`, here or in chat."""
    status: Status
    """A job that is paused, or waits for another, is `queued`."""
    tunery_status: JobStatus
    """The job's own status. Not part of OpenAI's API."""
    error: FineTuningError | None
    """Why it failed."""
    training_file: str
    """A file's id. Empty if the data is not an upload."""
    validation_file: str | None
    """A file's id."""
    result_files: list[str]
    """Once it has succeeded, the id of its metrics as a file."""
    method: ResolvedMethod | None
    """Null for an algorithm that OpenAI did not have."""
    hyperparameters: ResolvedHyperparameters
    """The older place for those of `method`."""
    seed: int
    """Its seed."""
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
    """Which of the two."""
    level: str
    """`info`, `warn` or `error`."""
    message: str
    """For people."""
    data: dict[str, Any]
    """A step's metrics. Empty for a message."""
    created_at: int
    """When."""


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
    """Of that step."""
    created_at: int
    """When it was saved."""
