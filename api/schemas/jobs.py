"""The request and response bodies for jobs, files and artifacts. Times are Unix seconds."""

import operator
from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from api.schemas.aliases import ResolvedAlias
from core.fixes import Fix
from core.protocol.tasks import Progress, Rollout
from core.scheduling.snapshot import WaitReason as Reason
from core.spec.base import Record, Section
from core.spec.job import JobSpec
from core.spec.plan import Plan
from core.spec.resources import Priority
from core.spec.trackers import TrackerType
from core.store.tables import JobStatus, StopReason

Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    """One page of a list."""

    object: Literal["list"] = Field("list", description="The kind of object.")
    data: list[Item] = Field(description="The items.")
    has_more: bool = Field(description="Whether more follow. Ask for them with `after`.")


class Error(Record):
    """What went wrong."""

    message: str
    """The cause and the fix, for people."""
    type: str
    """`invalid_request_error`, `authentication_error` or `server_error`."""
    param: str | None
    """The field at fault, such as `lora.targets`."""
    code: str
    """A stable word for programs, such as `unmatched_module`."""
    fixes: list[Fix] = Field([], exclude_if=operator.not_)
    """The settings that the message proposes. Left out if there are none."""


class PlanWithFixes(Plan):
    """What a job trains on, and how."""


class ErrorAnswer(Record):
    """The body of every response with a status of 400 or more."""

    error: Error
    """The error."""


class Deleted(Record):
    """The object is gone, and its disk space is free."""

    id: str
    """Its id."""
    object: Literal["file", "job", "checkpoint", "alias", "user", "webhook"]
    """Its kind."""
    deleted: Literal[True] = True
    """Always true."""


class FileView(Record):
    """An uploaded data file."""

    id: str
    """Give this as `data.train` or `data.eval`."""
    object: Literal["file"] = "file"
    """The kind of object."""
    filename: str
    """The name that it was uploaded with. The format is detected from the content."""
    purpose: str
    """The label that it was uploaded with."""
    bytes: int
    """Its size."""
    sha256: str
    """The SHA-256 of its content."""
    owner: str
    """Who uploaded it."""
    shared: bool
    """Whether the whole team may read it and train on it."""
    created_at: int
    """When it was uploaded."""
    status: Literal["processed"] = "processed"
    """For OpenAI's clients. A file is ready once it is stored; a plan checks its rows."""


class FileChange(Section):
    """A change to a file."""

    shared: bool
    """Whether the whole team may read it and train on it."""


class WaitReason(Record):
    """Why a job is not running."""

    code: Reason | Literal["validating", "dependency", "paused", "client"]
    """The reason, as a stable word for programs."""
    message: str
    """The reason, as a sentence."""


class QueuePlace(Record):
    """A waiting job's position in the queue."""

    position: int | None
    """Its position among the queued jobs, from 1. Null unless it waits for a device."""
    reason: WaitReason
    """Why it waits."""
    estimated_start: int | None
    """When it would start if no new job arrived. Null if that depends on people or other programs,
    or if it has no plan yet."""


class JobChange(Section):
    """Changes to a job. Fields that are left out stay as they are."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"priority": "high"}]})

    name: str | None = Field(None, min_length=1, max_length=200, pattern=r"^[^\x00]*$")
    """Its display name. Null removes it."""
    priority: Priority = "normal"
    """As in `resources.priority`."""
    time_limit_seconds: int | None = Field(None, ge=1, le=10**9)
    """As in `resources.time_limit_seconds`. Null removes the limit."""
    shared: bool = False
    """Whether the whole team may read the job, with its preview, log and artifacts, and start
    from it."""


class DependencyView(Record):
    """An earlier job that a spec names."""

    param: str
    """The field that names it: `model`, `algorithm.baseline`, or a grader's `model`."""
    job_id: str
    """The job."""
    checkpoint_id: str | None
    """Its checkpoint, if one is named in place of its result."""


class Lineage(Record):
    """The jobs that a job builds on, and those that build on it."""

    ancestors: list[str]
    """The job that it starts from, the job that that one starts from, and so on."""
    dependencies: list[DependencyView]
    """The jobs that it starts from or uses as graders."""
    children: list[str]
    """The jobs that name it or its checkpoints, oldest first. Only those that the caller may
    see."""


class TrackerView(Record):
    """A job's run in a tracker."""

    type: TrackerType
    """The tracker."""
    status: Literal["sending", "up_to_date", "retrying", "failed"]
    """`sending` while the job runs, and until the tracker has all of it. `failed` after about a day
    of tries."""
    step: int
    """The last step that it was given."""
    url: str | None
    """The run's page, if the tracker has a server."""
    path: str | None
    """The run's folder on the box, if the tracker has no server."""
    error: str | None
    """Why it is `retrying` or `failed`."""


