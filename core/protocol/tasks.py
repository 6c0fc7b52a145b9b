"""The messages between a worker and its child processes: a task goes in, and updates come out."""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter

from core.errors import TuneryError, explain
from core.fixes import Fix
from core.spec.base import Record
from core.spec.data import DataSpec
from core.spec.environment import Ending
from core.spec.hardware import Device, MeasuredPeak
from core.spec.judge import JudgeEndpoint
from core.spec.plan import Plan

START_EVIDENCE = "start.pt"


class Access(BaseModel):
    """What the operator lets jobs reach."""

    model_roots: list[Path] = []
    data_roots: list[Path] = []
    remote_code: list[str] = []
    grader_roots: list[Path] = []
    judge_endpoints: dict[str, JudgeEndpoint] = {}
    llama_cpp: Path | None = None  # the folder in which it is, if it has been set up


class Parent(BaseModel):
    """An earlier job or checkpoint, with the paths of its weights."""

    id: str
    weights: Path  # its adapter if it has one, else its whole model
    merged: Path | None = None
    plan: Plan | None = None  # the plan of its job, which names that job's starting model
    job_folder: Path | None = None
    merged_data: DataSpec | None = None  # for a merge, the data settings of the job that it merged


class PendingParent(BaseModel):
    """An earlier job that is planned and has not finished."""

    id: str
    plan: Plan
    prepared: Path  # its plan's output
    merged_data: DataSpec | None = None  # as in `Parent`


class PlanTask(BaseModel):
    spec: dict[str, Any]  # as submitted
    files: dict[str, Path] = {}  # uploads, and folders of predictions, by id
    parent: Parent | PendingParent | None = None
    reward_models: dict[str, Parent | PendingParent] = {}  # what graders and a baseline name, by id
    access: Access = Access()
    devices: list[Device]
    peaks: list[MeasuredPeak] = []  # the newest of each kind of device first
    free_disk_bytes: int
    home: Path | None = None  # the folder on whose disk that space is free
    output: Path | None = None  # where tokens and tokenizer go; None for a plan with no job
    plan_id: str = ""
    kept_plans: Path | None = None  # the folder of the owner's plans that a job may reuse


class TrialOrders(BaseModel):
    """Tells a sweep's trial to measure, save and stop at a step, even if that is its last."""

    pause_at: int
    metric: str


class JobTask(BaseModel):
    job_id: str
    plan: Plan
    prepared: Path  # the plan's output
    job_folder: Path  # outlives attempts
    attempt_folder: Path
    checkpoints: list[Path] = []  # newest first
    access: Access = Access()
    checkpoint_seconds: float = 600
    trial: TrialOrders | None = None

    @property
    def start_evidence(self) -> Path:
        return self.job_folder / START_EVIDENCE

    @property
    def exports(self) -> Path:
        return self.attempt_folder / "exports"

    @property
    def completions(self) -> Path:
        """The folder in which a `predict` job saves its work until it has succeeded."""
        return self.job_folder / "completions"


Stage = Literal[
    "planning",
    "downloading",
    "loading",
    "training",
    "predicting",
    "exporting",
    "evaluating",
    "checking",
]


class Progress(Record):
    """How far a job has come. An algorithm may add held-out measures of its own."""

    model_config = {"extra": "allow"}

    stage: Stage | None
    """What is being done. Null when nothing is."""
    step: int = 0
    """Optimizer steps done or, in a `predict` job, rows."""
    total_steps: int | None = None
    """Optimizer steps in all. Null until the job is planned. Stopping early lowers it."""
    best_step: int | None = None
    """With `training.keep_best`, the step of the best checkpoint so far."""
    loss: float | None = None
    """The latest step's training loss."""
    eval_loss: float | None = None
    """The latest held-out loss."""
    reward: float | None = None
    """In RL, the latest step's mean reward."""
    eval_reward: float | None = None
    """In RL, the latest held-out mean reward."""
    eval_accuracy: float | None = None
    """For preferences, the latest share of held-out examples that the model gets right."""
    tokens_per_second: float | None = None
    """Tokens, without padding, over the recent steps."""
    seconds_left: float | None = None
    """An estimate of the training time that remains."""


class Manifest(BaseModel):
    """The files of a folder: relative path -> size and SHA-256."""

    class File(BaseModel):
        bytes: int
        sha256: str

    files: dict[str, File]

    @property
    def total_bytes(self) -> int:
        return sum(file.bytes for file in self.files.values())


