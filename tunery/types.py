"""What the client returns. /docs on the service describes each field; times are Unix seconds.

Fields that are not named here, such as an algorithm's own metrics or what a newer service adds,
are kept: read them as attributes, or from `model_dump()`. For the same reason, words such as a
status are typed as `str`.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Result(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class Fix(Result):
    """A setting that a message proposes. `quote` is the part of the message that proposes it."""

    field: str
    value: Any = None
    quote: str


class Error(Result):
    message: str
    code: str
    param: str | None = None
    fixes: list[Fix] = []


class File(Result):
    id: str
    filename: str
    purpose: str
    bytes: int
    sha256: str
    owner: str
    shared: bool
    created_at: int


class RowCounts(Result):
    read: int
    used: int
    rejected: int
    train: int
    eval: int


class Rejection(Result):
    source: str
    source_name: str | None = None
    reason: str
    rows: int
    lines: list[int]


class UnusedPiece(Result):
    path: str
    rows: int
    source: str
    first_line: int
    reason: str
    fix: str
    is_bookkeeping: bool


class TokenCounts(Result):
    total: int
    trained: int


class Lengths(Result):
    p50: int
    p90: int
    p99: int
    max: int


class ImageSummary(Result):
    rows: int
    count: int
    tokens: int
    most_tokens: int


class PreviewImage(Result):
    thumbnail: str
    width: int
    height: int
    tokens: int


class Span(Result):
    text: str
    trained: bool
    image: PreviewImage | None = None


class PreviewRow(Result):
    line: int
    source_name: str | None = None
    spans: list[Span]
    side: str | None
    label: str | None = None


class LabelCount(Result):
    """A classifier's label. Its `id` is None if only held-out rows have it."""

    name: str
    id: int | None
    train: int
    eval: int


class LoraPlan(Result):
    modules: list[str]
    trainable_parameters: int
    expert_rank: int | None = None
    not_adapted: dict[str, str] = {}


class DeviceNeeds(Result):
    kind: str
    count: int


class PredictionPlan(Result):
    added_columns: dict[str, str]
    references: int


class EvaluationPlan(Result):
    rows: int
    prompts: int
    completion_kind: str | None = None


class SourceSummary(Result):
    source: str
    name: str
    weight: float
    shapes: list[str]
    suggested_columns: dict[str, str] | None
    read: int
    rejected: int
    train: int
    eval: int
    tokens: TokenCounts


class Plan(Result):
    spec: dict[str, Any]
    shapes: list[str]
    suggested_columns: dict[str, str] | None = None
    rows: RowCounts
    sources: list[SourceSummary] = []
    rejections: list[Rejection]
    unused: list[UnusedPiece] = []
    tokens: TokenCounts
    images: ImageSummary | None = None
    lengths: Lengths
    preview: list[PreviewRow]
    labels: list[LabelCount] = []
    steps: int
    prediction: PredictionPlan | None = None
    evaluation: EvaluationPlan | None = None
    parameters: int
    trainable_parameters: int
    lora: LoraPlan | None
    dtype: str
    device: DeviceNeeds
    memory_bytes: int
    disk_bytes: int
    default_learning_rate: float | None = None
    estimated_seconds: int | None = None
    estimated_step_seconds: float | None = None
    estimate_basis: str | None = None
    warnings: list[str]
    fixes: list[Fix] = []


class Progress(Result):
    stage: str | None
    step: int
    total_steps: int | None
    loss: float | None
    eval_loss: float | None
    reward: float | None
    eval_reward: float | None
    tokens_per_second: float | None
    seconds_left: float | None


class WaitReason(Result):
    code: str
    message: str


class QueuePlace(Result):
    position: int | None
    reason: WaitReason
    estimated_start: int | None


class ResolvedAlias(Result):
    param: str
    alias: str
    version: int
    model: str


class Job(Result):
    id: str
    name: str | None
    metadata: dict[str, str]
    owner: str
    shared: bool
    status: str
    stopping: str | None
    queue: QueuePlace | None
    progress: Progress
    error: Error | None
    spec: dict[str, Any]
    resolved_aliases: list[ResolvedAlias] = []
    plan: Plan | None
    code_hashes: dict[str, str] = {}
    attempts: int
    device_seconds: float
    stored_bytes: int
    created_at: int
    started_at: int | None
    finished_at: int | None

    @property
    def has_ended(self) -> bool:
        return self.status in ("succeeded", "failed", "cancelled")


class Trial(Result):
    id: str
    settings: dict[str, Any]
    learning_rate: float | None
    status: str
    outcome: str
    step: int
    total_steps: int | None
    value: float | None


class SweepFinding(Result):
    code: str
    message: str
    field: str | None


