"""Rollouts: what online RL samples and grades for each prompt. Here that is one completion."""

from dataclasses import dataclass, field
from typing import Any

from core.engine.batches import Examples
from core.engine.sampler import Seed
from core.graders import Answer, Grades
from core.learner import Learner
from core.protocol.tasks import Reporter, Rollout
from core.workspace.calling import failing_together
from core.workspace.completions import (
    as_answer,
    conversations_of,
    grader_set,
    prompt_images,
    sampler_notices,
    sampling_of,
)
from core.workspace.job import Job
from core.workspace.shown import shortened


@dataclass(frozen=True)
class GradedRollout:
    example: dict[str, Any]  # its sequences, as `collate` takes them, with the ids as sampled
    log_probs: list[float]  # the sampler's, for each trained token
    entropies: list[float]
    finished: bool
    shown: Rollout
    metrics: dict[str, list[float]] = field(default_factory=dict)  # values whose mean is reported


class Rollouts:
    """Samples one completion for each prompt, and grades it."""

    def __init__(self, job: Job, learner: Learner, report: Reporter) -> None:
        assert job.spec.sampling
        self._job, self._learner, self._report = job, learner, report
        self._graders = grader_set(job, job.spec.sampling.graders, job.plan.reward_models, report)
        self._sampling, self._conversations = sampling_of(job), conversations_of(job)

    def roll_out(
        self, examples: Examples, seeds: list[Seed], group_size: int
    ) -> list[GradedRollout]:
        """Returns a rollout for each example, on every rank. Each `group_size` in a row are equal.

        Each rank does its share, except that the ranks of a sharded model all sample every row.
        """
        job, rows = self._job, list(range(len(examples)))
        own = job.ranks.share(rows)
        sampled = rows if job.is_sharded else own
        found = self._learner.sample(
            [examples[row]["input_ids"][0] for row in sampled],
            [seeds[row] for row in sampled],
            self._sampling,
            at_once=job.plan.sampled_at_once,
            notify=sampler_notices(self._report),
            images=prompt_images(job, [examples[row] for row in sampled]),
        )
        completions = dict(zip(sampled, found, strict=True))
        answers = [
            as_answer(examples[row], completions[row], self._sampling, self._conversations)
            for row in own
        ]
        graded = []
        for row, shown in zip(
            own, as_shown(answers, self._grade(answers, group_size)), strict=True
        ):
            prompt, new = examples[row]["input_ids"][0], completions[row]
            example = {
                "input_ids": [prompt + new.ids],
                "trained": [[False] * len(prompt) + [True] * len(new.ids)],
                "images": examples[row].get("images"),
            }
            graded.append(GradedRollout(example, new.log_probs, new.entropies, new.finished, shown))
        return job.ranks.gather(graded)

    def _grade(self, answers: list[Answer], group_size: int) -> Grades:
        """Grades this rank's completions. For a judge that ranks, groups are first made whole."""
        ranks = self._job.ranks
        if ranks.count == 1 or group_size == 1 or not self._graders.ranks_groups:
            with failing_together(ranks):
                return self._graders.grade(answers, group_size)
        counts, every = ranks.gather([len(answers)]), ranks.gather(answers)
        starts = ranks.share([*range(0, len(every), group_size)])
        groups = [answer for start in starts for answer in every[start : start + group_size]]
        with failing_together(ranks):
            grades = self._graders.grade(groups, group_size)
        own = slice(sum(counts[: ranks.rank]), sum(counts[: ranks.rank + 1]))
        scores = {label: ranks.gather(some)[own] for label, some in grades.scores.items()}
        return Grades(ranks.gather(grades.rewards)[own], scores)


def as_shown(answers: list[Answer], grades: Grades) -> list[Rollout]:
    return [
        Rollout(
            prompt=shortened(answer.messages[-1]["content"]),
            completion=shortened(answer.completion),
            reward=grades.rewards[at],
            scores={label: scores[at] for label, scores in grades.scores.items()},
        )
        for at, answer in enumerate(answers)
    ]


def grades_of(graded: list[GradedRollout]) -> Grades:
    shown = [one.shown for one in graded]
    scores = {label: [one.scores[label] for one in shown] for label in shown[0].scores}
    return Grades([one.reward for one in shown], scores)
