"""What GRPO, RLOO and PPO share: a step samples completions, grades them, and learns from them.

A step holds all the updates on its completions, so a checkpoint never falls inside a rollout.
Sampling is seeded by the step and the row.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from core.algorithms.base import Algorithm, in_chunks
from core.algorithms.measures import HeldOut, Measures, grade_means
from core.engine.batches import Batch, Examples, take, trained_mask
from core.engine.sampler import ORDER_DRAWS, TRAINING_DRAWS, Completion, Seed
from core.errors import TuneryError, unsupported
from core.graders import Grades
from core.learner import Learner, Loss, Outputs, ReferencePolicy
from core.protocol.tasks import Reporter, Rollout
from core.spec.reinforcement import Online
from core.workspace.completions import (
    as_answer,
    conversations_of,
    grader_set,
    held_out_seeds,
    sampler_notices,
    sampling_of,
)
from core.workspace.shown import shortened

OnlineSettings = TypeVar("OnlineSettings", bound=Online)
SHOWN_SAMPLES = 4
MAX_STEPS_WITHOUT_SIGNAL = 50
# Rounding in 16 or 8 bits stays far below this gap in log-probability. A wrong cache does not.
MAX_SAMPLER_GAP = 0.5


@dataclass(frozen=True)
class GradedCompletion:
    prompt: list[int]
    completion: Completion
    shown: Rollout


def clipped_losses(
    ratios: torch.Tensor, advantages: torch.Tensor, low: float, high: float
) -> torch.Tensor:
    """Returns PPO's clipped policy loss: a ratio outside 1 - low to 1 + high earns nothing more."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def has_no_variance(groups: torch.Tensor) -> torch.Tensor:
    """Returns whether all the rewards of each group, a row of `groups`, are equal."""
    return groups.amax(dim=1) == groups.amin(dim=1)


class OnlineAlgorithm(Algorithm[OnlineSettings]):
    """A subclass gives the advantages and the loss."""

    def begin(self, learner: Learner, reference: ReferencePolicy | None, report: Reporter) -> None:
        super().begin(learner, reference, report)
        job = self.job
        self._has_seen_signal = False
        self._notify = sampler_notices(report)
        self._sampling, self._conversations = sampling_of(job), conversations_of(job)
        self._graders = grader_set(job, self.settings.graders, job.plan.reward_models, report)

    @abstractmethod
    def with_advantages(self, batch: Batch) -> Batch:
        """Adds `advantages`, and whatever else the loss needs.

        The batch has each completion's `reward` and whether it `finished`. If `beta` is set, it
        also has each token's `reference` log-probability.
        """

    def compared_rewards(self, batch: Batch) -> torch.Tensor:
        """Returns the rewards as [groups, completions]. Only differences in a group teach."""
        return batch["reward"].view(-1, self.settings.group_size)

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
        graded = self._roll_out(rows, [(seed, TRAINING_DRAWS, step, n) for n in range(len(rows))])
        batch = self._batch_of(graded)
        if settings.beta:
            batch["reference"] = self.reference.log_probs(batch)
        self._record_rollouts(graded, batch)
        batch = self.with_advantages(batch)
        groups = torch.arange(len(rows)).view(-1, settings.group_size)
        shuffle, parts = np.random.default_rng((seed, ORDER_DRAWS, step)), settings.minibatches
        self._step, self._is_first_update = step, True
        for _ in range(settings.update_epochs):
            order = shuffle.permutation(len(groups)) if parts > 1 else np.arange(len(groups))
            for some in np.array_split(order, min(parts, len(groups))):
                yield take(batch, groups[some].flatten())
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
        """Samples one completion for each prompt, from the same random numbers every time."""
        graded = []
        for _, some in in_chunks(examples):
            graded += self._roll_out(some, held_out_seeds(self.job, some))
        return HeldOut(examples, grades=_grades(graded))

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

    def _roll_out(self, examples: Examples, seeds: list[Seed]) -> list[GradedCompletion]:
        """Samples and grades a completion for each example. Each rank does its share, except that
        the ranks of a sharded model all sample every row."""
        job, rows = self.job, list(range(len(examples)))
        own = job.ranks.share(rows)
        sampled = rows if job.is_sharded else own
        prompts = [example["input_ids"][0] for example in examples]
        found = self.learner.sample(
            [prompts[row] for row in sampled],
            [seeds[row] for row in sampled],
            self._sampling,
            at_once=job.plan.sampled_at_once,
            notify=self._notify,
        )
        completions = dict(zip(sampled, found, strict=True))
        answers = [
            as_answer(examples[row], completions[row], self._sampling, self._conversations)
            for row in own
        ]
        grades = self._graders.grade(answers)
        graded = []
        for at, (row, answer) in enumerate(zip(own, answers, strict=True)):
            shown = Rollout(
                prompt=shortened(answer.messages[-1]["content"]),
                completion=shortened(answer.completion),
                reward=grades.rewards[at],
                scores={label: scores[at] for label, scores in grades.scores.items()},
            )
            graded.append(GradedCompletion(prompts[row], completions[row], shown))
        return job.ranks.gather(graded)

    def _batch_of(self, graded: list[GradedCompletion]) -> Batch:
        """Returns a batch that trains exactly the sampled ids. Nothing is tokenised again."""
        batch = self.collate(
            [
                {
                    "input_ids": [one.prompt + one.completion.ids],
                    "trained": [[False] * len(one.prompt) + [True] * len(one.completion.ids)],
                }
                for one in graded
            ]
        )
        sampled = torch.zeros(batch["input_ids"].shape)
        sampled[trained_mask(batch)] = torch.tensor(
            [log_prob for one in graded for log_prob in one.completion.log_probs]
        )
        return batch | {
            "sampled": sampled,
            "reward": torch.tensor([one.shown.reward for one in graded]),
            "finished": torch.tensor([one.completion.finished for one in graded]),
        }

    def _record_rollouts(self, graded: list[GradedCompletion], batch: Batch) -> None:
        """Adds the step's metrics of its completions, and picks the samples to show."""
        is_flat = has_no_variance(self.compared_rewards(batch))
        self._has_seen_signal |= not bool(is_flat.all())
        rewards = grade_means("reward", _grades(graded))
        self.learner.metrics.update(
            {name: torch.from_numpy(values) for name, values in rewards.items()}
            | {
                "entropy": torch.tensor([e for one in graded for e in one.completion.entropies]),
                "reward_std": batch["reward"].std(correction=0),
                "flat_group_share": is_flat,
                "completion_tokens": trained_mask(batch).sum(dim=1),
                "finished_share": batch["finished"],
            }
        )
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


def _grades(graded: list[GradedCompletion]) -> Grades:
    shown = [one.shown for one in graded]
    scores = {label: [one.scores[label] for one in shown] for label in shown[0].scores}
    return Grades([one.reward for one in shown], scores)
