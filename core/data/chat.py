"""Renders each assistant turn as text: the prompt that inference would see, and the completion.

Templates are not trusted to render a turn the same way twice: reasoning templates rewrite earlier
turns, and others move the system message. So each completion is rendered as the last turn.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, cast

from transformers import PreTrainedTokenizerBase

from core.data.dialect import (
    ASK,
    CALL,
    CONTENT,
    MARK,
    PLAIN_REPLY,
    QUESTION,
    RESULT,
    TOOLS,
    Dialect,
    Tools,
    parts_used,
)
from core.data.example import Message
from core.data.images.marks import texts_between
from core.data.replies.markers import between
from core.data.replies.probing_thinking import read_thinking
from core.data.replies.thinking import THINK_TAGS, Thinking, Thought
from core.data.template import (
    RowError,
    ThinkingIsOff,
    bad_template,
    has_default,
    leading_bos,
    thinking_switches,
)
from core.fixes import propose
from core.spec.vocabulary import Vocabulary


@dataclass(frozen=True)
class Turn:
    prompt: str
    reply: str  # ends with `stop`
    stop: str


class ChatFormat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocabulary: Vocabulary,
        arguments: dict[str, Any] | None = None,
    ) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._dialect = Dialect(tokenizer, arguments)
        writes_bos = (
            "bos_token" in str(tokenizer.chat_template) and leading_bos(tokenizer) is not None
        )
        self._bos = tokenizer.bos_token if writes_bos else None
        added = tokenizer.added_tokens_decoder
        stops = [added[stop].content for stop in vocabulary.stop_ids if stop in added]
        self._stop = re.compile("|".join(map(re.escape, [vocabulary.terminator, *stops])))
        self._kept: set[str] = set()

    @cached_property
    def thinking(self) -> Thinking | None:
        return read_thinking(self._dialect)

    def text(self, messages: list[Message], tools: Tools, *, prompt: bool) -> str:
        """Renders the conversation as `apply_chat_template` does.

        With `prompt`, the text ends where the completion would start.
        """
        messages = self.checked(messages, tools) if prompt else self._cleaned(messages, tools)
        text = self._dialect.render(messages, tools, prompt=prompt)
        check_prompt(text, messages)
        if not prompt:
            last = messages[-1]
            texts = [last.get("reasoning_content", ""), last["content"].rpartition("</think>")[2]]
            _check_holds(text, texts, "reply")
        return text

    def checked(self, messages: list[Message], tools: Tools) -> list[Message]:
        """Returns the messages cleaned for `turn`. Raises if the template would drop any part."""
        messages = self._cleaned(messages, tools)
        if self._dialect.reasoning_key:
            return [self._with_reasoning_apart(message) for message in messages]
        return messages

    def turn(self, messages: list[Message], tools: Tools) -> Turn:
        """Returns the prompt that inference would see, and the last message as its completion."""
        last = self._with_reasoning_apart(messages[-1])
        prompt = self._dialect.render(messages[:-1], tools, prompt=True)
        reply = self._reply(prompt, [*messages[:-1], last], tools)
        if found := self._stop.search(reply):
            reply, stop = reply[: found.end()], found.group()
        else:
            stop = self._stop_after_call if "tool_calls" in last else self._vocabulary.terminator
            reply = reply.rstrip("\n") + stop
        names = [call["function"]["name"] for call in last.get("tool_calls", [])]
        texts = [last.get("reasoning_content", ""), *re.split("</?think>", last["content"])]
        _check_holds(reply, texts + names, "reply")
        return Turn(prompt, reply, stop)

    def _reply(self, prompt: str, messages: list[Message], tools: Tools) -> str:
        reasoning = messages[-1].get("reasoning_content", "")
        stem, thought = self._split_prompt(prompt)
        if reasoning and thought == "closed":
            self._ask_for_thinking(messages, tools)
        whole = self._dialect.render(messages, tools, prompt=False)
        if not whole.startswith(stem):  # the earlier text changes, so mark where it ends
            marked = [*messages[:-2], cast(Message, {**messages[-2], "content": MARK})]
            prompt = self._dialect.render(marked, tools, prompt=True).rpartition(MARK)[2]
            whole = self._dialect.render([*marked, messages[-1]], tools, prompt=False)
            whole, stem = whole.rpartition(MARK)[2], self._split_prompt(prompt)[0]
        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
            stays_open = thought == "open" and not cast(Thinking, self.thinking).is_closed_in(reply)
            is_reasoned = self._dialect.reasoning_key and _holds(reply, reasoning)
            if not stays_open and (is_reasoned or not reasoning):
                return reply
        header = stem if whole.startswith(stem) else self._header_in_history
        if not whole.startswith(header):
            raise RowError(
                f"At inference the chat template opens a reply with {prompt[-40:]!r}, and "
                "where this reply starts in the conversation cannot be found. Set "
                + propose("chat_template", "chatml")
                + "."
            )
        return self._after_thought(whole[len(header) :], reasoning, thought)

    def _after_thought(self, written: str, reasoning: str, thought: Thought) -> str:
        """Returns the text that follows the prompt: the rest of the reasoning, then the content."""
        thinking = self.thinking
        if thinking is None:
            return written
        closing = thinking.closing.strip()
        only_closes = written.lstrip().startswith(closing)
        own_reasoning, body = thinking.split(thinking.opening * only_closes + written)
        if not thinking.is_closed_in(written):  # the template leaves the closing to the content
            own_reasoning, body = None, written.removeprefix(thinking.opening)
        if thought == "open" and own_reasoning == "" and not reasoning:
            return closing + written.partition(closing)[2]  # the template's own empty block
        if thought == "open":
            return reasoning + thinking.closing + body
        return thinking.opening + reasoning + thinking.closing + body if reasoning else body

    def _split_prompt(self, prompt: str) -> tuple[str, Thought]:
        return self.thinking.split_prompt(prompt) if self.thinking else (prompt, "none")

    def _ask_for_thinking(self, messages: list[Message], tools: Tools) -> NoReturn:
        """Raises for a row that has reasoning although the prompt closes the reasoning block.

        The error proposes a template argument that has been checked to work, if there is one.
        """
        problem = "The row holds reasoning, but the chat template closes the thought in the prompt."
        for name, value in thinking_switches(self._tokenizer):
            other = ChatFormat(self._tokenizer, self._vocabulary, {name: value})
            try:
                prompt = other._dialect.render(messages[:-1], tools, prompt=True)
                if other.thinking is None or other._split_prompt(prompt)[1] == "closed":
                    continue
                other.turn(messages, tools)
            except RowError:
                continue
            message = f"{problem} Set " + propose("chat_template_args", {name: value}) + "."
            if has_default(self._tokenizer, name):
                raise RowError(message)
            raise ThinkingIsOff(message, {name: value})
        raise RowError(
            f"{problem} Set " + propose("chat_template", "chatml") + ", which keeps all text."
        )

    @cached_property
    def _header_in_history(self) -> str:
        return between(self._dialect.probe([ASK, PLAIN_REPLY], []), QUESTION, CONTENT)

    @cached_property
    def _stop_after_call(self) -> str:
        """Returns the stop token for a tool call whose turn the template does not end.

        That is the token that opens the tool's result, or else the end-of-turn token.
        """
        ended, answered = (
            self._dialect.probe(messages, TOOLS).partition("QQplace")[2]
            for messages in ([ASK, CALL], [ASK, CALL, RESULT])
        )
        follows = self._stop.match(answered.removeprefix(ended).lstrip())
        return follows.group() if follows else self._vocabulary.terminator

    def _cleaned(self, messages: list[Message], tools: Tools) -> list[Message]:
        for part in parts_used(messages, tools):
            if part not in self._kept and not self._dialect.keeps(part):
                raise bad_template(f"drops or refuses {part}, which the data holds")
            self._kept.add(part)
        has_reasoning = any("reasoning_content" in message for message in messages)
        if has_reasoning and not (self.thinking or self._dialect.reasoning_key):
            raise bad_template("drops or refuses reasoning, which the data holds")
        messages = [self._without_stop(message) for message in messages]
        if self._bos:  # a row that was formatted by hand; the template writes BOS itself
            first = messages[0]["content"].removeprefix(self._bos)
            messages[0] = cast(Message, {**messages[0], "content": first})
        return messages

    def _with_reasoning_apart(self, message: Message) -> Message:
        """Moves reasoning at the start of an assistant's content to `reasoning_content`."""
        if message["role"] != "assistant" or "reasoning_content" in message or not self.thinking:
            return message
        for markers in (THINK_TAGS, self.thinking):
            content = message["content"]
            if not markers.is_closed_in(content):
                continue
            if self._prompt_opens_thought and markers.opening.strip() not in content:
                content = markers.opening + content  # its output lacks the opening marker
            reasoning, rest = markers.split(content)
            if reasoning is not None:
                apart = {"reasoning_content": reasoning} if reasoning else {}
                return cast(Message, {**message, "content": rest, **apart})
        return message

    @cached_property
    def _prompt_opens_thought(self) -> bool:
        return self._split_prompt(self._dialect.probe([ASK], []))[1] == "open"

    def _without_stop(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        content = message["content"]
        stop = self._stop.search(content)
        if stop and not self._stop.sub("", content[stop.start() :]).strip():
            message = cast(Message, {**message, "content": content[: stop.start()]})
        if inside := self._stop.search(json.dumps(message, ensure_ascii=False)):
            raise RowError(
                f"A reply holds the stop token {inside.group()} before its end, which would "
                "teach the model to stop there. Remove it."
            )
        return message


def check_prompt(rendered: str, messages: list[Message]) -> None:
    """Raises if the rendered text lacks the content of a system or user message."""
    asked = [message["content"] for message in messages if message["role"] in ("system", "user")]
    _check_holds(rendered, [text for each in asked for text in texts_between(each)], "prompt")


def _check_holds(rendered: str, texts: list[str], what: str) -> None:
    position = 0  # texts mostly come in order, which makes the search linear
    for text in texts:
        if (found := rendered.find(text.strip(), position)) >= 0:
            position = found
        elif not _holds(rendered, text):
            raise RowError(
                f"The chat template leaves part of the {what} out. Set "
                + propose("chat_template", "chatml")
                + ", which keeps all text."
            )


def _holds(rendered: str, text: str) -> bool:
    """Whether `text` is in `rendered`, ignoring white space, which templates may change."""
    return text.strip() in rendered or "".join(text.split()) in "".join(rendered.split())
