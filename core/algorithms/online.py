"""What GRPO, RLOO and PPO share: a step samples completions, grades them, and learns from them.

A step holds all the updates on its completions, so a checkpoint never falls inside a rollout.
Sampling is seeded by the step and the row.

A rollout is one completion or, with an environment, one episode. An episode is several sequences if
the chat template rewrites earlier turns. A batch's `example` numbers each sequence's rollout.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from core.algorithms.base import Algorithm, in_chunks
from core.algorithms.episodes import EpisodeRollouts
from core.algorithms.measures import HeldOut, Measures, grade_means
from core.algorithms.rollouts import GradedRollout, Rollouts, grades_of
from core.engine.batches import Batch, Examples, take, trained_mask
from core.engine.sampler import ORDER_DRAWS, TRAINING_DRAWS, Seed
from core.errors import TuneryError, unsupported
from core.learner import Learner, Loss, Outputs, ReferencePolicy
from core.protocol.tasks import Reporter
from core.spec.reinforcement import Online
from core.workspace.completions import held_out_seeds

OnlineSettings = TypeVar("OnlineSettings", bound=Online)
SHOWN_SAMPLES = 4
MAX_STEPS_WITHOUT_SIGNAL = 50
# Rounding in 16 or 8 bits stays far below this gap in log-probability. A wrong cache does not.
MAX_SAMPLER_GAP = 0.5


def clipped_losses(
    ratios: torch.Tensor, advantages: torch.Tensor, low: float, high: float
) -> torch.Tensor:
    """Returns PPO's clipped policy loss: a ratio outside 1 - low to 1 + high earns nothing more."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def has_no_variance(groups: torch.Tensor) -> torch.Tensor:
    """Returns whether all the rewards of each group, a row of `groups`, are equal."""
    return groups.amax(dim=1) == groups.amin(dim=1)


def sum_by_rollout(batch: Batch, values: torch.Tensor) -> torch.Tensor:
    """Adds up a value of each sequence over each rollout, in a step's whole batch."""
    rollouts = batch["example"]
    return values.new_zeros(int(rollouts[-1]) + 1).index_add_(0, rollouts, values)


def rollout_rewards(batch: Batch) -> torch.Tensor:
    """Returns each rollout's reward, which all its sequences carry, in a step's whole batch."""
    rollouts = batch["example"]
    return batch["reward"][rollouts.diff(prepend=rollouts[:1] - 1) != 0]


def with_rollout_weights(batch: Batch) -> Batch:
    """Adds what a loss needs to count each rollout once, if some are several sequences.

    `sequences_per_rollout` turns a mean over sequences into one over rollouts. `rollout_tokens`
    counts the trained tokens of each sequence's whole rollout.
    """
    rollouts, number = batch["example"].unique(return_inverse=True)
    if len(rollouts) == len(number):
        return batch
    tokens = torch.bincount(number, weights=trained_mask(batch).sum(dim=1).float())
    ratio = torch.full(number.shape, len(number) / len(rollouts))
    return batch | {"sequences_per_rollout": ratio, "rollout_tokens": tokens[number]}


