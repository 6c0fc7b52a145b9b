"""One episode: its messages, its tokens, its rewards, and the limits that end it."""

import json
from dataclasses import dataclass, replace
from typing import Any, cast

from core.data.example import Message
from core.data.template import RowError
from core.data.tokens import Sequence
from core.data.transcript import EpisodeFormat, ModelTurn, Transcript
from core.engine.sampler import Completion, SampleRequest, Sampling, Seed
from core.engine.turn_sampler import TurnRequest
from core.episodes.messages import opening_messages, replies_to
from core.graders import Answer
from core.spec.environment import Ending, EnvironmentSpec


@dataclass(frozen=True)
class Rules:
    """What all of a job's episodes have in common."""

    environment: EnvironmentSpec
    episode_format: EpisodeFormat
    sampling: Sampling
    tools: list[dict[str, Any]]  # for a row that lists none
    tokens_after_prompt: int  # the most that an episode adds to its row's prompt
    max_length: int


@dataclass(frozen=True)
class PlayedEpisode:
    answer: Answer  # what graders read
    sequences: list[Sequence]
    log_probs: list[float]  # of the trained tokens, in order
    entropies: list[float]
    tool_errors: list[bool]  # for each tool call, whether it was unreadable or failed


class Episode:
    """An episode in progress. It never calls the environment itself.

    `call` is the method and the payload of the call whose result it waits for. Once that result
    has been given to `take_result`, the episode has either ended or is ready for `next_turn`.
    """

    def __init__(
        self, number: int, example: dict[str, Any], seed: Seed, environment_seed: int, rules: Rules
    ) -> None:
        self.number, self._seed, self._rules = number, seed, rules
        row = Answer(**json.loads(example["about"]))
        self.row = replace(row, tools=row.tools or rules.tools)
        self._transcript = Transcript(rules.episode_format, row.messages, self.row.tools)
        longest = len(self._transcript.prompt) + rules.tokens_after_prompt
        self.longest = min(longest, rules.max_length)
        self.seconds_left = rules.environment.max_seconds
        self.ending: Ending | None = None
        self.is_open = False  # the environment holds an instance for it, which must be closed
        self.call: tuple[str, dict[str, Any]] = ("reset", {"seed": environment_seed})
        self._completions: list[Completion] = []
        self._turns: list[dict[str, Any]] = []
        self._tool_errors: list[bool] = []
        self._reward: float | None = None

    def take_result(self, result: dict[str, Any]) -> None:
        """Takes the environment's result for `call`."""
        self.seconds_left -= result["seconds"]
        self.is_open = result["is_open"]
        if self.call[0] == "reset":
            self._begin(result)
        elif result["timed_out"]:
            self.ending = "max_seconds"
        else:
            self._tool_errors += result["tool_errors"]
            if self._reward is not None:
                self._reward += result["reward"]
            replies = replies_to(self._transcript.turns[-1].message, result["observation"])
            too_long: Ending | None = "max_tokens" if result["is_too_long"] else None
            self._go_on(replies, "done" if result["done"] else too_long)

    def next_turn(self) -> TurnRequest:
        transcript = self._transcript
        prompt, seed = transcript.prompt, (*self._seed, len(self._completions))
        # Most templates drop a prompt's reasoning block only after a user's message, which a list
        # of tools never sends.
        is_class = self._reward is not None
        may_be_dropped = is_class or len(transcript.sequences) > 1
        kept = transcript.length_before_thinking() if may_be_dropped else len(prompt)
        request = SampleRequest(prompt, seed, self.longest - len(prompt))
        return TurnRequest(self.number, request, kept)

    def take_completion(self, completion: Completion) -> bool:
        """Adds the model's turn. Returns whether the episode now waits for the result of `call`."""
        sampling = self._rules.sampling
        text = sampling.text_of(completion.ids)
        turn = self._transcript.add_completion(completion.ids, text)
        self._completions.append(completion)
        message = {**turn.message, "completion": turn.opening + text}
        self._turns.append(message)
        if not completion.finished:
            is_long = len(completion.ids) == sampling.max_new_tokens
            self.ending = "max_new_tokens" if is_long else "max_tokens"
        elif turn.has_broken_call:
            self._tool_errors.append(True)
            self._go_on([self._complaint()], None)
        else:
            self.call = ("step", {"message": message})
            return True
        return False

    def played(self) -> PlayedEpisode:
        last: ModelTurn = self._transcript.turns[-1]
        answer = replace(
            self.row,
            completion=self._rules.sampling.text_of(self._completions[-1].ids),
            tokens=sum(len(completion.ids) for completion in self._completions),
            finished=self.ending == "done",
            reply_format=self._rules.episode_format.reply_format,
            opening=last.opening,
            opened_thinking=bool(last.opening),
            episode=self._turns,
            ending=self.ending,
            environment_reward=self._reward,
        )
        return PlayedEpisode(
            answer,
            self._transcript.sequences,
            [value for completion in self._completions for value in completion.log_probs],
            [value for completion in self._completions for value in completion.entropies],
            self._tool_errors,
        )

    def _begin(self, result: dict[str, Any]) -> None:
        messages = opening_messages(self.row.messages, result)
        self._reward = 0.0 if result["gives_rewards"] else None
        if messages != self.row.messages:
            self.row = replace(self.row, messages=messages)
            self._transcript = Transcript(self._rules.episode_format, messages, self.row.tools)
        check_leaves_room(self._transcript, self.longest)

    def _go_on(self, replies: list[Message], ending: Ending | None) -> None:
        """Adds the environment's messages, and ends the episode with `ending` or at a limit."""
        self._turns += cast(list[dict[str, Any]], replies)
        if ending:
            self.ending = ending
        elif len(self._completions) >= self._rules.environment.max_turns:
            self.ending = "max_turns"
        elif self.seconds_left <= 0:
            self.ending = "max_seconds"
        else:
            self._transcript.add_replies(replies)
            if len(self._transcript.prompt) >= self.longest:
                self.ending = "max_tokens"

    def _complaint(self) -> Message:
        """Returns the tool result that answers a call which cannot be read."""
        only_one = "" if self._rules.episode_format.takes_several_calls else ", one at a time"
        return {
            "role": "tool",
            "content": f"Error: the tool call cannot be read. Write it again{only_one}.",
            "name": self.row.tools[0]["function"]["name"],
            "tool_call_id": self._transcript.call_id(),
        }


def check_leaves_room(transcript: Transcript, longest: int) -> None:
    """Raises RowError if what `reset` added to the prompt leaves the model no token."""
    if len(transcript.prompt) >= longest:
        raise RowError(
            f"After `reset`, the prompt has {len(transcript.prompt)} tokens, and the whole episode "
            f"may have {longest}. Raise algorithm.environment.max_tokens."
        )
