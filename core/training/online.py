"""What GRPO, RLOO and PPO share: a step samples answers, grades them, and learns from them.

A step holds all the updates on its answers, so a checkpoint never falls inside a rollout. Sampling
is seeded by step and row.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from core.data.inference import Conversations
from core.engine.batches import Batch, Examples, take, trained_mask
from core.engine.sampler import (
    HELD_OUT_DRAWS,
    ORDER_DRAWS,
    TRAINING_DRAWS,
    Completion,
    Sampling,
    Seed,
    sample,
)
from core.errors import TuneryError, unsupported
from core.evaluation.answering import as_answer
from core.graders import GraderSet
from core.graders.reward_model import RewardModels
from core.protocol.tasks import Note, Rollout
from core.spec.reinforcement import Online
from core.training.trainer import ManagedTrainer, Measures
from core.workspace.job import Job
from core.workspace.shown import shortened

SHOWN_SAMPLES = 4
MAX_STEPS_WITHOUT_SIGNAL = 50
# Rounding in 16 or 8 bits stays far below this; a cache or a position that is wrong does not.
MAX_SAMPLER_GAP = 0.5


@dataclass(frozen=True)
class Graded:
    prompt: list[int]
    completion: Completion
    shown: Rollout


class OnlineTrainer(ManagedTrainer):
    def __init__(self, job: Job, model: Any, examples: Any, args: Any, **more: Any) -> None:
        super().__init__(job, model, examples, args, **more)
        assert isinstance(job.spec.algorithm, Online)
        self.settings: Any = job.spec.algorithm
        self.has_seen_signal = False
        self._sampling = Sampling(
            max_new_tokens=self.settings.max_new_tokens,
            stop_ids=job.plan.vocabulary.stop_ids,
            decode=lambda ids: job.tokenizer.decode(ids, clean_up_tokenization_spaces=False),
            temperature=self.settings.temperature,
            top_p=self.settings.top_p,
            top_k=self.settings.top_k,
            stop_texts=self.settings.stop,
        )
        self._conversations = Conversations(job.tokenizer, job.plan.vocabulary, None)
        reward_models = RewardModels(
            job.plan.reward_models,
            job.plan.dtype,
            job.device,
            job.spec.training.micro_batch_tokens or 1,
            lambda text: self.report(Note(type="reward_model", level="warn", message=text)),
        )
        self.panel = GraderSet(
            self.settings.graders,
            job.task.access,
            reward_models.score,
            report=lambda note: self.report(note),
        )

    def with_advantages(self, batch: Batch) -> Batch:
        """The batch has `reward`, `finished` and, if `beta` is set, `reference`."""
        raise NotImplementedError

    def compared_rewards(self, batch: Batch) -> torch.Tensor:
        """[groups, answers]: rewards that can teach something only if they differ in a group."""
        return batch["reward"].view(-1, self.settings.group_size)

    def updates(self, examples: Examples) -> Iterator[Batch]:
        seed, size = (
            (self.args.seed, TRAINING_DRAWS, self.state.global_step),
            self.settings.group_size,
        )
        rows = [example for example in examples for _ in range(size)]
        graded = self._answer(rows, [(*seed, row) for row in range(len(rows))])
        batch = self._batch_of(graded)
        if self.settings.beta:
            batch["reference"] = self.reference_log_probs(batch)
        self._observe(graded, batch)
        batch = self.with_advantages(batch)
        groups = torch.arange(len(rows)).view(-1, size)
        shuffle = np.random.default_rng((self.args.seed, ORDER_DRAWS, self.state.global_step))
        self._is_first_update = True
        for _ in range(self.settings.update_epochs):
            parts = self.settings.minibatches
            order = shuffle.permutation(len(groups)) if parts > 1 else np.arange(len(groups))
            for some in np.array_split(order, min(parts, len(groups))):
                yield take(batch, groups[some].flatten())
                self._is_first_update = False

    @property
    def reuses_answers(self) -> bool:
        return self.settings.update_epochs * self.settings.minibatches > 1

    def observe_policy(self, batch: Batch, outputs: Any) -> None:
        """Before a step's first update the policy is the one that sampled."""
        if not self._is_first_update:
            return
        log_probs = outputs.log_probs.detach()
        gap = (log_probs - batch["sampled"][:, 1:]).abs()
        self.tally_tokens("sampler_gap", batch, gap)
        if "reference" in batch:
            log_ratio = batch["reference"][:, 1:] - log_probs
            self.tally_tokens("kl", batch, log_ratio.expm1() - log_ratio)
        gaps = gap[trained_mask(batch)[:, 1:]] * min(self.settings.temperature, 1)
        if self.state.global_step == 0 and len(gaps) >= 8 and gaps.median() > MAX_SAMPLER_GAP:
            raise unsupported(
                "model",
                "This model's probabilities as it samples differ from those that it trains on, so "
                "RL would learn wrongly. Choose another model, or float32 without quantisation.",
            )

    def judge(self, examples: Examples) -> Measures:
        """One answer each, from the same draws before and after."""
        lines = [json.loads(example["about"])["line"] for example in examples]
        graded = self._answer(examples, [(self.args.seed, HELD_OUT_DRAWS, line) for line in lines])
        return _scores(graded)

    def check_progress(self, *, is_last: bool) -> None:
        steps = self.job.plan.steps if is_last else self.state.global_step
        if not self.has_seen_signal and (is_last or steps >= MAX_STEPS_WITHOUT_SIGNAL):
            raise TuneryError(
                f"In {steps} steps the graders never told one answer from another that it is "
                "compared with, so there was nothing to learn. Read the job's samples; then fix "
                "the graders, add one that gives partial credit, raise max_new_tokens or "
                "temperature, or start from an SFT job.",
                code="nothing_trained",
                param="algorithm.graders",
            )

    def algorithm_state(self) -> dict[str, Any]:
        return {"has_seen_signal": self.has_seen_signal}

    def restore(self, state: dict[str, Any]) -> None:
        self.has_seen_signal = state["has_seen_signal"]

    def _answer(self, examples: Examples, seeds: list[Seed]) -> list[Graded]:
        """Each rank grades its share. A sharded model must sample on every rank at once."""
        ranks, rows = self.job.ranks, list(range(len(examples)))
        own = ranks.share(rows)
        sampled = rows if self.job.is_sharded else own
        prompts = [example["input_ids"][0] for example in examples]
        found = self._sample([prompts[row] for row in sampled], [seeds[row] for row in sampled])
        completions = dict(zip(sampled, found, strict=True))
        answers = [
            as_answer(examples[row], completions[row], self._sampling, self._conversations)
            for row in own
        ]
        grades = self.panel.grade(answers)
        graded = []
        for at, (row, answer) in enumerate(zip(own, answers, strict=True)):
            shown = Rollout(
                prompt=shortened(answer.messages[-1]["content"]),
                completion=shortened(answer.completion),
                reward=grades.rewards[at],
                scores={label: scores[at] for label, scores in grades.scores.items()},
            )
            graded.append(Graded(prompts[row], completions[row], shown))
        return ranks.gather(graded)

    def _sample(self, prompts: list[list[int]], seeds: list[Seed]) -> list[Completion]:
        self.model.eval()
        at_once, budget = self.job.plan.sampled_at_once, self.job.spec.training.micro_batch_tokens
        assert at_once and budget
        agree = self.job.ranks.of_the_first if self.job.is_sharded else lambda tokens: tokens
        completions = []
        for first in range(0, len(prompts), at_once):
            some = slice(first, first + at_once)
            with self.accelerator.autocast(), self.passes.path.sampling(self.model):
                completions += sample(
                    self.model, prompts[some], seeds[some], self._sampling, budget, agree
                )
        return completions

    def _batch_of(self, graded: list[Graded]) -> Batch:
        """The sampled ids are the trained ids."""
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

    def _observe(self, graded: list[Graded], batch: Batch) -> None:
        is_flat = has_no_variance(self.compared_rewards(batch))
        self.has_seen_signal |= not bool(is_flat.all())
        measures = _scores(graded) | {
            "entropy": torch.tensor([e for one in graded for e in one.completion.entropies]),
            "reward_std": batch["reward"].std(correction=0),
            "flat_group_share": is_flat,
            "completion_tokens": trained_mask(batch).sum(dim=1),
            "finished_share": batch["finished"],
        }
        for name, values in measures.items():
            self.tallies.add(name, values)
        # The first group's best and worst, with some between: what the step learns from.
        compared = graded[: max(self.settings.group_size, SHOWN_SAMPLES)]
        ranked = sorted((one.shown for one in compared), key=lambda shown: -shown.reward)
        places = np.unique(np.linspace(0, len(ranked) - 1, SHOWN_SAMPLES).round().astype(int))
        self.samples = [ranked[place] for place in places]


def has_no_variance(groups: torch.Tensor) -> torch.Tensor:
    return groups.amax(dim=1) == groups.amin(dim=1)


def _scores(graded: list[Graded]) -> Measures:
    rows = [
        {"reward": one.shown.reward} | {f"reward/{k}": v for k, v in one.shown.scores.items()}
        for one in graded
    ]
    return {
        name: torch.tensor([row[name] for row in rows], dtype=torch.float64) for name in rows[0]
    }
