"""The configs of the algorithms that learn from replies that are already judged."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from core.spec.base import invalid
from core.spec.objective import Anchored, Objective

DpoLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair",
    "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "udpo", "sft",
]  # fmt: skip
SORTING_LOSSES = {"aot", "aot_unpaired"}
_SMOOTHED_LOSSES = {"exo_pair", "robust", "udpo", *SORTING_LOSSES}


class Dpo(Anchored):
    """Direct preference optimisation, on pairs of a better and a worse reply."""

    name: Literal["dpo"]
    """The algorithm."""
    beta: float = Field(0.1, gt=0)
    """Higher keeps the model nearer to the reference."""
    loss_type: (
        DpoLoss | Annotated[dict[DpoLoss, Annotated[float, Field(gt=0)]], Field(min_length=1)]
    ) = "sigmoid"
    """One of TRL's losses, or several with their weights: `{"sigmoid": 1, "sft": 0.2}`."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of pairs taken to be the wrong way round, for `robust`, `exo_pair`, `udpo`, `aot`
    and `aot_unpaired`."""

    data_kind = "pairs"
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
    """Kahneman-Tversky optimisation, on replies labelled good or bad. A pair gives one of each."""

    name: Literal["kto"]
    """The algorithm."""
    beta: float = Field(0.1, gt=0)
    """Higher keeps the model nearer to the reference."""
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    """`apo_zero_unpaired` has no KL term, which saves two forward passes a step."""
    desirable_weight: float = Field(1.0, gt=0)
    """The weight of a good reply's loss."""
    undesirable_weight: float = Field(1.0, gt=0)
    """The weight of a bad reply's loss."""

    data_kind = "labelled"
    lora_learning_rate = 5e-5
    full_learning_rate = 1e-6


class Reward(Objective):
    """A reward model: one score for a conversation, higher for the better of a pair."""

    name: Literal["reward"]
    """The algorithm."""
    center_coefficient: float = Field(0.0, ge=0)
    """The weight of a loss that keeps scores around 0. 0.01 is usual."""

    data_kind = "conversation_pairs"
    lora_learning_rate = 2e-4
    full_learning_rate = 2e-5
