"""The algorithms that learn from completions that are already ranked or labelled."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from core.fixes import propose
from core.spec.base import invalid
from core.spec.objective import Anchored, Objective

if TYPE_CHECKING:
    from core.spec.data_summary import RowCounts
    from core.spec.job import JobSpec

DpoLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair",
    "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "udpo", "sft",
]  # fmt: skip
SORTING_LOSSES = {"aot", "aot_unpaired"}
_SMOOTHED_LOSSES = {"exo_pair", "robust", "udpo", *SORTING_LOSSES}


class Dpo(Anchored):
    """Direct preference optimisation, on pairs of a better and a worse completion."""

    name: Literal["dpo"]
    """The algorithm."""
    beta: float = Field(0.1, gt=0)
    """Higher keeps the model nearer to the reference."""
    loss_type: (
        DpoLoss | Annotated[dict[DpoLoss, Annotated[float, Field(gt=0)]], Field(min_length=1)]
    ) = "sigmoid"
    """One of TRL's losses, or several with their weights: `{"sigmoid": 1, "sft": 0.2}`."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of pairs that are assumed to be labelled the wrong way round. Only `robust`,
    `exo_pair`, `udpo`, `aot` and `aot_unpaired` use it."""

    head = "tokens"
    data_kind = "pairs"
    metrics = ("loss", "accuracy")
    lora_learning_rate = 5e-5
    full_learning_rate = 1e-6

    @property
    def loss_weights(self) -> dict[DpoLoss, float]:
        return {self.loss_type: 1.0} if isinstance(self.loss_type, str) else self.loss_type

    @model_validator(mode="after")
    def _check_losses(self) -> Self:
        losses = set(self.loss_weights)
        if self.label_smoothing and not losses & _SMOOTHED_LOSSES:
            raise invalid("label_smoothing", 'This loss would ignore it. Use "robust", or 0.')
        if "exo_pair" in losses and not self.label_smoothing:
            raise invalid("label_smoothing", "exo_pair needs this above 0, such as 0.001.")
        if losses & SORTING_LOSSES and len(losses - {"sft"}) > 1:
            raise invalid("loss_type", "The aot losses reorder a batch, so only sft can join one.")
        return self


class Kto(Anchored):
    """Kahneman-Tversky optimisation, on completions labelled good or bad. A preference pair counts
    as one of each."""

    name: Literal["kto"]
    """The algorithm."""
    beta: float = Field(0.1, gt=0)
    """Higher keeps the model nearer to the reference."""
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    """`apo_zero_unpaired` has no KL term, which saves two forward passes a step."""
    desirable_weight: float = Field(1.0, gt=0)
    """The weight of a good completion's loss."""
    undesirable_weight: float = Field(1.0, gt=0)
    """The weight of a bad completion's loss."""

    head = "tokens"
    data_kind = "labelled"
    metrics = ("loss", "accuracy")
    lora_learning_rate = 5e-5
    full_learning_rate = 1e-6

    def check_job(self, job: "JobSpec") -> None:
        if self.loss_type == "kto" and job.training.batch_size == 1:
            raise invalid(
                "training.batch_size",
                "KTO estimates KL from each prompt with another row's reply. Use 2 or more.",
            )

    def warnings(self, rows: "RowCounts") -> Iterator[str]:
        """Warns of unbalanced labels. KTO's paper advises a weighted ratio of 1 to 4/3."""
        good, bad = rows.train - rows.labelled_bad, rows.labelled_bad
        if not (good and bad):
            yield f"Every reply is labelled {'good' if good else 'bad'}. KTO learns best from both."
        elif not 2 / 3 <= good * self.desirable_weight / (bad * self.undesirable_weight) <= 2:
            weight = f"{self.undesirable_weight * bad / good:.2g}"
            yield (
                f"{good} replies are good and {bad} bad. An algorithm.desirable_weight of "
                f"{weight} would balance them: set "
                + propose("algorithm.desirable_weight", weight)
                + "."
            )


class Orpo(Objective):
    """Odds ratio preference optimisation: SFT on the better completion of each pair, with a penalty
    on the odds of the worse one. No reference model runs."""

    name: Literal["orpo"]
    """The algorithm."""
    beta: float = Field(0.1, gt=0)
    """The weight of the odds-ratio loss, beside the SFT loss. The paper calls it lambda."""
    train_on_prompt: bool = False
    """Take the SFT loss on the prompt's tokens too, as TRL's trainer does."""

    head = "tokens"
    data_kind = "pairs"
    metrics = ("loss", "accuracy")
    lora_learning_rate = 1e-4
    full_learning_rate = 8e-6

    def warnings(self, rows: "RowCounts") -> Iterator[str]:
        if self.train_on_prompt:
            yield (
                "algorithm.train_on_prompt also trains the prompt of each chosen completion. The "
                "preview and the count of trained tokens show only the completions."
            )


class Simpo(Objective):
    """Simple preference optimisation, on pairs. A completion's reward is its mean log-probability
    per token, so no reference model runs."""

    name: Literal["simpo"]
    """The algorithm."""
    beta: float = Field(2.0, gt=0)
    """Scales the rewards. It is usually 2 to 10, far above DPO's."""
    gamma: float = Field(1.0, ge=0)
    """The margin by which the better completion's reward should exceed the worse one's. TRL calls
    it `simpo_gamma`."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of pairs that are assumed to be labelled the wrong way round."""
    sft_weight: float = Field(0.0, ge=0)
    """The weight of an SFT loss on the better completions. TRL calls it `cpo_alpha`."""

    title = "SimPO"
    head = "tokens"
    data_kind = "pairs"
    metrics = ("loss", "accuracy")
    lora_learning_rate = 2e-5
    full_learning_rate = 1e-6


class Reward(Objective):
    """Trains a reward model, which gives a conversation one score. It learns to score the better
    completion of a pair higher."""

    name: Literal["reward"]
    """The algorithm."""
    center_coefficient: float = Field(0.0, ge=0)
    """The weight of a loss that keeps scores around 0. 0.01 is usual."""

    title = "Reward model"
    head = "score"
    data_kind = "conversation_pairs"
    metrics = ("loss", "accuracy")
    lora_learning_rate = 2e-4
    full_learning_rate = 2e-5


# A spec can name the algorithms in this union.
PreferenceAlgorithm = Dpo | Kto | Orpo | Simpo | Reward
