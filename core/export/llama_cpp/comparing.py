"""Compares llama.cpp's token ids, prompts and stop tokens with the job's own."""

import copy
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from transformers import PreTrainedTokenizerBase

from core.data.dialect import ASK, CALL, RESULT, TOOLS, Dialect, Tools
from core.data.example import Message
from core.data.tokens import tokenize
from core.export.llama_cpp.server import LlamaServer, RequestRefused
from core.spec.data_summary import PreviewRow
from core.spec.vocabulary import Vocabulary

Conversation = tuple[list[Message], Tools]
TOOL_CONVERSATIONS: dict[str, Conversation] = {
    "tool definitions": ([ASK], TOOLS),
    "a tool call and its result": ([ASK, CALL, RESULT], TOOLS),
}


def plain_conversations(system_prompt: str | None) -> dict[str, Conversation]:
    """Returns conversations without tools, each under the words that an error uses for it."""
    system: Message = {"role": "system", "content": system_prompt or "Answer in one line."}
    question: Message = {"role": "user", "content": 'Is "5 < 12" true?\nSay why.'}
    answer: Message = {"role": "assistant", "content": "Yes, 5 is less."}
    follow_up: Message = {"role": "user", "content": "And 13?"}
    return {
        "a question": ([question], []),
        "a system prompt": ([system, question], []),
        "several turns": ([question, answer, follow_up], []),
    }


def accepted(
    tokenizer: PreTrainedTokenizerBase, conversations: dict[str, Conversation]
) -> dict[str, Conversation]:
    """Returns the conversations that the job's template renders."""
    dialect = Dialect(tokenizer)
    return {name: each for name, each in conversations.items() if dialect.probe(*each)}


def token_faults(
    tokenizer: PreTrainedTokenizerBase, rows: list[PreviewRow], encode: Callable[[str], list[int]]
) -> Iterator[str]:
    """Yields a description of each row that llama.cpp's `encode` gives other ids."""
    for row in rows:
        text = "".join(span.text for span in row.spans)
        if difference := _token_difference(tokenizer, text, encode(text)):
            yield f"tokenises the row at line {row.line} differently: {difference}"


def template_faults(
    tokenizer: PreTrainedTokenizerBase, conversations: dict[str, Conversation], server: LlamaServer
) -> Iterator[str]:
    """Yields a description of each conversation that the server turns into another prompt."""
    dialect = Dialect(tokenizer)
    for name, (messages, tools) in conversations.items():
        expected = dialect.probe(messages, tools)
        try:
            prompt = server.render(list(map(_as_requested, messages)), tools)
        except RequestRefused as error:
            yield f"cannot render the chat template for {name} ({error})"
            continue
        # The server takes the BOS token out of the text, and adds it again when it tokenises.
        bos = tokenizer.bos_token or ""
        ours, theirs = expected.removeprefix(bos), prompt.removeprefix(bos)
        if ours != theirs:
            at = max(len(os.path.commonprefix([ours, theirs])) - 20, 0)  # noqa: RUF071
            yield (
                f"renders the chat template differently for {name}: {theirs[at : at + 80]!r}, "
                f"where training has {ours[at : at + 80]!r}"
            )
        elif difference := _token_difference(
            tokenizer, expected, server.tokenize(prompt, as_prompt=True)
        ):
            yield f"tokenises the prompt for {name} differently: {difference}"


def stop_faults(
    tokenizer: PreTrainedTokenizerBase,
    vocabulary: Vocabulary,
    rows: list[PreviewRow],
    server: LlamaServer,
) -> Iterator[str]:
    """Yields a fault if the server runs past the end-of-turn token, or stops inside a completion.

    llama.cpp also stops on some tokens because of their names.
    """
    if not server.stops_on(vocabulary.stop_ids[0]):
        yield f"does not stop on {vocabulary.terminator}"
    completions = [span.text for row in rows for span in row.spans if span.trained]
    written = {token for ids in tokenize(tokenizer, completions or [""]) for token in ids}
    for token in sorted(written & tokenizer.added_tokens_decoder.keys() - {*vocabulary.stop_ids}):
        if server.stops_on(token):
            yield f"stops on {tokenizer.convert_ids_to_tokens(token)}, inside a completion"


def _token_difference(tokenizer: PreTrainedTokenizerBase, text: str, found: list[int]) -> str:
    [expected] = tokenize(tokenizer, [text])
    if found == expected:
        return ""
    pairs = zip(found, expected, strict=False)
    at = next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(found), len(expected)))
    theirs, ours = (tokenizer.convert_ids_to_tokens(ids[at : at + 4]) for ids in (found, expected))
    return f"from token {at + 1} it has {theirs}, where training has {ours}"


def _as_requested(message: Message) -> dict[str, Any]:
    """Returns a message as a client sends it, with a tool call's arguments as JSON text."""
    request: dict[str, Any] = copy.deepcopy(dict(message))
    for call in request.get("tool_calls", []):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return request
