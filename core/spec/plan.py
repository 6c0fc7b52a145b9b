"""The plan: what a job will train on, and every choice that was left to the service."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from core.fixes import Fix
from core.spec.base import Record
from core.spec.data_summary import DataSummary, PreviewRow
from core.spec.diffusion import Denoiser
from core.spec.hardware import DeviceNeeds
from core.spec.inputs import ROLES, Phase, Role
from core.spec.job import JobSpec
from core.spec.objective import Head as Head
from core.spec.predictions import PredictionPlan
from core.spec.report import CompletionKind
from core.spec.vocabulary import Vocabulary
from core.spec.weights import Attention, Dtype, Quantization

BASELINE_FOLDER = "baseline"  # beside a plan's tokens, those of its named baseline


class ModelSource(Record):
    """A model or an adapter, pinned to one version."""

    name: str
    """A hub id, or an absolute folder."""
    revision: str
    """The hub commit, or a fingerprint of the folder's config and weights."""
    remote_code: bool = False
    """Whether the operator lets this repository's own code run."""

    @property
    def is_local(self) -> bool:
        return self.name.startswith("/")


class Ancestor(Record):
    """An earlier job in a chain."""

    job_id: str
    """The job."""
    algorithm: str
    """Its algorithm."""
    step: int
    """The step whose weights were taken."""


class Start(Record):
    """The weights that a job starts from."""

    base: ModelSource
    """The base model."""
    adapter: ModelSource | None = None
    """The adapter on that base, if any."""
    adapter_use: Literal["train", "merge"] | None = None
    """Whether that adapter is trained further, or is merged into the base first."""
    adapter_quantization: Quantization | None = None
    """How the base is quantised under that adapter."""
    tokenizer: ModelSource
    """Where the tokenizer comes from."""
    config_overrides: dict[str, Any] = {}
    """Overrides of the base's config, inherited ones included."""
    holds_qlora_update: bool = False
    """Whether the weights hold a merged QLoRA update, which quantising again would erase."""
    parent: str | None = None
    """The id of the job or checkpoint that this one starts from."""
    remote_code_of: str | None = None
    """The repository whose own code the operator lets run for this model."""
    head: Head = "tokens"
    """What the job's model outputs: the next token, one score, a score for each label, or the
    tokens under masks."""
    ancestors: list[Ancestor] = []
    """The jobs that made these weights, oldest first."""
    origin: ModelSource | None = None
    """The model that the first job of the chain started from. Null if that was not recorded."""
    is_provisional: bool = False
    """Whether `model` is a job that has not finished. If so, this plan relies on that job's plan,
    and is made again when that job has finished."""


class FrozenModel(NamedTuple):
    """A model that a job loads but does not train, such as a reward model."""

    role: Role
    label: str  # its grader's name, or else its role's
    start: Start


class LoraPlan(Record):
    """The modules that the adapter covers."""

    modules: list[str]
    """The full names of the matched modules."""
    trainable_parameters: int
    """The number of parameters that train."""
    expert_rank: int | None = None
    """The rank on each routed expert. Null if no expert is adapted."""
    not_adapted: dict[str, str] = {}
    """The layers and towers that get no adapter, each with the reason."""


class ModelRef(Record):
    """One of the two models that a report compares."""

    name: str
    """What the report calls it."""
    base: ModelSource
    """Its base."""
    adapter: ModelSource | None = None
    """The adapter on that base, if any."""
    quantization: Quantization | None = None
    """How the base is quantised."""
    config_overrides: dict[str, Any] = {}
    """Overrides of the base's config."""

    def is_same(self, other: "ModelRef") -> bool:
        """Whether the two are the same weights, whatever they are called."""
        return self.model_dump(exclude={"name"}) == other.model_dump(exclude={"name"})


class EvaluationPlan(Record):
    """What the report will measure."""

    rows: int = 0
    """How many of the held-out examples are measured."""
    prompts: int = 0
    """For how many prompts each model generates a completion."""
    completion_kind: CompletionKind | None = None
    """What the rows' own completions are, which chooses the report's measures. Null if graders are
    named, or if there is nothing to compare."""
    answered_at_once: int = 1
    """How many of those completions are generated at once."""
    reward_models: dict[str, Start] = {}
    """The weights of each reward model under `evaluation.graders`, by its grader's name."""
    judges: dict[str, Start] = {}
    """The weights of each judge there that runs on this box, by its grader's name."""
    baseline: ModelRef | None = None
    """For a job that trains nothing and names no baseline, the model that came before `model`."""
    baseline_plan: "Plan | None" = None
    """For a named baseline, its own plan of the same rows, since its tokenizer may differ."""


class TrainingSample(Record):
    """What the checks of a model's exports know of the data that it was trained on."""

    rows: list[PreviewRow] = []
    """The first rows."""
    system_prompt: str | None = None
    """The spec's `data.system_prompt`."""
    has_images: bool = False
    """Whether any row has an image."""


