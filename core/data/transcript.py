"""An episode's tokens: the ids that the model sampled, with the chat template's text between them.

A completion is never tokenised again. To find what goes around it, the conversation is rendered
with a short stand-in for each completion. The text between the stand-ins is tokenised, and the
sampled ids take their places.

So each turn's prompt is what inference would see. Where a template drops earlier thinking, the ids
of that thinking are dropped too. That prompt no longer continues the one before it, and starts a
new sequence, which shares its beginning with the earlier ones.
"""

from bisect import bisect_left
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import regex
from transformers import PreTrainedTokenizerBase

from core.data.chat import ChatFormat
from core.data.dialect import ASK, CONTENT, REASONING, TOOLS, Dialect, Tools, probe_calls
from core.data.example import Message, ToolCall
from core.data.replies.probing import read_reply_format
from core.data.template import RowError, bad_template
from core.data.tokens import Sequence, tokenize
from core.spec.vocabulary import Vocabulary

_PROMPT_ENDING = 200  # tokens; enough to hold any marker that opens reasoning
_DATE = regex.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def _with_date(tokenizer: PreTrainedTokenizerBase, now: datetime) -> dict[str, Any]:
    """Returns the arguments with which a template that writes the date writes that of `now`."""
    template = tokenizer.get_chat_template(tools=TOOLS)
    fixed = _DATE.sub(lambda call: repr(now.strftime(call[2])), template)
    return {} if fixed == template else {"chat_template": fixed}