class JobView(Record):
    """A job."""

    id: str
    """Give this as `model` to start another job from its result."""
    object: Literal["job"] = "job"
    """The kind of object."""
    name: str | None
    """Its display name."""
    metadata: dict[str, str]
    """The spec's labels."""
    owner: str
    """Who submitted it."""
    shared: bool
    """Whether the whole team may read it and start from it."""
    status: JobStatus
    """`succeeded` means that the exports were reloaded and checked."""
    stopping: StopReason | None
    """Why a running job is about to save a checkpoint and leave its devices."""
    queue: QueuePlace | None
    """Its position in the queue, and why it waits. Null while it runs, and once it has ended."""
    progress: Progress
    """How far it has come."""
    error: Error | None
    """Why it failed."""
    spec: JobSpec
    """The spec with its defaults. Once planned, inherited and `auto` values are resolved too."""
    submitted_spec: dict[str, Any]
    """Only the fields that were given. Submit this, with changes, for a job like this one."""
    resolved_aliases: list[ResolvedAlias]
    """The aliases that the spec was submitted with. Both specs have ids in their place."""
    plan: PlanWithFixes | None
    """What it trains on, and how. Null until it is planned. While the job waits for its parent,
    this is provisional: it is made again from the parent's result."""
    lineage: Lineage
    """The jobs that it needs, and that need it."""
    trackers: list[TrackerView]
    """Its runs in the spec's `trackers`, from when it first gets a device."""
    code_hashes: dict[str, str]
    """The SHA-256 of the code that last graded it, by names such as `grader/sql` for a function of
    its owner's and `plug-in/word_budget`. Its events tell of any change."""
    attempts: int
    """How many times it has been started on a device."""
    device_seconds: float
    """The seconds for which it has held devices, times the number of devices."""
    stored_bytes: int
    """The size of its tokens, checkpoints and artifacts."""
    created_at: int
    """When it was submitted."""
    started_at: int | None
    """When it first got a device."""
    finished_at: int | None
    """When it ended."""


class PlanView(PlanWithFixes):
    """A plan that was requested without a job."""

    id: str
    """The plan's id."""
    object: Literal["plan"] = "plan"
    """The kind of object."""
    status: Literal["succeeded"] = "succeeded"
    """The plan is ready."""


class PendingPlan(Record):
    """Work that is not ready yet. Ask again at `GET /v1/plans/{id}`."""

    id: str
    """The plan's id."""
    object: Literal["plan"] = "plan"
    """The kind of object."""
    status: Literal["pending", "running"]
    """Whether a worker has taken it."""


class EventView(Record):
    """Something that happened to a job."""

    id: str
    """Give this as `after`, or as `Last-Event-ID`, for the events that follow it."""
    object: Literal["event"] = "event"
    """The kind of object."""
    type: str
    """Such as `status`, `progress`, `held_out`, `checkpoint`, `stage` or `plan_warning`."""
    level: str
    """`info`, `warn` or `error`."""
    message: str
    """What happened, for people."""
    data: dict[str, Any]
    """What happened, for programs."""
    created_at: int
    """When it happened."""


class MetricView(Record):
    """One optimizer step. An algorithm may add measures of its own."""

    model_config = ConfigDict(extra="allow")

    step: int
    """The step, from 1."""
    loss: float | None
    """The training loss. Null if it was not finite."""
    eval_loss: float | None = None
    """The held-out loss after this step, if it was measured."""
    learning_rate: float
    """The learning rate."""
    grad_norm: float | None
    """The gradient's norm before clipping. Null if it was not finite."""
    epoch: float
    """Passes over the data so far."""
    tokens: int
    """Tokens in this step, without padding."""
    tokens_per_second: float
    """The throughput over the last 20 steps."""
    device_memory_bytes: int
    """The peak so far: what torch has reserved on a GPU, or the resident memory on a CPU."""


class SampleView(Rollout):
    """A completion that RL sampled, and its scores."""

    id: str
    """Give this as `after` for the samples that follow it."""
    object: Literal["sample"] = "sample"
    """The kind of object."""
    step: int
    """The step that trained on it."""


class CheckpointView(Record):
    """The whole state of training at one step."""

    id: str
    """Give this as `model` to start another job from it."""
    object: Literal["checkpoint"] = "checkpoint"
    """The kind of object."""
    name: str
    """Its name among the job's artifacts."""
    step: int
    """The step."""
    tag: str | None
    """Its tag. A tagged checkpoint is never pruned."""
    is_best: bool
    """Whether `training.keep_best` has chosen it. It is then neither pruned nor expired."""
    bytes: int
    """Its size."""
    path: str
    """Its folder on the box."""
    created_at: int
    """When it was saved."""


class CheckpointChange(Section):
    """A change to a checkpoint."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"tag": "keep"}]})

    tag: str | None = Field(min_length=1, max_length=100, pattern=r"^[^\x00]*$")
    """Any label keeps the checkpoint. Null removes the tag."""


class ArtifactFile(Record):
    """One file of an artifact."""

    name: str
    """Its path inside the artifact."""
    bytes: int
    """Its size."""
    sha256: str
    """The SHA-256 of its content."""


class ArtifactView(Record):
    """A folder that a job made."""

    name: str
    """`adapter`, `merged`, `checkpoint-N`, or `base` for a merge that the job started from."""
    object: Literal["artifact"] = "artifact"
    """The kind of object."""
    path: str
    """The folder on the box, ready for `from_pretrained`."""
    bytes: int
    """The size of all its files."""
    files: list[ArtifactFile]
    """Its files."""
    created_at: int
    """When it was published."""


class Health(Record):
    """The API and its database are up."""

    status: Literal["ok"] = "ok"
    """Always `ok`. Otherwise the response is a 503."""
    workers: int
    """Live workers."""
