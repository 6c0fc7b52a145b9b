"""What every training algorithm declares: its head, its data, its metrics and its other models."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from core.spec.job_kind import JobKind

if TYPE_CHECKING:
    from core.spec.data_summary import RowCounts
    from core.spec.diffusion import Diffusion
    from core.spec.distillation import Distill
    from core.spec.reinforcement import Online

# What the model outputs: the next token, one score for a conversation, a score for each label that
# a text could have, or the tokens under masks.
Head = Literal["tokens", "score", "labels", "masks"]
HEAD_NAMES: dict[Head, str] = {
    "tokens": "language model",
    "score": "reward model",
    "labels": "classifier",
    "masks": "diffusion model",
}
# What an algorithm needs from a row: completions to imitate, a better and a worse completion
# (scored alone, or as whole conversations), a completion labelled good or bad, only a prompt, or
# a text with its class.
DataKind = Literal["replies", "pairs", "conversation_pairs", "labelled", "prompts", "classes"]
Reference = Literal["parent", "base"]


def scores_sequences(head: Head) -> bool:
    """Whether a model with this head scores whole sequences, and so writes no text."""
    return head in ("score", "labels")


class Objective(JobKind):
    """The base class of the algorithms that train a model."""

    trains = True
    makes_model = True
    compares_models = True
    main_data = "train"

    head: ClassVar[Head]
    """What the trained model outputs."""
    data_kind: ClassVar[DataKind]
    """What the algorithm needs from each row."""
    metrics: ClassVar[tuple[str, ...]]
    """The held-out metrics that can choose the best checkpoint. The first decides the verdict."""
    lora_learning_rate: ClassVar[float]
    """The rate for a long LoRA run of an 8B model. `core.planning.learning_rate` scales it."""
    full_learning_rate: ClassVar[float]
    """The same, for training all weights."""
    short_run_exponent: ClassVar[float] = -1 / 3
    """In a short run, the rate goes with the number of steps to this power."""
    allows_dropout: ClassVar[bool] = False
    """Dropout is off unless this is set, because most losses compare two forward passes."""
    fewest_measured_rows: ClassVar[int] = 200
    """The least default of `evaluation.max_rows`."""

    def fixed_learning_rate(self, *, is_lora: bool) -> float:
        """Returns the declared rate for LoRA, or for all weights."""
        return self.lora_learning_rate if is_lora else self.full_learning_rate

    @property
    def measured_as(self) -> Self:
        return self

    @property
    def metric_names(self) -> list[str]:
        """`metrics`, and any further ones that depend on the algorithm's settings."""
        return list(self.metrics)

    @property
    def reference_policy(self) -> Reference | None:
        """The frozen model that the loss compares the policy with. None if there is none."""
        return None

    @property
    def held_out_reference(self) -> Reference | None:
        """The reference policy, if the held-out metrics need its log-probabilities too."""
        return None if self.sampling else self.reference_policy

    @property
    def sampling(self) -> "Online | None":
        """The sampling settings and graders, if the algorithm learns from its own completions."""
        return None

    @property
    def sampled_tokens(self) -> int:
        """The longest completion that the algorithm samples to learn from. 0 if it samples none."""
        return self.sampling.max_new_tokens if self.sampling else 0

    @property
    def teaching(self) -> "Distill | None":
        """The teacher and its settings, if the algorithm learns from one."""
        return None

    @property
    def named_labels(self) -> list[str] | None:
        """The labels of a `labels` head, if the spec names them."""
        return None

    @property
    def masking(self) -> "Diffusion | None":
        """The masking settings, if the algorithm's head is `masks`."""
        return None

    @property
    def rows_together(self) -> int:
        """How many sequences must share a forward pass, which sets the least memory of a step."""
        return 2 if self.data_kind in ("pairs", "conversation_pairs") else 1

    @property
    def sequences_per_example(self) -> int:
        """How many times a step trains on each example of its batch: in RL, the group's size."""
        return 1

    @property
    def held_out_passes(self) -> int:
        """How many forward passes it takes to measure one held-out example."""
        return 1

    def warnings(self, rows: "RowCounts") -> Iterator[str]:
        """Yields the algorithm's own warnings about the training rows, for the plan."""
        yield from ()


class Anchored(Objective):
    """The base class of the algorithms that compare the policy with a frozen reference policy."""

    reference: Literal["parent", "base"] = "parent"
    """The reference policy. `parent` is the model that this job starts from. `base` is the model
    that the first job of its chain started from."""
    beta: float

    # Their fixed rates are far below SFT's, but in short runs their best rates are close to it.
    short_run_exponent = -1 / 2

    @property
    def reference_policy(self) -> Reference | None:
        return self.reference if self.beta else None
