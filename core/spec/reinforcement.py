"""The reinforcement learning algorithms, which learn from the model's own graded completions."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field

from core.spec.base import invalid
from core.spec.graders import Graders
from core.spec.objective import Anchored

if TYPE_CHECKING:
    from core.spec.job import JobSpec


class Online(Anchored):
    """A step samples answers to `training.batch_size` prompts, grades them and learns from them."""

    graders: Graders
    """What scores an answer. The reward is their weighted sum."""
    group_size: int = Field(8, ge=2, le=1024)
    """Answers sampled for each prompt."""
    max_new_tokens: int = Field(256, ge=1, le=2**20)
    """The longest answer, with its thinking and its terminator."""
    temperature: float = Field(1.0, ge=0.01, le=10)
    """Divides the logits, both to sample and to train."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together hold this much probability."""
    top_k: int = Field(0, ge=0, le=10**9)
    """Sample from this many of the likeliest tokens. 0 is all."""
    stop: list[Annotated[str, Field(min_length=1, max_length=100)]] = Field([], max_length=32)
    """Texts that end an answer, besides the model's stop tokens. They stay in the answer."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the reference. At 0 no reference runs."""
    clip: float = Field(0.2, gt=0, lt=1)
    """How far the ratio to the sampling policy may move before it earns nothing more."""
    update_epochs: int = Field(1, ge=1, le=100)
    """Passes over a step's answers."""
    minibatches: int = Field(1, ge=1, le=65_536)
    """Optimizer updates in each pass. It must divide `training.batch_size`."""

    head = "tokens"
    data_kind = "prompts"
    metrics = ("reward",)
    lora_learning_rate = 5e-5
    full_learning_rate = 1e-6

    @property
    def metric_names(self) -> list[str]:
        return [*self.metrics, *(f"reward/{grader.label}" for grader in self.graders)]

    @property
    def sampling(self) -> Self:
        return self

    @property
    def sequences_per_example(self) -> int:
        return self.group_size

    def check_job(self, job: "JobSpec") -> None:
        prompts = job.training.batch_size
        if prompts % self.minibatches:
            raise invalid(
                "algorithm.minibatches",
                f"A batch of {prompts} prompts does not divide into {self.minibatches} "
                "minibatches of whole groups. Choose a divisor of training.batch_size.",
            )
        if prompts * self.group_size == 1:
            raise invalid(
                "training.batch_size",
                "One answer a step has nothing to be compared with. Raise this, or "
                "algorithm.group_size.",
            )
        if self.reference == "base" and not self.beta:
            raise invalid("algorithm.reference", "At a `beta` of 0 no reference runs. Raise it.")


class Grpo(Online):
    """Group relative policy optimisation: an answer is judged against the others to its prompt."""

    name: Literal["grpo"]
    """The algorithm."""
    beta: float = Field(0.01, ge=0)
    """The weight of the KL divergence from the reference. At 0 no reference runs."""
    clip_high: float | None = Field(None, gt=0)
    """The limit above 1, if it differs from `clip`. DAPO uses 0.28."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """The loss is a mean over all tokens (`dapo`), over each answer's and then over answers
    (`grpo`), or a sum divided by `max_new_tokens` for each answer (`dr_grpo`)."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""


class Rloo(Online):
    """REINFORCE, with the mean reward of a prompt's other answers as the baseline."""

    name: Literal["rloo"]
    """The algorithm."""
    beta: float = Field(0.01, ge=0)
    """The KL divergence from the reference, times this, is taken from the reward."""
    normalize_advantages: bool = False
    """Give a step's advantages a mean of 0 and a standard deviation of 1."""


class Ppo(Online):
    """Proximal policy optimisation, with a value head on the policy."""

    name: Literal["ppo"]
    """The algorithm."""
    group_size: int = Field(1, ge=1, le=1024)
    """Answers sampled for each prompt."""
    beta: float = Field(0.05, ge=0)
    """Each token's log-ratio to the reference, times this, is taken from its reward."""
    update_epochs: int = Field(2, ge=1, le=100)
    """Passes over a step's answers."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount from one token to the next."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """How far GAE trusts real rewards over the value head."""
    value_coefficient: float = Field(0.1, gt=0)
    """The weight of the value loss."""
    value_clip: float = Field(0.2, gt=0)
    """How far a value may move within a step before it earns nothing more."""
    whiten_advantages: bool = True
    """Give a step's advantages a mean of 0 and a variance of 1."""
    whiten_rewards: bool = False
    """Give a step's per-token rewards a variance of 1, and keep their mean."""
    missing_terminator_penalty: float = Field(1.0, ge=0)
    """Taken from the reward of an answer that `max_new_tokens` cut off."""


# A spec can name the algorithms in this union.
ReinforcementAlgorithm = Grpo | Rloo | Ppo
