"""The job spec: everything that a user says about one job."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Discriminator, Field, SerializeAsAny, Tag, model_validator

from core.fixes import propose
from core.spec.algorithms import AlgorithmSpec, Predict, Sft
from core.spec.base import SpecSection, invalid
from core.spec.data import DataSpec
from core.spec.environment import EnvironmentSpec
from core.spec.evaluation import EvaluationSpec, KeepBest
from core.spec.gguf import GgufQuantization
from core.spec.objective import Objective, Reference
from core.spec.reinforcement import Online
from core.spec.resources import Resources
from core.spec.storable import check_storable
from core.spec.trackers import Trackers
from core.spec.vocabulary import SpecialTokens
from core.spec.weights import Attention, Dtype, LoraSpec, Name, Quantization

Export = Literal["adapter", "merged", "gguf"]
Optimizer = Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "adafactor", "sgd"]
Epochs = Annotated[
    Annotated[float, Field(gt=0, le=100_000), Tag("<number>")]
    | Annotated[Literal["auto"], Tag("<auto>")],
    Discriminator(
        lambda given: given == "auto" and "<auto>" if isinstance(given, str) else "<number>",
        custom_error_type="invalid_epochs",
        custom_error_message='Give a number, or "auto".',
    ),
    SerializeAsAny(),  # otherwise a whole number, as older plans hold, makes pydantic warn
]
Metadata = dict[
    Annotated[str, Field(min_length=1, max_length=64)], Annotated[str, Field(max_length=512)]
]


def _is_axolotls_base_model(given: Any) -> bool:
    """Whether a spec names its model as Axolotl does, in a field that means another thing here."""
    return isinstance(given, dict) and "base_model" in given and "model" not in given


class TrainingSpec(SpecSection):
    """The length of training, the optimizer and its schedule."""

    epochs: Epochs = 1.0
    """Passes over the training rows. `auto` gives a small file enough of them: the fewest that
    make 60 steps, but at most 20."""
    max_steps: int | None = Field(None, ge=1, le=10**9)
    """Train for exactly this many optimizer steps. It overrides `epochs`."""
    batch_size: int = Field(8, ge=1, le=65_536)
    """The rows in one step, over all devices: examples, pairs or, in RL, prompts. A step that does
    not fit in memory is split into several passes."""
    max_length: int = Field(1024, ge=2, le=2**24)
    """The most tokens in one sequence. If it is left out, it is 1024 (in RL, plus
    `max_new_tokens`), or the model's context length if that is shorter. If the model's template
    adds a system prompt of over 256 tokens, the default grows by that much."""
    whole_context: bool = False
    """If `max_length` is left out, use the model's whole context length. Memory depends on the
    longest row, not on this limit."""
    seed: int = Field(42, ge=0, lt=2**32)
    """The seed for the held-out split, the order of rows, the adapter's initial weights, dropout
    and sampling."""
    learning_rate: float | None = Field(None, gt=0)
    """The peak learning rate. Null is chosen from the algorithm, the model's width, LoRA's
    alpha, the batch size and the number of steps. The plan shows it."""
    adapt_learning_rate: bool = True
    """Whether that choice adapts to the job. False takes the algorithm's fixed rate for a long run
    of an 8B model, such as 2e-4 for SFT with LoRA."""
    learning_rate_multiplier: float = Field(1.0, gt=0, le=1e6)
    """Multiplies the learning rate. The plan shows the product as `learning_rate`."""
    optimizer: Optimizer = "adamw"
    """The optimizer. `paged_adamw_8bit` needs a GPU."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's decay rate for the running mean of the gradient."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's decay rate for the running mean of the squared gradient."""
    adam_epsilon: float = Field(1e-8, gt=0)
    """The small number that AdamW adds to its denominator."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate decays after the warm-up."""
    warmup_steps: int | None = Field(None, ge=0, le=10**9)
    """The steps over which the learning rate rises from 0. If null, `warmup_ratio` applies."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The warm-up as a share of all steps."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay. It does not apply to biases and norms."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Clip the gradient to this norm. 0 turns clipping off."""
    activation_checkpointing: Literal["auto", True, False] = "auto"
    """Recompute activations in the backward pass, to save memory. `auto` does so only if the job
    would not fit otherwise."""
    activation_offloading: Literal["auto", True, False] = "auto"
    """Keep checkpointed activations in CPU memory instead of on the GPU. `auto` does so only if
    checkpointing is not enough."""
    micro_batch_tokens: int | None = Field(None, ge=1, le=2**31)
    """The most tokens in one forward pass. The fast path counts a shared prefix once; otherwise
    padding counts too. It changes memory and speed, but not the gradient. If null, the plan
    chooses."""
    fast_path: bool = True
    """Skip padding, and compute a prefix that rows share only once. If false, the model runs on
    padded batches, as in TRL. The plan turns it off for a model that it does not support."""
    train_vision_tower: bool = False
    """In a job with images, also train the vision tower and its projector. With LoRA, each of their
    linear layers gets the adapter, whatever `lora.targets` names."""
    eval_every: int | None = Field(None, ge=1, le=10**9)
    """The steps between measurements on the held-out (validation) rows. If null, there are up to
    10, which cost at most a tenth of the training. The held-out loss is always measured before and
    after training."""
    checkpoint_every: int | None = Field(None, ge=1, le=10**9)
    """The steps between checkpoints. A checkpoint is also saved every 10 minutes, and at the
    end."""
    keep_checkpoints: int = Field(2, ge=1, le=10**6)
    """How many of the latest checkpoints to keep. The best checkpoint, tagged ones, and ones that
    another job starts from are kept as well."""
    keep_epochs: int = Field(0, ge=0, le=10**6)
    """Measure and save a checkpoint at the end of each epoch, and keep the latest this many of
    them, in addition to `keep_checkpoints`. 0 saves none."""
    keep_best: KeepBest | None = None
    """Export the checkpoint with the best held-out metric, and optionally stop early. If null, the
    last checkpoint is exported."""

    @property
    def measures_last_step(self) -> bool:
        """Whether training measures after its last step. If not, the report does that."""
        return self.keep_best is not None or self.keep_epochs > 0

    def epoch_steps(self, rows: int) -> int:
        """Returns the number of steps in one pass over this many rows."""
        return -(-rows // self.batch_size)


class JobSpec(SpecSection):
    """One job. Only `model` and `data.train` are required."""

    model: str = Field(min_length=1, max_length=1000)
    """The model to start from: a model or a PEFT adapter (a hub id, or a folder under
    `TUNERY_MODEL_ROOTS`), or the id or alias of a job or a checkpoint."""
    revision: str | None = Field(None, min_length=1, max_length=200)
    """A branch, tag or commit of a hub `model`. The plan pins the commit."""
    base_model: str | None = Field(None, min_length=1, max_length=1000)
    """The base of the adapter in `model`. Give it only if the base that the adapter's config names
    cannot be found here."""
    data: DataSpec | None = None
    """The data to train on, to evaluate on or to answer. Every job but a `merge` needs it."""
    algorithm: AlgorithmSpec = Sft(name="sft")
    """An algorithm's name, or an object with `name` and that algorithm's settings."""
    lora: LoraSpec | None = LoraSpec()
    """The LoRA adapter's settings. Null trains all weights. If it is left out and `model` is an
    adapter, that adapter is trained further."""
    dtype: Literal["auto", Dtype] = "auto"
    """The precision of the arithmetic. `auto` is bfloat16 on GPUs that have it, float16 on Volta
    and Turing, and float32 elsewhere. Trained weights are always held in float32."""
    quantization: Quantization | None = None
    """Hold the frozen base in 4 or 8 bits. If it is left out, it is inherited from `model`."""
    attention: Literal["auto", Attention] = "auto"
    """The attention kernel. `auto` is `sdpa` if that is exact for the model, and otherwise
    `eager`."""
    chat_template: str | None = Field(None, min_length=1, max_length=200_000)
    """The chat template: `chatml`, `llada`, `plain`, `raw`, or Jinja text. If null, the model's own
    is used."""
    chat_template_args: dict[str, Any] = {}
    """Variables for the template, such as `{"enable_thinking": false}`. They become the exported
    template's defaults."""
    special_tokens: SpecialTokens = SpecialTokens()
    """Overrides of the tokenizer's special tokens."""
    added_tokens: list[Name] = Field([], max_length=10_000)
    """Ordinary tokens to add. Each is never split and, unlike a special token, stays in decoded
    text. A token that the tokenizer lacks is added and trained, and a special token becomes
    ordinary."""
    config_overrides: dict[str, Any] = {}
    """Overrides of fields in the model's config, such as `{"attention_dropout": 0.1}`."""
    training: TrainingSpec = TrainingSpec()
    """The length of training, the batch size, the optimizer and checkpoints."""
    evaluation: EvaluationSpec = EvaluationSpec()
    """What the report measures. A `predict` job takes its `graders`, `max_new_tokens` and
    `temperature` from here."""
    exports: list[Export] | None = Field(None, min_length=1, max_length=len(get_args(Export)))
    """What to export. If null, the job exports `merged`, and also `adapter` if it trains one.
    `gguf` is for llama.cpp and Ollama."""
    export_dtype: Literal["auto", Dtype] = "auto"
    """The precision of the merged weights. `auto` follows `dtype`."""
    gguf_quantization: GgufQuantization | None = None
    """The type of the `gguf` export's weights, in capitals or not. Null is Q8_0. If `exports` is
    null, naming a type adds `gguf` to the default exports."""
    resources: Resources = Resources()
    """The job's devices, priority and time limit."""
    trackers: Trackers = []
    """Experiment trackers that get the spec, the metrics and the result: `wandb`, `mlflow` or
    `tensorboard`. Each is a name, or an object with `type` and its settings. They are not inherited
    from `model`."""
    name: str | None = Field(None, min_length=1, max_length=200)
    """A display name. It need not be unique."""
    metadata: Metadata = Field({}, max_length=32)
    """Labels to filter jobs by: up to 32, with keys of up to 64 characters and values of up to
    512."""

    @property
    def trains(self) -> bool:
        """Whether the job takes optimizer steps."""
        return self.algorithm.trains

    @property
    def makes_model(self) -> bool:
        """Whether the job exports a model. Otherwise it runs `model` as it is."""
        return self.algorithm.makes_model

    @property
    def gguf_type(self) -> str:
        """The type of a GGUF export's weights."""
        return self.gguf_quantization or "Q8_0"

    @property
    def evaluates(self) -> bool:
        """Whether comparing two models is all that the job does."""
        return self.algorithm.compares_models and not self.trains

    @property
    def prediction(self) -> Predict | None:
        """The algorithm, if answering every row is all that the job does."""
        return self.algorithm.prediction

    @property
    def baseline(self) -> str | None:
        """The model that the job compares `model` with, if the spec names one."""
        return self.algorithm.named_baseline

    @property
    def objective(self) -> Objective | None:
        """The training algorithm that decides how the job's rows are read and measured."""
        return self.algorithm.measured_as

    @property
    def trained_objective(self) -> Objective | None:
        """The algorithm, if the job trains."""
        return self.objective if self.trains else None

    @property
    def sampling(self) -> Online | None:
        """The objective's sampling settings and graders, if it is reinforcement learning."""
        return self.objective.sampling if self.objective else None

    @property
    def environment(self) -> EnvironmentSpec | None:
        """The environment, if the model plays episodes of several turns."""
        return self.sampling.played_in if self.sampling else None

    @property
    def tokens_after_prompt(self) -> int:
        """The most tokens that a completion, or a whole episode, adds to its prompt."""
        return self.sampling.tokens_after_prompt if self.sampling else self.max_new_tokens

    @property
    def max_new_tokens(self) -> int:
        """The longest completion that the report generates, once the plan has resolved it."""
        if self.sampling:
            return self.sampling.max_new_tokens
        return self.evaluation.max_new_tokens or 0

    @property
    def best_metric(self) -> str:
        """The held-out metric by which `training.keep_best` chooses a checkpoint."""
        asked = self.training.keep_best and self.training.keep_best.metric
        return asked or self._metric_names[0]

    @property
    def best_needs_completions(self) -> bool:
        """Whether `best_metric` is a measure of the report's completions, and not the algorithm's
        own."""
        return self.best_metric not in self._metric_names

    def is_lower_better(self, metric: str) -> bool:
        """Whether the metric is the loss, or the score of a grader whose weight is negative."""
        rewards = self.sampling.graders if self.sampling else []
        return metric == "loss" or any(
            grader.weight < 0 and metric == f"{total}/{grader.label}"
            for total, graders in (("reward", rewards), ("grade", self.evaluation.graders))
            for grader in graders
        )

    @property
    def verdict_metric(self) -> str:
        """The metric that decides the report's verdict. It depends on the spec alone."""
        if self.evaluation.graders:
            return "grade"
        if self.baseline and self.objective and self.objective.held_out_reference:
            return "accuracy"  # the loss rises with any drift from the reference, good or bad
        return self._metric_names[0]

    @property
    def _metric_names(self) -> list[str]:
        return self.objective.metric_names if self.objective else ["loss"]

    @property
    def allows_dropout(self) -> bool:
        """Whether the job trains with dropout on."""
        return bool(self.trained_objective and self.trained_objective.allows_dropout)

    @property
    def reference(self) -> Reference | None:
        """The reference policy, if one runs during training."""
        return self.trained_objective.reference_policy if self.trained_objective else None

    def as_submitted(self) -> dict[str, Any]:
        """Returns only the fields that were given, since a field that is left out may be
        inherited."""
        return self.model_dump(mode="json", exclude_unset=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_cannot_be_stored(cls, given: Any) -> Any:
        check_storable(given)
        return given

    @model_validator(mode="before")
    @classmethod
    def _explain_base_model(cls, given: Any) -> Any:
        if _is_axolotls_base_model(given) and not cls._unknown_fields(given):
            raise invalid(
                "model",
                "This field is required. It is what Axolotl calls `base_model`. Here `base_model` "
                "only names the base of an adapter.",
            )
        return given

    @classmethod
    def _unknown_fields(cls, given: dict[str, Any]) -> list[str]:
        unknown = super()._unknown_fields(given)
        return [*unknown, "base_model"] if unknown and _is_axolotls_base_model(given) else unknown

    @model_validator(mode="after")
    def _check_across_fields(self) -> Self:
        if self.trains and self.data is None:
            raise invalid("data", 'Required. Upload a file, then give {"train": "<its id>"}.')
        if self.trains and self.data and self.data.train is None:
            raise invalid("data.train", "This field is required.")
        if self.trains and self.lora is None and self.quantization is not None:
            raise invalid(
                "quantization", "Quantised weights cannot train. Set `lora`, or leave this out."
            )
        if self.training.activation_offloading is True and (
            self.training.activation_checkpointing is False
        ):
            raise invalid(
                "training.activation_offloading",
                "Only checkpointed activations are offloaded. Leave activation_checkpointing out.",
            )
        if self.training.warmup_steps and self.training.warmup_ratio:
            raise invalid("training.warmup_ratio", "Give this or `warmup_steps`, not both.")
        return self

    @model_validator(mode="after")
    def _check_gguf_is_exported(self) -> Self:
        if self.gguf_quantization and not self.makes_model:
            raise invalid("gguf_quantization", "This job exports no model. Leave this out.")
        if self.gguf_quantization and self.exports and "gguf" not in self.exports:
            fix = propose("exports", [*self.exports, "gguf"])
            raise invalid("gguf_quantization", "The job exports no GGUF file. Set " + fix + ".")
        return self

    @model_validator(mode="after")
    def _run_the_algorithms_checks(self) -> Self:
        self.algorithm.check_job(self)
        return self

    @model_validator(mode="after")
    def _check_measures(self) -> Self:
        known = list(self._metric_names)
        if self.evaluation.graders or not self.sampling:
            known += self.evaluation.metric_names
        if self.best_metric not in known:
            hint = "" if self.evaluation.graders else " For `grade`, name evaluation.graders."
            problem = f"This job's metrics are: {', '.join(known)}.{hint}"
            raise invalid("training.keep_best.metric", problem)
        if self.evaluation.graders and self.evaluation.answers == 0:
            raise invalid("evaluation.answers", "The graders need answers. Raise this.")
        sampling = {"answers", "max_new_tokens", "temperature"}
        if self.sampling:
            for field in self.evaluation.model_dump(include=sampling, exclude_defaults=True):
                raise invalid(
                    f"evaluation.{field}",
                    "In RL all of evaluation.max_rows are answered, by the algorithm's own "
                    'settings. For others, submit a job with "algorithm": "evaluate".',
                )
        return self
