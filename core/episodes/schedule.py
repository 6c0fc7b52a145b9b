"""Decides when each episode samples, so that the model writes while others wait for their tools.

Every turn has its own random numbers. But rounding depends on the rows that share a forward pass,
and can change a sampled token. So there are two schedules:

- In the quick one, an episode's next turn starts as soon as its result is there.
- In the repeatable one, the episodes are split into two lanes that never share a pass. A lane's
  turns start together, once all its results are there. Meanwhile the other lane samples.
"""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field

from core.engine.turn_sampler import TurnSampler
from core.episodes.calls import EnvironmentCalls
from core.episodes.episode import Episode


@dataclass(eq=False)
class _Lane:
    unstarted: deque[Episode]
    room: int  # how many more of its episodes may be open
    # Episodes between two turns, with whether each waits for the environment.
    paused: dict[Episode, bool] = field(default_factory=dict)


class EpisodeSchedule:
    """Plays episodes to their ends, with at most `at_once` of them open."""

    def __init__(
        self,
        episodes: list[Episode],
        sampler: TurnSampler,
        calls: EnvironmentCalls,
        at_once: int,
        *,
        is_repeatable: bool,
    ) -> None:
        self._sampler, self._calls, self._is_repeatable = sampler, calls, is_repeatable
        self._episodes = {episode.number: episode for episode in episodes}
        self._lanes = [_Lane(deque(episodes), at_once)]
        if is_repeatable and min(at_once, len(episodes)) > 1:
            half = len(episodes) // 2
            self._lanes = [
                _Lane(deque(episodes[:half]), at_once // 2),
                _Lane(deque(episodes[half:]), at_once - at_once // 2),
            ]
        self._lane_of = {episode: lane for lane in self._lanes for episode in lane.unstarted}

    def run(self) -> None:
        for lane in self._lanes:
            self._open_more(lane)
        while not self._sampler.is_idle or any(lane.paused for lane in self._lanes):
            self._start_turns()
            for number, completion in self._sampler.step():
                episode = self._episodes[number]
                with self._calls.blaming(episode):
                    waits = episode.take_completion(completion)
                self._pause(episode, waits=waits)

    def _start_turns(self) -> None:
        """Starts the turns that may start now. If there is nothing to sample, it waits for one."""
        if self._is_repeatable and not self._sampler.is_idle:
            return
        while not (ready := self._ready()) and self._sampler.is_idle:
            paused = (episode for lane in self._lanes for episode in lane.paused)
            wait(self._calls.unfinished(paused), return_when=FIRST_COMPLETED)
        if not ready:
            return
        lane = self._lane_of[ready[0]]
        answered = [episode for episode in ready if lane.paused.pop(episode)]
        for episode, result in zip(answered, self._calls.results(answered), strict=True):
            with self._calls.blaming(episode):
                episode.take_result(result)
        self._close(episode for episode in ready if episode.ending)
        self._sampler.start([episode.next_turn() for episode in ready if not episode.ending])

    def _ready(self) -> list[Episode]:
        """Returns the paused episodes that go on next. They are all in one lane."""
        if not self._is_repeatable:
            [lane] = self._lanes
            return [episode for episode in lane.paused if not self._calls.unfinished([episode])]
        for lane in self._lanes:
            if lane.paused and not self._calls.unfinished(lane.paused):
                self._lanes.sort(key=lambda each: each is lane)  # so that the lanes take turns
                return list(lane.paused)
        return []

    def _pause(self, episode: Episode, *, waits: bool) -> None:
        if episode.ending:
            self._close([episode])
            return
        self._lane_of[episode].paused[episode] = waits
        if waits:
            self._calls.send(episode)

    def _close(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self._sampler.close(episode.number)
            self._calls.close(episode)
            lane = self._lane_of[episode]
            lane.room += 1
            self._open_more(lane)

    def _open_more(self, lane: _Lane) -> None:
        while lane.room and lane.unstarted:
            lane.room -= 1
            self._pause(lane.unstarted.popleft(), waits=True)
