"""Grades the report's prompts during training, for a job that keeps its best checkpoint by that.

The random numbers depend only on each prompt's line, so measuring changes nothing in training, and
a resumed job measures what an undisturbed one would.
"""

import numpy as np

from core.algorithms.base import in_chunks
from core.algorithms.measures import Measures, grade_means
from core.data.measured import PROMPTS, read_measured
from core.engine.batches import Examples
from core.episodes.player import EpisodePlayer
from core.graders import Answer
from core.graders.automatic import compare
from core.learner import Learner
from core.protocol.tasks import Reporter
from core.workspace.calling import failing_together
from core.workspace.completions import (
    as_answer,
    conversations_of,
    grader_set,
    held_out_seeds,
    prompt_images,
    sampler_notices,
    sampling_of,
)
from core.workspace.job import Job

Scores = dict[str, float]


def grade_held_out(job: Job, learner: Learner, report: Reporter) -> tuple[Measures, np.ndarray]:
    """Returns each completion's scores, and its row in the data. All ranks call it."""
    prompts, scores = read_measured(job.task.prepared / PROMPTS), []
    for _, some in in_chunks(prompts.examples):
        answers = _own_answers(job, learner, some, report)
        with failing_together(job.ranks):
            own = _score(job, answers, report) if answers else []
        scores += job.ranks.gather(own)
    judged = [at for at, each in enumerate(scores) if each]
    means = {name: np.array([scores[at][name] for at in judged]) for name in scores[judged[0]]}
    return Measures(means=means), prompts.rows[judged]


def _own_answers(job: Job, learner: Learner, prompts: Examples, report: Reporter) -> list[Answer]:
    """Returns this rank's share of the completions. The ranks of a sharded model sample all."""
    if job.spec.environment:
        with EpisodePlayer(job, report) as player:
            played = player.play_share(learner, prompts, held_out_seeds(job, prompts))
        return [episode.answer for episode in played]
    sampled = prompts if job.is_sharded else job.ranks.share(prompts)
    sampling, conversations = sampling_of(job), conversations_of(job)
    completions = learner.sample(
        [prompt["input_ids"][0] for prompt in sampled],
        held_out_seeds(job, sampled),
        sampling,
        at_once=job.plan.sampled_at_once,
        images=prompt_images(job, sampled),
        notify=sampler_notices(report),
    )
    pairs = list(zip(sampled, completions, strict=True))
    own = job.ranks.share(pairs) if job.is_sharded else pairs
    return [as_answer(prompt, completion, sampling, conversations) for prompt, completion in own]


def _score(job: Job, answers: list[Answer], report: Reporter) -> list[Scores]:
    """Returns each completion's scores, which are empty if its row has no reference."""
    planned, graders = job.plan.evaluation, job.spec.evaluation.graders
    assert planned
    if kind := planned.completion_kind:
        return [match.scores if (match := compare(kind, each)) else {} for each in answers]
    with grader_set(job, graders, planned.reward_models, report, "evaluation.graders") as running:
        means = grade_means("grade", running.grade(answers))
    return [{name: float(means[name][at]) for name in means} for at in range(len(answers))]
