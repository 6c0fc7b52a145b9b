"""The report: whether the job helped, and the evidence that its exports are the trained model."""

from typing import Literal

from core.fixes import Fix
from core.spec.base import Record
from core.spec.data_summary import CompletionKind
from core.spec.job import Export
from core.spec.labels import LabelResult

Verdict = Literal["better", "worse", "not_shown"]


class Change(Record):
    """One figure for two models, on the same examples."""

    rows: int
    """How many examples."""
    before: float
    """The figure for the starting model or, in an `evaluate` job, for the baseline."""
    after: float
    """The figure for the job's result or, in an `evaluate` job, for `model`."""
    change_low: float
    """The lower end of a 95% paired bootstrap interval for after - before."""
    change_high: float
    """The upper end of that interval."""
    verdict: Verdict | None = None
    """The verdict by this figure alone. Null in older reports."""


class HeldOutLoss(Change):
    """A loss or a perplexity. Lower is better."""


class HeldOutMeasure(Change):
    """The mean of a measure over the held-out examples. Higher is better, except for the score of a
    grader whose weight is negative."""


class SourceFigures(Record):
    """The report's figures on the held-out examples of one source in a list."""

    name: str
    """The source's name."""
    held_out: HeldOutLoss | None = None
    """The algorithm's loss. Null if none of its examples was measured, and in RL."""
    measures: dict[str, HeldOutMeasure] = {}
    """The other figures, by name. Without graders, they are those that suit its completions."""


class SwappedImages(Record):
    """The result's figure with the rows' own images, and with each replaced by another row's."""

    metric: str
    """The figure: `loss`, or else `reward` or `grade`."""
    rows: int
    """How many held-out examples have images."""
    own: float
    """The figure with their own images."""
    swapped: float
    """The figure with the images swapped."""
    change_low: float
    """The lower end of a 95% paired bootstrap interval for swapped - own."""
    change_high: float
    """The upper end of that interval."""
    uses_images: bool
    """Whether the swap makes the figure clearly worse. If it does not, the report warns."""


class ShownAnswer(Record):
    """What one model wrote."""

    text: str
    """All that it generated, including its thinking."""
    stopped: bool
    """Whether it ended by itself, within `max_new_tokens`."""
    scores: dict[str, float]
    """Its `grade` and `reward`, and each grader's part in them, or else the automatic measures."""


class SideBySide(Record):
    """A held-out prompt, and both models' completions."""

    line: int
    """The row's line."""
    source_name: str | None = None
    """The name of the row's source, if the data is a list of sources."""
    prompt: str
    """The last message before the completion."""
    reference: str | None
    """The row's own completion."""
    before: ShownAnswer
    """From the starting model, or the baseline."""
    after: ShownAnswer
    """From the result."""


class Compared(Record):
    """The two models, each freshly loaded from its files."""

    before: str
    """The starting model, or the baseline."""
    after: str
    """The job and the step of its result, or the evaluated model."""
    device: str
    """Where they ran."""


class EvaluationError(Record):
    """Why a part of the evaluation is missing. The job's weights and exports are unharmed."""

    message: str
    """The cause and the fix."""
    code: str
    """The error's code, as for a failed job."""
    param: str | None = None
    """The field at fault."""


class GgufCheck(Record):
    """What llama.cpp showed of a GGUF export. A difference in any of it fails the job."""

    file: str
    """The model's file in the artifact."""
    quantization: str
    """The type of its weights."""
    llama_cpp: str
    """The version of llama.cpp that wrote and ran it."""
    rows: int
    """How many of the job's rows llama.cpp tokenised, to the same ids as training."""
    conversations: int
    """How many trial conversations llama-server rendered, to the same text and ids as training."""
    stop_tokens: list[str]
    """The job's stop tokens on which llama-server stopped."""
    kl_unquantized: float | None
    """If the file was over a threshold, the KL that it had before it was quantised, which must then
    pass in its place. Otherwise null."""
    kl_on_prompt: float
    """The KL inside the first row's prompt, where a faulty conversion shows most. It has passed a
    threshold of its own, before quantisation if `kl_unquantized` is set."""
    notes: list[str]
    """What to know when running it, such as where Ollama's prompts differ from training's."""