class Note(BaseModel):
    kind: Literal["note"] = "note"
    type: str
    message: str
    level: Literal["info", "warn", "error"] = "info"
    data: dict[str, Any] = {}


class TrainingStarted(BaseModel):
    """Steps after this one are about to be trained, perhaps for the second time."""

    kind: Literal["started"] = "started"
    step: int


class EpisodeTurn(Record):
    """One message of an episode."""

    role: Literal["assistant", "user", "tool"]
    """`assistant` is the model. The others are the environment."""
    content: str
    """The message's text. For the model, it is all that was sampled."""
    name: str | None = None
    """For a tool's result, the tool's name."""


class Rollout(Record):
    """A completion that RL sampled, and its scores."""

    prompt: str
    """The last user message."""
    completion: str
    """All that was sampled, thinking included."""
    reward: float
    """The weighted sum of the scores."""
    scores: dict[str, float]
    """Each grader's score, by name."""
    turns: list[EpisodeTurn] = []
    """With an environment, the whole episode after the prompt. `completion` is then its last."""
    ending: Ending | None = None
    """With an environment, `done` or the limit that ended the episode."""


class StepDone(BaseModel):
    kind: Literal["step"] = "step"
    step: int
    metrics: dict[str, float | int | None]
    seconds_left: float
    samples: list[Rollout] = []


class RowsAnswered(BaseModel):
    """A `predict` job has saved this many rows. Only an attempt that has added some has a speed."""

    kind: Literal["rows"] = "rows"
    rows: int
    saved_bytes: int
    seconds_per_row: float | None = None
    tokens_per_second: float | None = None


class TrialMeasure(BaseModel):
    """A sweep's metric on the held-out examples, with the detail for a paired test of two
    trials."""

    value: float | None  # None if it is not finite
    rows_sha256: str  # equal for trials that were measured on the same rows of the same data
    # For each example: its row in the data, the metric summed over its items, and how many items it
    # has.
    rows: list[int] = []
    sums: list[float] = []
    items: list[float] = []


class HeldOutMeasured(BaseModel):
    kind: Literal["held_out"] = "held_out"
    step: int
    loss: float | None  # RL has none
    metrics: dict[str, float | None] = {}  # such as eval_accuracy or eval_reward
    for_sweep: TrialMeasure | None = None


class CheckpointSaved(BaseModel):
    kind: Literal["checkpoint"] = "checkpoint"
    step: int
    folder: Path
    manifest: Manifest
    best_step: int | None = None
    ends_early: bool = False


class MemoryRanOut(BaseModel):
    """The stage ran out of GPU memory, so it needs more than this peak."""

    kind: Literal["memory_ran_out"] = "memory_ran_out"
    peak_memory_bytes: int


class WaitingForGraders(BaseModel):
    """The stage is idle because graders are at work, each within its own time limit."""

    kind: Literal["waiting_for_graders"] = "waiting_for_graders"


class Finished(BaseModel):
    kind: Literal["finished"] = "finished"
    result: dict[str, Any] = {}
    peak_memory_bytes: int = 0


class Stopped(BaseModel):
    """The child was asked to stop, and saved what it had."""

    kind: Literal["stopped"] = "stopped"


class Failed(BaseModel):
    kind: Literal["failed"] = "failed"
    message: str
    code: str
    param: str | None = None
    fixes: list[Fix] = Field([], exclude_if=operator.not_)

    def as_error(self) -> TuneryError:
        return TuneryError(self.message, code=self.code, param=self.param, fixes=self.fixes)

    @classmethod
    def of(cls, error: BaseException) -> Self:
        known = explain(error)
        # A message may quote a NUL, which SQL refuses, or a lone surrogate, which JSON refuses.
        message = known.message.replace("\0", "\\0").encode(errors="backslashreplace").decode()
        return cls(message=message, code=known.code, param=known.param, fixes=known.fixes)


Update = (
    Note
    | TrainingStarted
    | StepDone
    | RowsAnswered
    | HeldOutMeasured
    | CheckpointSaved
    | MemoryRanOut
    | WaitingForGraders
)
Outcome = Finished | Stopped | Failed
Reporter = Callable[[Update], None]
MESSAGE: TypeAdapter[Update | Outcome] = TypeAdapter(
    Annotated[Update | Outcome, Field(discriminator="kind")]
)
