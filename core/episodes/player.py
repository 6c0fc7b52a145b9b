"""Plays a job's episodes with a model: in training, on held-out rows and for the report."""

from typing import Any, Self

import numpy as np

from core.data.transcript import EpisodeFormat
from core.engine.batches import Examples
from core.engine.ranks import Ranks
from core.engine.sampler import SamplerLimits, Seed
from core.engine.turn_sampler import TurnSampler
from core.episodes.calls import EnvironmentCalls
from core.episodes.connections import connect
from core.episodes.episode import Episode, PlayedEpisode, Rules
from core.episodes.schedule import EpisodeSchedule
from core.learner import Learner
from core.protocol.tasks import Reporter
from core.workspace.calling import failing_together
from core.workspace.completions import sampler_notices, sampling_of
from core.workspace.job import Job

_ALONE = Ranks()


class EpisodePlayer:
    """A plug-in's process ends when the player is closed or dropped."""

    def __init__(self, job: Job, report: Reporter) -> None:
        spec, planned = job.spec, job.plan.environment
        assert spec.environment and planned
        self._job, self._notify = job, sampler_notices(report)
        self._rules = Rules(
            spec.environment,
            EpisodeFormat(job.tokenizer, job.plan.vocabulary, planned.planned_at),
            sampling_of(job),
            planned.tools,
            spec.tokens_after_prompt,
            spec.training.max_length,
        )
        self._connection = connect(job, report)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def play(
        self, model: Any, examples: Examples, seeds: list[Seed], at_once: int, prefill_tokens: int
    ) -> list[PlayedEpisode]:
        """Returns an episode for each example, in a process that has no other ranks."""
        return self._play(
            model, self._episodes(examples, seeds, 1), at_once, prefill_tokens, _ALONE
        )

    def play_share(
        self, learner: Learner, examples: Examples, seeds: list[Seed], group_size: int = 1
    ) -> list[PlayedEpisode]:
        """Returns this rank's share of the episodes. All ranks call it.

        Each `group_size` examples in a row are the same, and their environments get one seed.
        """
        job, episodes = self._job, self._episodes(examples, seeds, group_size)
        sizes = (job.plan.sampled_at_once or 1, learner.settings.micro_batch_tokens)
        model = learner.model.eval()
        passes = learner.passes
        with failing_together(job.ranks), passes.autocast(), passes.path.sampling(model):
            if job.is_sharded:
                return job.ranks.share(self._play(model, episodes, *sizes, job.ranks))
            return self._play(model, job.ranks.share(episodes), *sizes, _ALONE)

    def _episodes(self, examples: Examples, seeds: list[Seed], group_size: int) -> list[Episode]:
        episodes = []
        for number, (example, seed) in enumerate(zip(examples, seeds, strict=True)):
            of_group = np.random.SeedSequence(seeds[number - number % group_size])
            environment_seed = int(of_group.generate_state(1)[0])
            episodes.append(Episode(number, example, seed, environment_seed, self._rules))
        return episodes

    def _play(
        self,
        model: Any,
        episodes: list[Episode],
        at_once: int,
        prefill_tokens: int,
        lockstep: Ranks,
    ) -> list[PlayedEpisode]:
        if not episodes:
            return []
        at_once, longest = min(at_once, len(episodes)), max(each.longest for each in episodes)
        limits = SamplerLimits(at_once, longest, max(prefill_tokens, 1))
        sampling, asked = self._rules.sampling, self._rules.environment.repeatable
        sampler = TurnSampler(model, sampling, limits, lockstep.of_the_first, self._notify)
        is_repeatable = self._job.device == "cpu" if asked == "auto" else asked
        calls = EnvironmentCalls(self._job.spec, self._connection, lockstep)
        try:
            EpisodeSchedule(
                episodes, sampler, calls, at_once, is_repeatable=is_repeatable or lockstep.count > 1
            ).run()
        finally:
            calls.close_all()
        calls.wait_until_closed()
        return [episode.played() for episode in episodes]
