"""The reinforcement learning algorithms, which learn from the model's own graded completions."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from core.spec.base import invalid
from core.spec.environment import ENVIRONMENT_LABEL, TOKENS_FOR_EACH_RESULT, EnvironmentSpec
from core.spec.graders import Grader, Graders, checked_graders
from core.spec.objective import Anchored

if TYPE_CHECKING:
    from core.spec.job import JobSpec


class Online(Anchored):
    """The base class of the RL algorithms.

    Each step samples completions for `training.batch_size` prompts, grades them, and trains on
    them.
    """

    graders: Graders
    """The graders that score a completion. The reward is their weighted sum."""
    group_size: int = Field(8, ge=2, le=1024)
    """How many completions are sampled for each prompt."""
    max_new_tokens: int = Field(256, ge=1, le=2**20)
    """The most tokens in a completion, including its thinking and its end-of-turn token. In an
    episode, each turn has this limit."""
    temperature: float = Field(1.0, ge=0.01, le=10)
    """The sampling temperature. The loss uses it too."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together hold this much probability."""
    top_k: int = Field(0, ge=0, le=10**9)
    """Sample from this many of the likeliest tokens. 0 means all."""
    stop: list[Annotated[str, Field(min_length=1, max_length=100)]] = Field([], max_length=32)
    """Texts that end a completion, in addition to the model's stop tokens. They stay in the
    completion."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the reference policy. At 0, no reference is loaded."""
    clip: float = Field(0.2, gt=0, lt=1)
    """The clipping range (epsilon) of the probability ratio between the policy and the policy that
    sampled."""
    update_epochs: int = Field(1, ge=1, le=100)
    """How many passes a step makes over its completions."""
    minibatches: int = Field(1, ge=1, le=65_536)
    """The optimizer updates in each of those passes. It must divide `training.batch_size`."""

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
    def played_in(self) -> EnvironmentSpec | None:
        """The environment, if the model plays episodes of several turns."""
        return None

    @property
    def tokens_after_prompt(self) -> int:
        """The most tokens that a completion, or a whole episode, adds to its prompt."""
        if (environment := self.played_in) is None:
            return self.max_new_tokens
        each_turn = self.max_new_tokens + TOKENS_FOR_EACH_RESULT
        return environment.max_tokens or environment.max_turns * each_turn

    @property
    def sampled_tokens_at_most(self) -> int:
        """The most of those tokens that the model writes itself."""
        turns = self.played_in.max_turns if self.played_in else 1
        return min(turns * self.max_new_tokens, self.tokens_after_prompt)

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


class MultiTurn(Online):
    """The base class of the RL algorithms that can train on episodes in an environment."""

    graders: Annotated[list[Grader], Field(max_length=32), AfterValidator(checked_graders)] = []
    """The graders that score a completion. The reward is their weighted sum. They are required,
    unless an `environment` gives rewards."""
    environment: EnvironmentSpec | None = None
    """Tools or a class with which the model takes turns. Each prompt then gives whole episodes, and
    graders score their last completions. If null, each prompt gives single completions."""

    @property
    def played_in(self) -> EnvironmentSpec | None:
        return self.environment

    @property
    def metric_names(self) -> list[str]:
        own = [f"reward/{ENVIRONMENT_LABEL}"] if self.environment else []
        return super().metric_names + own

    @model_validator(mode="after")
    def _check_has_rewards(self) -> Self:
        if not (self.graders or self.environment):
            raise invalid("graders", "This field is required. Give at least one grader.")
        for index, grader in enumerate(self.graders):
            if self.environment and grader.label == ENVIRONMENT_LABEL:
                problem = "The environment's own rewards have this name. Choose another."
                raise invalid(f"graders.{index}.name", problem)
        return self


class Grpo(MultiTurn):
    """Group relative policy optimisation. A completion's advantage is its reward relative to the
    other completions of its prompt."""

    name: Literal["grpo"]
    """The algorithm."""
    beta: float = Field(0.01, ge=0)
    """The weight of the KL divergence from the reference policy. At 0, no reference is loaded."""
    clip_high: float | None = Field(None, gt=0)
    """The upper clipping range, if it differs from `clip`. DAPO uses 0.28."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """How token losses are averaged. `dapo` takes the mean over all tokens. `grpo` takes each
    completion's mean, and then the mean of those. `dr_grpo` divides each completion's sum by
    `max_new_tokens`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide the advantages by the standard deviation of the rewards in their `group` or in the
    whole `batch`, or do not scale them."""


class Rloo(MultiTurn):
    """REINFORCE leave-one-out. A completion's baseline is the mean reward of the other completions
    of its prompt."""

    name: Literal["rloo"]
    """The algorithm."""
    beta: float = Field(0.01, ge=0)
    """The weight of the KL divergence from the reference policy, which is subtracted from the
    reward."""
    normalize_advantages: bool = False
    """Normalise a step's advantages to a mean of 0 and a standard deviation of 1."""


class Ppo(Online):
    """Proximal policy optimisation, with a value head on the policy."""

    name: Literal["ppo"]
    """The algorithm."""
    group_size: int = Field(1, ge=1, le=1024)
    """How many completions are sampled for each prompt."""
    beta: float = Field(0.05, ge=0)
    """The weight of each token's log-ratio to the reference policy, which is subtracted from its
    reward."""
    update_epochs: int = Field(2, ge=1, le=100)
    """How many passes a step makes over its completions."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount factor from one token to the next."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """The lambda of generalised advantage estimation. 1 relies on the real rewards, and 0 on the
    value head."""
    value_coefficient: float = Field(0.1, gt=0)
    """The weight of the value loss."""
    value_clip: float = Field(0.2, gt=0)
    """The clipping range of the value loss, around the values at the start of the step."""
    whiten_advantages: bool = True
    """Normalise a step's advantages to a mean of 0 and a variance of 1."""
    whiten_rewards: bool = False
    """Scale a step's per-token rewards to a variance of 1, keeping their mean."""
    missing_terminator_penalty: float = Field(1.0, ge=0)
    """Subtracted from the reward of a completion that `max_new_tokens` cut off."""


# A spec can name the algorithms in this union.
ReinforcementAlgorithm = Grpo | Rloo | Ppo
