"""A job's report."""

from tunery.types.base import Error, Fix, Result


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