class Sweep(Result):
    id: str
    owner: str
    status: str
    best: str | None
    metric: str
    grid: dict[str, list[Any]]
    trials: list[Trial]
    steps_trained: int
    full_grid_steps: int
    findings: list[SweepFinding]
    error: Error | None
    created_at: int
    finished_at: int | None


class Event(Result):
    id: str
    type: str
    level: str
    message: str
    data: dict[str, Any]
    created_at: int


class Metric(Result):
    step: int
    loss: float | None
    eval_loss: float | None
    learning_rate: float
    grad_norm: float | None
    epoch: float
    tokens: int
    tokens_per_second: float
    device_memory_bytes: int


class Change(Result):
    rows: int
    before: float
    after: float
    change_low: float
    change_high: float
    verdict: str | None


class ShownAnswer(Result):
    text: str
    stopped: bool
    scores: dict[str, float]


class SideBySide(Result):
    line: int
    prompt: str
    reference: str | None
    before: ShownAnswer
    after: ShownAnswer


class GgufCheck(Result):
    """What llama.cpp showed of a GGUF export."""

    file: str
    quantization: str
    llama_cpp: str
    rows: int
    conversations: int
    stop_tokens: list[str]
    kl_unquantized: float | None
    kl_on_prompt: float
    notes: list[str]


class ExportCheck(Result):
    artifact: str
    kl_export: float
    threshold: float
    conclusive: bool
    survived: float | None = None
    warning: str | None = None
    gguf: GgufCheck | None = None


class NextStep(Result):
    """Something that a job's curves show, with the settings to try because of it."""

    code: str
    message: str
    step: int | None
    fixes: list[Fix]


class SourceFigures(Result):
    name: str
    held_out: Change | None
    measures: dict[str, Change]


class LabelResult(Result):
    """How a classifier does on one label."""

    name: str
    rows: int
    precision: float
    recall: float
    f1: float
    mistaken_for: str | None


class SwappedImages(Result):
    """A model's figure with the rows' own images, and with the images swapped between rows."""

    metric: str
    rows: int
    own: float
    swapped: float
    uses_images: bool


class Report(Result):
    verdict: str
    decided_by: str | None
    caveat: str | None = None
    next_steps: list[NextStep] = []
    completion_kind: str | None = None
    held_out: Change | None
    perplexity: Change | None
    measures: dict[str, Change]
    sources: list[SourceFigures] = []
    labels: list[LabelResult] = []
    general_text: Change | None
    swapped_images: SwappedImages | None = None
    answers: list[SideBySide]
    notes: list[str]
    error: Error | None
    checks: list[ExportCheck]


class Confusion(Result):
    reference: str
    answer: str
    rows: int


class PredictionSummary(Result):
    rows: int
    unanswered: int
    cut_off: int
    compared: int
    wrong: int
    decided_by: str | None
    measures: dict[str, float]
    graded: int
    scores: dict[str, float]
    confusions: list[Confusion]
    added_columns: dict[str, str]


class Prediction(Result):
    number: int
    columns: dict[str, str]
    prompt: str | None
    reference: str | None
    answer: str | None
    finish_reason: str | None
    scores: dict[str, float]
    correct: bool | None
    error: str | None


class ArtifactFile(Result):
    name: str
    bytes: int
    sha256: str


class Artifact(Result):
    name: str
    path: str
    bytes: int
    files: list[ArtifactFile]
    created_at: int


class Checkpoint(Result):
    id: str
    name: str
    step: int
    tag: str | None
    is_best: bool
    bytes: int
    created_at: int


class Alias(Result):
    name: str
    version: int
    model: str
    job_id: str
    job_name: str | None
    step: int | None
    owner: str
    shared: bool
    created_at: int
    updated_at: int


class AliasVersion(Result):
    version: int
    model: str
    job_id: str
    step: int | None
    restores: int | None
    is_available: bool
    set_by: str
    created_at: int


class PlanEntry(Result):
    id: str
    kind: str
    owner: str
    job_id: str | None
    model: str | None
    status: str
    error: Error | None
    created_at: int
    started_at: int | None


class QueueEntry(Result):
    id: str
    owner: str
    name: str | None
    status: str
    priority: str
    devices: int | None
    position: int | None
    reason: WaitReason | None
    estimated_start: int | None
    estimated_seconds: int | None


class Message(Result):
    role: str
    content: str | None
    reasoning_content: str | None = None


class Choice(Result):
    index: int
    message: Message
    finish_reason: str


class Usage(Result):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ChatCompletion(Result):
    id: str
    model: str
    choices: list[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].message.content or ""


class ChatPiece(Result):
    """A part of a streamed completion. The last has a `finish_reason`."""

    index: int
    text: str
    reasoning: str = ""
    finish_reason: str | None
