"""Rollouts with an environment: a whole episode for each prompt."""

from typing import get_args

from core.algorithms.rollouts import GradedRollout, Rollouts, as_shown
from core.engine.batches import Examples
from core.engine.sampler import Seed
from core.episodes.episode import PlayedEpisode
from core.episodes.player import EpisodePlayer
from core.episodes.rewards import with_environment
from core.learner import Learner
from core.protocol.tasks import EpisodeTurn, Note, Reporter, Rollout
from core.spec.environment import Ending
from core.workspace.job import Job
from core.workspace.shown import shortened

LIMITS = [ending for ending in get_args(Ending) if ending != "done"]


class EpisodeRollouts(Rollouts):
    """Plays an episode for each prompt, and grades it."""

    def __init__(self, job: Job, learner: Learner, report: Reporter) -> None:
        super().__init__(job, learner, report)
        self._player = EpisodePlayer(job, report)
        self._warned: set[str] = set()

    def roll_out(
        self, examples: Examples, seeds: list[Seed], group_size: int
    ) -> list[GradedRollout]:
        played = self._player.play_share(self._learner, examples, seeds, group_size)
        answers = [episode.answer for episode in played]
        grades = with_environment(
            self._job.spec.environment, self._grade(answers, group_size), answers
        )
        pairs = zip(played, as_shown(answers, grades), strict=True)
        graded = self._job.ranks.gather([_graded(episode, shown) for episode, shown in pairs])
        self._warn_of_faults(graded)
        return graded

    def _warn_of_faults(self, graded: list[GradedRollout]) -> None:
        """Warns, once each, of tools that never work and of episodes that run out of time."""
        errors = [error for one in graded for error in one.metrics["tool_error_share"]]
        results = [t.content for one in graded for t in one.shown.turns if t.role == "tool"]
        if results and errors and all(errors):
            self._warn(
                "tools_failed",
                f"All {len(errors)} tool calls of a step failed. Read the job's samples to see "
                f"whether the model or the tool is at fault. One result was: {results[0][:300]}",
            )
        if late := sum(one.shown.ending == "max_seconds" for one in graded):
            self._warn(
                "episodes_timed_out",
                f"{late} of {len(graded)} episodes ran out of time, and were graded as they stood. "
                "Make the environment quicker, or raise algorithm.environment.max_seconds.",
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._report(Note(type=kind, level="warn", message=message))


def _graded(episode: PlayedEpisode, shown: Rollout) -> GradedRollout:
    answer = episode.answer
    turns = [
        EpisodeTurn(
            role=turn["role"],
            content=shortened(turn.get("completion", turn["content"])),
            name=turn.get("name") and shortened(turn["name"]),
        )
        for turn in answer.turns
    ]
    metrics: dict[str, list[float]] = {
        "turns": [sum(turn.role == "assistant" for turn in turns)],
        "tool_calls": [len(episode.tool_errors)],
        "tool_error_share": list(episode.tool_errors),
        **{f"limit_share/{limit}": [answer.ending == limit] for limit in LIMITS},
    }
    example = {
        "input_ids": [sequence.ids for sequence in episode.sequences],
        "trained": [sequence.trained for sequence in episode.sequences],
    }
    shown = shown.model_copy(update={"turns": turns, "ending": answer.ending})
    return GradedRollout(
        example, episode.log_probs, episode.entropies, answer.finished, shown, metrics
    )