class ExportCheck(Record):
    """One export, reloaded in a fresh process and compared with the trained model."""

    artifact: Export
    """The export."""
    device: str
    """The one device that held every parameter and buffer."""
    kl_export: float
    """The mean KL divergence from the trained model to the reloaded export, in nats per token. For
    a reward model, it is half the mean squared difference of scores."""
    kl_start: float
    """The same measure, from the trained model to the starting model."""
    kl_rounding: float
    """The same measure, from the trained model to a copy with noise as large as the export's
    rounding."""
    threshold: float
    """The highest `kl_export` that passes. For a GGUF export, see `gguf.kl_unquantized`."""
    conclusive: bool
    """False if training moved the model so little that the starting model would pass too."""
    kl_with_image: float | None = None
    """`kl_export` on tokens that follow an image, which has passed a threshold of its own. Null if
    the export was checked on text alone."""
    survived: float | None = None
    """How much of the fine-tune the export kept, from 0 to 1: one less the square root of
    `kl_export` / `kl_start`. Null if `kl_start` is 0, and in older reports."""
    warning: str | None = None
    """Set if less than half survived. It says what to do."""
    gguf: GgufCheck | None = None
    """The details of a GGUF export's check."""


class NextStep(Record):
    """Something that the job's curves show, and what to try because of it."""

    code: Literal["rate_too_high", "overfitting", "still_improving", "undertrained", "flat_metric"]
    """The finding. `undertrained` means that the curves look healthy, but the completions are poor.
    `flat_metric` means that the metric of `training.keep_best` never changed."""
    message: str
    """The evidence, and the advice."""
    step: int | None = None
    """For `overfitting`, the step of the best held-out measurement. For `rate_too_high`, the step
    near which training went wrong, if the curve shows one."""
    fixes: list[Fix] = []
    """The settings that the message proposes for the next job."""


class Report(Record):
    """What a finished job achieved."""

    verdict: Verdict
    """`better` or `worse` if the 95% interval for the change in `decided_by` excludes zero, and
    otherwise `not_shown`."""
    decided_by: str | None = None
    """The figure that decides the verdict. It is `grade` if `evaluation` names graders, `reward` in
    RL, `accuracy` for a classifier and for DPO and KTO against a named baseline, and otherwise
    `loss`. Null if that figure is missing."""
    caveat: str | None = None
    """What must be read with the verdict: it is set if the loss improved, but the measure that
    suits the data stayed poor or got worse, or if a classifier is poor."""
    next_steps: list[NextStep] = []
    """What the curves say to try next. It is empty if they look healthy, and in older reports."""
    completion_kind: CompletionKind | None = None
    """What the rows' own completions were found to be, which chose the measures. Null if graders
    are named, or if no completion was compared."""
    compared: Compared | None = None
    """The two models. Null if no model was measured."""
    held_out: HeldOutLoss | None
    """The algorithm's loss: per trained token for SFT, else per example. In distillation it is the
    KL divergence from the teacher. Null if nothing was held out, and in RL."""
    perplexity: HeldOutLoss | None = None
    """The perplexity of the held-out completions. For preferences, only the chosen or good ones
    count."""
    measures: dict[str, HeldOutMeasure] = {}
    """The other figures, by name. Preferences have `accuracy` and `likelihood_accuracy`. RL has
    `reward` and each grader's `reward/NAME`. The graders under `evaluation` give `grade` and
    `grade/NAME`. Without graders, labels have `exact_match` and `macro_f1`; JSON has `json_valid`
    and `json_equal`; tool calls have `right_function` and `right_arguments`; and other text has
    `similarity` (ROUGE-L) and `exact_match`. `stopped` is the share of completions that end by
    themselves."""
    sources: list[SourceFigures] = []
    """The figures of each source, if the held-out rows come from a list of them."""
    labels: list[LabelResult] = []
    """For a classifier, the figures of each held-out label, the lowest F1 first. Its `measures` are
    `accuracy` and `macro_f1`."""
    general_text: HeldOutLoss | None = None
    """The loss per token on a short general text. A large rise is a sign of forgetting."""
    swapped_images: SwappedImages | None = None
    """Whether the result uses its images. Null unless the held-out rows have two different ones."""
    answers: list[SideBySide] = []
    """Some of the generated completions."""
    notes: list[str] = []
    """What to bear in mind when reading the figures."""
    error: EvaluationError | None = None
    """Set if the evaluation failed, in whole or in part."""
    checks: list[ExportCheck]
    """The check of each export."""

    @classmethod
    def empty(cls, error: EvaluationError | None = None) -> "Report":
        return cls(verdict="not_shown", held_out=None, checks=[], error=error)