class Plan(DataSummary):
    """What a job will do, found without loading weights."""

    spec: JobSpec
    """The spec, with every default, inherited setting and `auto` resolved."""
    start: Start
    """The weights that the job starts from."""
    vocabulary: Vocabulary
    """The chat template, the stop tokens and any added tokens."""
    reward_models: dict[str, Start] = {}
    """In RL, the weights of each reward model, by its grader's name."""
    judges: dict[str, Start] = {}
    """In RL, the weights of each judge that runs on this box, by its grader's name."""
    teachers: dict[str, Start] = {}
    """In distillation, the weights of the teacher, under the name `teacher`."""
    diffusion: Denoiser | None = None
    """For a diffusion model, its family, its mask token and how to sample from it."""
    steps: int
    """The number of optimizer steps or, in RL, of rounds of sampling. In a `predict` job, each row
    is a step."""
    sampled_at_once: int | None = None
    """How many completions are sampled at once: in RL, in a `predict` job, or to find the best
    checkpoint."""
    prediction: PredictionPlan | None = None
    """What a `predict` job will write. Null for other jobs."""
    evaluation: EvaluationPlan | None = None
    """What the report will measure. Null in older plans."""
    merged_sample: TrainingSample | None = None
    """In a `merge` of a job or a checkpoint, a sample of what that job was trained on."""
    parameters: int
    """The number of parameters in the base model."""
    trainable_parameters: int
    """The number of parameters that train."""
    lora: LoraPlan | None
    """The modules that the adapter covers. Null if all weights train."""
    dtype: Dtype
    """The precision of the arithmetic."""
    export_dtype: Dtype
    """The precision of the merged weights."""
    attention: Attention
    """The attention kernel."""
    device: DeviceNeeds
    """What a device must have to run the job."""
    memory_bytes: int
    """The estimated peak memory on that device."""
    disk_bytes: int
    """The estimated peak size of checkpoints and exports."""
    default_learning_rate: float | None = None
    """The rate for a spec that gives none. Null if nothing trains, and in older plans."""
    estimated_seconds: int | None = None
    """How long the job will take once it has its devices, from loading to the last check. Null in
    older plans."""
    estimated_step_seconds: float | None = None
    """How long one of its steps will take."""
    estimate_basis: Literal["hardware", "earlier_jobs"] | None = None
    """`hardware` is a rough guess from the job's arithmetic and the device's usual speed.
    `earlier_jobs` is that guess, corrected by how long the most similar recent job took here."""
    warnings: list[str]
    """Things that are allowed, but may not be what was meant."""
    fixes: list[Fix] = []
    """The settings that `warnings` and `rejections` propose. Each belongs to the messages that hold
    its `quote`."""

    @property
    def training_sample(self) -> TrainingSample:
        """A sample of the job's own data or, in a merge, of the merged job's."""
        system_prompt = self.spec.data.system_prompt if self.spec.data else None
        own = TrainingSample(
            rows=self.preview,
            system_prompt=system_prompt,
            has_images=self.images is not None,
        )
        return self.merged_sample or own

    def frozen_models(self, phase: Phase) -> list[FrozenModel]:
        """Returns the models that the job loads in this phase, besides those that it compares."""
        section = self if phase == "training" else self.evaluation or EvaluationPlan()
        return [
            FrozenModel(role, label, start)
            for role in ROLES
            if role.frozen and role.frozen.phase == phase
            for label, start in getattr(section, role.frozen.plan_field).items()
        ]

    @property
    def repeats_rows(self) -> bool:
        """Whether training sees some example again, in a later epoch or by its source's weight."""
        has_epochs = self.steps > self.spec.training.epoch_steps(self.rows.train)
        return has_epochs or any(source.weight > 1 for source in self.sources)

    def keeps_epoch_at(self, step: int) -> bool:
        """Whether this step ends an epoch whose checkpoint is kept."""
        training = self.spec.training
        return training.keep_epochs > 0 and step % training.epoch_steps(self.rows.train) == 0

    def measures_at(self, step: int) -> bool:
        """Whether training measures the held-out examples after this step."""
        training = self.spec.training
        is_due = step % (training.eval_every or self.steps) == 0 or self.keeps_epoch_at(step)
        return self.rows.eval > 0 and (is_due if step < self.steps else training.measures_last_step)

    @property
    def measures_in_training(self) -> bool:
        """Whether there is a held-out curve, besides the two ends that the report measures."""
        training = self.spec.training
        epoch = training.epoch_steps(self.rows.train) if training.keep_epochs else self.steps
        first = min(training.eval_every or self.steps, epoch)
        return (first < self.steps or training.keep_best is not None) and self.rows.eval > 0


def merged_start(job_folder: Path) -> Path:
    """Returns the folder in which a job keeps the merge of its parent's adapter."""
    return job_folder / "artifacts" / "base"


def loads_second_model(spec: JobSpec, start: Start) -> bool:
    """Whether the reference policy needs weights of its own, beside those that train."""
    if spec.reference is None:
        return False
    if spec.lora is None:
        return True
    is_under_adapter = start.origin == start.base and start.adapter_use != "merge"
    return spec.reference == "base" and not (is_under_adapter and spec.lora.bias == "none")


class ModuleGroup(Record):
    """The modules of a model that share a last name."""

    name: str
    """The name to give in `lora.targets` or `lora.modules_to_save`."""
    kind: Literal["linear", "embedding", "head", "other"]
    """LoRA can target `linear` and `embedding`. Any kind can be in `modules_to_save`. Routed
    experts are `linear`, and a vision or audio tower is listed whole as `other`."""
    count: int
    """How many modules have this name."""
    shape: list[int]
    """The shape of the first one's weight."""
    parameters: int
    """The parameters of all of them."""
    example: str
    """The first one's full name."""


class ModelModules(Record):
    """A model's modules, for choosing LoRA targets."""

    base: ModelSource
    """The model that was inspected."""
    architecture: str
    """Its class in transformers."""
    parameters: int
    """Its parameters."""
    modules: list[ModuleGroup]
    """Its modules that hold weights, grouped by last name."""
