"""Encodes a request's conversation exactly as training encodes a row, and decodes the output."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from core.data.chat import ChatFormat
from core.data.dialect import ASK, CALL, Dialect, Tools
from core.data.example import ImageFile, ImageSpan, Message
from core.data.images.encoding import ImageEncoder
from core.data.images.marks import keys_in
from core.data.replies.format import ReplyFormat
from core.data.replies.probing import read_reply_format
from core.data.shapes import faults
from core.data.shapes.images import attach
from core.data.shapes.ledger import CellPath
from core.data.shapes.tools import drop_padded_arguments, parse_tools
from core.data.shapes.turns import parse_turns
from core.data.template import RowError
from core.data.tokens import tokenize
from core.errors import TuneryError, unsupported
from core.fixes import fixes_of
from core.spec.vocabulary import Vocabulary

_PROMPT_ENDING = 200  # tokens; enough to hold any marker that opens reasoning


class Conversations:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, system_prompt: str | None
    ) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._chat, self._system_prompt = ChatFormat(tokenizer, vocabulary), system_prompt

    def prompt_ids(self, turns: list[dict[str, Any]], tools: Tools) -> list[int]:
        """Returns the tokens of a prompt that has only text."""
        return self._ids(read_prompt(turns, self._system_prompt), tools, None)

    def prompt_with_images(
        self, turns: list[dict[str, Any]], tools: Tools, images: ImageEncoder
    ) -> tuple[list[int], list[ImageSpan]]:
        """Returns a prompt's tokens, and where its images stand. `images` then holds them."""
        messages, files = _read_with_images(turns, self._system_prompt)
        if not files:
            return self._ids(messages, tools, None), []
        with blaming("messages"):
            images.admit_request(messages, files)
        ids = self._ids(messages, tools, images)
        return ids, images.spans(ids, keys_in(messages))

    def _ids(self, messages: list[Message], tools: Tools, images: ImageEncoder | None) -> list[int]:
        if tools:
            with blaming("tools"):
                tools = parse_tools(tools)
                self._check_calls_can_be_read(tools)
            drop_padded_arguments(messages, tools)
        with blaming("messages"):
            text = self._chat.text(messages, tools, prompt=True)
            text = images.expanded_prompt(text, keys_in(messages)) if images else text
            [ids] = tokenize(self._tokenizer, [text])
            if not ids:
                raise RowError("The prompt has no tokens. Fill it in.")
            if max(ids) >= self._vocabulary.embedding_rows:
                token = self._tokenizer.convert_ids_to_tokens(max(ids))
                raise RowError(f"The model has no embedding for the token {token}. Remove it.")
        return ids

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    @cached_property
    def reply_format(self) -> ReplyFormat:
        return read_reply_format(self._chat)

    def reply_opening(self, prompt_ids: list[int]) -> str:
        """Returns the opening marker if the prompt ends inside a reasoning block, or else ""."""
        return self.reply_format.opening_in(self.decode(prompt_ids[-_PROMPT_ENDING:]))

    def _check_calls_can_be_read(self, tools: Tools) -> None:
        self._chat.checked([ASK, CALL], tools)
        if not self.reply_format.calls:
            raise unsupported(
                "tools",
                "This model's template writes tool calls in a form that cannot be read back here. "
                "Leave `tools` out, or serve the model with vLLM.",
            )


def read_prompt(turns: list[dict[str, Any]], system_prompt: str | None) -> list[Message]:
    """Parses a request's messages where only text can be used."""
    messages, files = _read_with_images(turns, system_prompt)
    if files:
        raise unsupported("messages", "Only text can be scored. Leave the images out.")
    return messages


def _read_with_images(
    turns: list[dict[str, Any]], system_prompt: str | None
) -> tuple[list[Message], dict[str, ImageFile]]:
    """Parses a request's messages as training parses a row's, and returns their images too.

    They get the job's system prompt if they have none. An empty system message asks for no system
    prompt at all.
    """
    with blaming("messages"):
        place = CellPath()
        messages = parse_turns(turns, "messages", place)
        files = attach(messages, place.ledger, None, _no_files)
        if not messages or messages[-1]["role"] not in ("user", "tool"):
            raise RowError("The last message must be the user's, or a tool's.")
    if turns[0].get("role") == "system" and turns[0].get("content") == "":
        return messages, files
    if system_prompt and all(message["role"] != "system" for message in messages):
        return [{"role": "system", "content": system_prompt}, *messages], files
    return messages, files


def _no_files(name: str) -> bytes:
    raise faults.ParseError(f"The image {faults.brief(name)} is a path. Send it as a data URL.")


def scored_inputs(
    tokenizer: PreTrainedTokenizerBase, prompt: list[Message], reply: str
) -> dict[str, list[int]]:
    """Returns a reward model's inputs for a prompt and its completion.

    A model without a chat template takes the two as a text pair.
    """
    if not tokenizer.chat_template:
        asked = "\n\n".join(message["content"] for message in prompt)
        return dict(tokenizer(asked, reply, return_attention_mask=True, verbose=False))
    whole: list[Message] = [*prompt, {"role": "assistant", "content": reply}]
    [ids] = tokenize(tokenizer, [Dialect(tokenizer).render(whole, [], prompt=False)])
    return {"input_ids": ids, "attention_mask": [1] * len(ids)}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns an error about a row or a template into one about the request's field `param`."""
    try:
        yield
    except (RowError, faults.ParseError) as error:
        raise TuneryError(_cause(str(error)), code="invalid_value", param=param) from None
    except TuneryError as error:
        if error.code != "invalid_template":
            raise
        message = _cause(error.message).replace("the data holds", "the request holds")
        raise unsupported(param, message) from None


def _cause(message: str) -> str:
    """Replaces a message's last sentence if it proposes a template, which a request cannot set."""
    for fix in fixes_of([message]):
        if fix.field == "chat_template":
            cause = message.rpartition(fix.quote)[0].rpartition(". ")[0]
            return f"{cause}. Change the request, or train with another `chat_template`."
    return message