class EpisodeFormat:
    """A job's tokenizer and chat template, as all its episodes use them.

    A template that writes the date gets `now`.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, now: datetime
    ) -> None:
        self._tokenizer, self.vocabulary = tokenizer, vocabulary
        self.chat = ChatFormat(tokenizer, vocabulary, _with_date(tokenizer, now))
        self.reply_format = read_reply_format(self.chat)
        two_calls = Dialect(tokenizer).probe([ASK, probe_calls({"a": 1}, {"a": CONTENT})], TOOLS)
        self.takes_several_calls = CONTENT in two_calls

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    def encode(self, text: str, *, is_first: bool) -> list[int]:
        """Tokenises the template's text. Some tokenizers add a space at the start of a text, so a
        later part is tokenised after an end-of-turn token."""
        before = "" if is_first else self.vocabulary.terminator
        anchor, ids = tokenize(self._tokenizer, [before, before + text])
        if (highest := max(ids, default=0)) >= self.vocabulary.embedding_rows:
            token = self._tokenizer.convert_ids_to_tokens(highest)
            raise RowError(f"It holds the token {token}, which the model has no embedding for.")
        return ids[len(anchor) :]


@dataclass(frozen=True)
class ModelTurn:
    """One completion, and what can be read from it."""

    ids: list[int]  # as sampled, without the stop token
    stop_ids: list[int]  # the stop token, if the model wrote one
    opening: str  # the marker with which the prompt opened the reasoning
    message: Message
    has_reasoning: bool  # true of an empty block too
    has_broken_call: bool  # it begins a tool call that cannot be read


@dataclass(frozen=True)
class _StandIn:
    """The text that stands for a turn in the rendered conversation."""

    turn: ModelTurn
    whole: str  # without the stop token
    after_thinking: str
    stop: str


class Transcript:
    """One episode's tokens. Calls to `add_completion` and `add_replies` alternate.

    `prompt` holds the ids that the next completion follows, and `sequences` what is trained.
    """

    def __init__(self, episode_format: EpisodeFormat, messages: list[Message], tools: Tools):
        self._format, self._chat, self._tools = episode_format, episode_format.chat, tools
        self._rendered = self._chat.checked(messages, tools)  # the messages, with stand-ins
        self._stand_ins: list[_StandIn] = []
        self._encoded: dict[tuple[str, bool], list[int]] = {}
        self._calls = sum(len(message.get("tool_calls", ())) for message in messages)
        self.sequences: list[Sequence] = []
        self.turns: list[ModelTurn] = []
        self.prompt = self._next_prompt()

    def add_completion(self, ids: list[int], text: str) -> ModelTurn:
        """Adds what the model sampled after `prompt`. `text` is that without its stop token."""
        last = self.sequences[-1] if self.sequences else None
        if last is None or self.prompt[: len(last.ids)] != last.ids:
            self.sequences.append(last := Sequence())
        last.extend(self.prompt[len(last.ids) :], trained=False)
        last.extend(ids, trained=True)
        self.turns.append(self._read(ids, text))
        return self.turns[-1]

    def add_example(self, message: Message) -> ModelTurn:
        """Adds a made-up completion, as the template writes it. This is for the plan's preview."""
        written = self._chat.turn([*self._rendered, message], self._tools)
        ids = self._format.encode(written.reply, is_first=False)
        return self.add_completion(ids, written.reply.removesuffix(written.stop))

    def add_replies(self, replies: list[Message]) -> None:
        """Adds the environment's messages after the last completion, and makes the next prompt."""
        turn, number = self.turns[-1], len(self.turns)
        stand_in = _stand_in_message(turn, replies, number)
        if self._closes_thinking():  # any reasoning was then a part of the text
            stand_in.pop("reasoning_content", None)
        written = self._chat.turn([*self._rendered, stand_in], self._tools)
        whole = written.reply.removesuffix(written.stop)
        rest = self._after_thinking(turn.opening, whole)
        self._stand_ins.append(_StandIn(turn, whole, rest, written.stop))
        self._rendered += [stand_in, *replies]
        self.prompt = self._next_prompt()

    def call_id(self) -> str:
        """Returns an id for the episode's next tool call. Mistral's templates need 9 characters."""
        self._calls += 1
        return f"call{self._calls:05d}"

    def length_before_thinking(self) -> int:
        """Returns how many of the prompt's ids come before a reasoning block at its end."""
        if (thinking := self._chat.thinking) is None:
            return len(self.prompt)
        ending = self._ending()
        block = ending[len(thinking.split_prompt(ending)[0]) :]
        return len(self.prompt) - len(self._ids_ending_with(self.prompt[-_PROMPT_ENDING:], block))

    def _read(self, ids: list[int], text: str) -> ModelTurn:
        reply_format = self._format.reply_format
        opening = reply_format.opening_in(self._ending())
        reply = reply_format.split(opening + text, self._tools or None)
        is_refused = len(reply.calls) > 1 and not self._format.takes_several_calls
        if is_refused:
            reply = reply_format.split(opening + text, None)
        message: Message = {"role": "assistant", "content": reply.content.strip()}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [
                {"type": "function", "id": self.call_id(), "function": call} for call in reply.calls
            ]
        is_broken = not reply.calls and self._begins_call(reply.content)
        end = len(ids) - (ids[-1] in self._format.vocabulary.stop_ids)
        has_reasoning = reply.reasoning is not None
        return ModelTurn(ids[:end], ids[end:], opening, message, has_reasoning, is_broken)

    def _begins_call(self, text: str) -> bool:
        """Whether the text holds the beginning of a tool call.

        Llama's calls are bare JSON, as an answer may be, so there it must also name a tool.
        """
        if not self._tools:
            return False
        is_bare_call = text.lstrip().startswith("{") and any(
            f'"{tool["function"]["name"]}"' in text for tool in self._tools
        )
        return any(
            regex.search(each.opening, text) if each.opening else is_bare_call
            for each in self._format.reply_format.calls
        )

    def _next_prompt(self) -> list[int]:
        text = self._chat.text(self._rendered, self._tools, prompt=True)
        ids: list[int] = []
        for stand_in in self._stand_ins:
            turn = stand_in.turn
            keeps_thinking = stand_in.whole in text
            before, found, text = text.partition(
                stand_in.whole if keeps_thinking else stand_in.after_thinking
            )
            if not found:
                raise bad_template("writes a turn differently once other turns follow it")
            ids += self._encode(before, is_first=not ids)
            ids += turn.ids if keeps_thinking else self._without_thinking(turn)
            # gpt-oss's template ends an earlier turn with another token than the model does.
            if turn.stop_ids and text.startswith(stand_in.stop):
                ids, text = ids + turn.stop_ids, text.removeprefix(stand_in.stop)
        return ids + self._encode(text, is_first=not ids)

    def _without_thinking(self, turn: ModelTurn) -> list[int]:
        """Returns the sampled ids that follow the turn's reasoning."""
        if not turn.has_reasoning:
            return turn.ids
        rest = self._after_thinking(turn.opening, self._format.decode(turn.ids))
        return self._ids_ending_with(turn.ids, rest)

    def _ids_ending_with(self, ids: list[int], text: str) -> list[int]:
        """Returns the fewest final ids whose text ends with `text`."""

        def is_enough(count: int) -> bool:
            return self._format.decode(ids[len(ids) - count :]).endswith(text)

        return ids[len(ids) - bisect_left(range(len(ids)), True, key=is_enough) :]

    def _after_thinking(self, opening: str, written: str) -> str:
        """Returns the text that follows a completion's reasoning block, or all if it has none."""
        thinking = self._chat.thinking
        if thinking is None:
            return written
        text = opening + written.removeprefix(self._format.reply_format.header)
        reasoning, rest = thinking.split(text)
        if reasoning is None:
            return written
        with_white_space = text.partition(thinking.closing)[2]  # which `split` drops
        return with_white_space if with_white_space.lstrip() == rest else rest

    def _closes_thinking(self) -> bool:
        thinking = self._chat.thinking
        return thinking is not None and thinking.split_prompt(self._ending())[1] == "closed"

    def _ending(self) -> str:
        return self._format.decode(self.prompt[-_PROMPT_ENDING:])

    def _encode(self, text: str, *, is_first: bool) -> list[int]:
        if (text, is_first) not in self._encoded:
            self._encoded[text, is_first] = self._format.encode(text, is_first=is_first)
        return self._encoded[text, is_first]


def _stand_in_message(turn: ModelTurn, replies: list[Message], number: int) -> Message:
    """Returns a message like the turn, with marks in place of all that the model wrote.

    It has a call for each tool result in `replies`, since templates take a result's name from it.
    """
    mark = f"{CONTENT}{number}Q"
    arguments: dict[str, Any] = {"mark": mark}
    calls: list[ToolCall] = [
        {
            "type": "function",
            "id": reply["tool_call_id"],
            "function": {"name": reply["name"], "arguments": arguments},
        }
        for reply in replies
        if reply["role"] == "tool"
    ]
    message: Message = {"role": "assistant", "content": "" if calls else mark}
    if calls:
        message["tool_calls"] = calls
    if turn.has_reasoning:
        message["reasoning_content"] = f"{REASONING}{number}Q"
    return message
