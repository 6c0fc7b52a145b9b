"""Plans, and what they say of the data."""

from typing import Any

from tunery.types.base import Error, Fix, Result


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