class OnlineAlgorithm(Algorithm[OnlineSettings]):
    """A subclass gives the advantages and the loss."""

    def begin(self, learner: Learner, reference: ReferencePolicy | None, report: Reporter) -> None:
        super().begin(learner, reference, report)
        self._has_seen_signal = False
        rollouts = EpisodeRollouts if self.job.spec.environment else Rollouts
        self._rollouts = rollouts(self.job, learner, report)

    @abstractmethod
    def with_advantages(self, batch: Batch) -> Batch:
        """Adds `advantages`, and whatever else the loss needs.

        The batch has each sequence's `reward` and whether it `finished`. If `beta` is set, it also
        has each token's `reference` log-probability.
        """

    def compared_rewards(self, batch: Batch) -> torch.Tensor:
        """Returns the rewards as [groups, rollouts]. Only differences in a group teach."""
        return rollout_rewards(batch).view(-1, self.settings.group_size)

    def rows_with_gradient(self, batch: Batch) -> list[int] | None:
        """Returns the rows that must run, or None for all of them.

        With no KL term and no router's loss, a completion teaches only through its advantage.
        """
        learner = self.learner
        if self.settings.beta or learner.router_loss_weight or not learner.passes.path.is_fast:
            return None
        # One row runs in any case, since the optimizer would skip a step that has no gradient.
        return batch["advantages"].nonzero()[:, 0].tolist() or [0]

    @property
    def reuses_completions(self) -> bool:
        """Whether a step makes several updates, so that the policy moves after it has sampled."""
        return self.settings.update_epochs * self.settings.minibatches > 1

    def batches(self, examples: Examples, step: int) -> Iterator[Batch]:
        settings, seed = self.settings, self.job.spec.training.seed
        rows = [example for example in examples for _ in range(settings.group_size)]
        seeds: list[Seed] = [(seed, TRAINING_DRAWS, step, n) for n in range(len(rows))]
        graded = self._rollouts.roll_out(rows, seeds, settings.group_size)
        batch = self._batch_of(graded)
        if settings.beta:
            batch["reference"] = self.reference.log_probs(batch)
        self._record_rollouts(graded, batch)
        batch = self.with_advantages(batch)
        sizes = torch.bincount(batch["example"] // settings.group_size)
        groups = torch.arange(int(sizes.sum())).split(sizes.tolist())
        shuffle, parts = np.random.default_rng((seed, ORDER_DRAWS, step)), settings.minibatches
        self._step, self._is_first_update = step, True
        for _ in range(settings.update_epochs):
            order = shuffle.permutation(len(groups)) if parts > 1 else np.arange(len(groups))
            for some in np.array_split(order, min(parts, len(groups))):
                yield with_rollout_weights(take(batch, torch.cat([groups[at] for at in some])))
                self._is_first_update = False

    def forward_backward(self, batch: Batch) -> None:
        def loss_with_drift(micro_batch: Batch, outputs: Outputs) -> Loss:
            drift = self._drift(micro_batch, outputs) if self._is_first_update else {}
            loss = self.loss(self.settings, micro_batch, outputs)
            return Loss(loss.value, drift | loss.metrics)

        rows = self.rows_with_gradient(batch)
        self.learner.forward_backward(
            batch, loss_with_drift, mean_over=self.mean_over, only_rows=rows
        )

    def observe_held_out(self, examples: Any) -> HeldOut:
        """Samples one rollout for each prompt, from the same random numbers every time."""
        graded = []
        for _, some in in_chunks(examples):
            graded += self._rollouts.roll_out(some, held_out_seeds(self.job, some), 1)
        return HeldOut(examples, grades=grades_of(graded))

    def measure(self, held_out: HeldOut) -> Measures:
        assert held_out.grades
        return Measures(means=grade_means("reward", held_out.grades))

    def check_progress(self, steps_taken: int, *, is_last: bool) -> None:
        if not self._has_seen_signal and (is_last or steps_taken >= MAX_STEPS_WITHOUT_SIGNAL):
            raise TuneryError(
                f"In {steps_taken} steps the graders never told one answer from another that it is "
                "compared with, so there was nothing to learn. Read the job's samples; then fix "
                "the graders, add one that gives partial credit, raise max_new_tokens or "
                "temperature, or start from an SFT job.",
                code="nothing_trained",
                param="algorithm.graders",
            )

    def state(self) -> dict[str, Any]:
        return {"has_seen_signal": self._has_seen_signal}

    def restore(self, state: dict[str, Any]) -> None:
        self._has_seen_signal = state["has_seen_signal"]

    def _batch_of(self, graded: list[GradedRollout]) -> Batch:
        """Returns a batch that trains exactly the sampled ids. Nothing is tokenised again."""
        batch = self.collate([one.example for one in graded])
        sampled = torch.zeros(batch["input_ids"].shape)
        sampled[trained_mask(batch)] = torch.tensor([p for one in graded for p in one.log_probs])
        return batch | {
            "sampled": sampled,
            "reward": torch.tensor([one.shown.reward for one in graded])[batch["example"]],
            "finished": torch.tensor([one.finished for one in graded])[batch["example"]],
        }

    def _record_rollouts(self, graded: list[GradedRollout], batch: Batch) -> None:
        """Adds the step's metrics of its completions, and picks the samples to show."""
        is_flat = has_no_variance(self.compared_rewards(batch))
        self._has_seen_signal |= not bool(is_flat.all())
        rewards = grade_means("reward", grades_of(graded))
        self.learner.metrics.update(
            {name: torch.from_numpy(values) for name, values in rewards.items()}
            | {
                "entropy": torch.tensor([e for one in graded for e in one.entropies]),
                "reward_std": rollout_rewards(batch).std(correction=0),
                "flat_group_share": is_flat,
                "completion_tokens": sum_by_rollout(batch, trained_mask(batch).sum(dim=1)),
                "finished_share": torch.tensor([one.finished for one in graded]),
            }
        )
        for name in graded[0].metrics:
            if values := [value for one in graded for value in one.metrics[name]]:
                self.learner.metrics.update({name: torch.tensor(values)})
        # The first group's best and worst, and some in between, show what the step learns from.
        compared = graded[: max(self.settings.group_size, SHOWN_SAMPLES)]
        ranked = sorted((one.shown for one in compared), key=lambda shown: -shown.reward)
        places = np.unique(np.linspace(0, len(ranked) - 1, SHOWN_SAMPLES).round().astype(int))
        self.samples = [ranked[place] for place in places]

    def _drift(self, batch: Batch, outputs: Outputs) -> dict[str, torch.Tensor]:
        """Returns how far the policy is from the sampler and from the reference policy.

        Before a step's first update the policy is the one that sampled, so a gap is a fault.
        """
        trained = trained_mask(batch)
        log_probs = outputs.log_probs.detach()[trained]
        metrics = {"sampler_gap": (log_probs - batch["sampled"][trained]).abs()}
        if "reference" in batch:
            log_ratios = batch["reference"][trained] - log_probs
            metrics["kl"] = log_ratios.expm1() - log_ratios
        gaps = metrics["sampler_gap"] * min(self.settings.temperature, 1)
        if self._step == 0 and len(gaps) >= 8 and gaps.median() > MAX_SAMPLER_GAP:
            raise unsupported(
                "model",
                "This model's probabilities as it samples differ from those that it trains on, so "
                "RL would learn wrongly. Choose another model, or float32 without quantisation.",
            )
        return metrics
