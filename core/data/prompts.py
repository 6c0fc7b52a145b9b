"""Prompts for RL as tokens, each with what its graders will read."""

from collections.abc import Callable, Iterator
from typing import Any

from transformers import PreTrainedTokenizerBase

from core.data.example import BadRow, Example, Message
from core.data.images.marks import keys_in, shown
from core.data.preferences import wrong_shape
from core.data.template import RowError
from core.data.tokens import Encoded, Encoder, LeftOut, Sequence, tokenize
from core.fixes import propose

_TOO_LONG = (
    "Its prompt leaves less than algorithm.max_new_tokens within training.max_length. Raise that, "
    "or lower max_new_tokens."
)


class PromptEncoder:
    """Encodes the prompt of each row, and keeps beside it what graders read.

    `check` gets that for each row, and raises RowError if a grader could not use it.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        encoder: Encoder,
        algorithm: str,
        longest_prompt: int,
        check: Callable[[dict[str, Any]], None],
    ) -> None:
        self._tokenizer, self._encoder, self._algorithm = tokenizer, encoder, algorithm
        self._longest_prompt, self._check = longest_prompt, check

    def encode(self, examples: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        drafts = [self._draft(example) for example in examples]
        texts = [draft[0] for draft in drafts if isinstance(draft, tuple)]
        prompts = iter(tokenize(self._tokenizer, texts))
        for example, draft in zip(examples, drafts, strict=True):
            if isinstance(draft, BadRow):
                yield draft
                continue
            assert isinstance(example, Example)
            row = self._row(example.line, next(prompts), draft[1])
            yield row if isinstance(row, BadRow) else self._encoder.with_images(row, example)

    def _row(self, line: int, ids: list[int], about: dict[str, Any]) -> Encoded | BadRow:
        if not ids:
            return BadRow(line, "Its prompt has no tokens. Fill it in.")
        if (excess := len(ids) - self._longest_prompt) > 0:  # truncating would change the task
            return Encoded(line, [], len(ids), cut_tokens=excess, why_empty=_TOO_LONG)
        sequence = Sequence(ids, [False] * len(ids), about)
        return self._encoder.within_embedding(Encoded(line, [[sequence]], len(ids)))

    def _draft(self, example: Example | BadRow) -> tuple[str, dict[str, Any]] | BadRow:
        if isinstance(example, BadRow):
            return example
        if example.text is not None:
            raise wrong_shape(example, self._algorithm, "prompts")
        messages, reference = prompt_and_reference(example)
        try:
            if not messages or messages[-1]["role"] not in ("user", "tool"):
                raise RowError("Its prompt must end with the user's turn, or a tool's. Change it.")
            text = self._encoder.chat.text(messages, example.tools, prompt=True)
            if example.images:
                assert self._encoder.images
                text = self._encoder.images.expanded_prompt(text, keys_in(messages))
                messages = [{**turn, "content": shown(turn["content"])} for turn in messages]
            about = {
                "line": example.line,
                "messages": messages,
                "reference": reference,
                "columns": example.columns,
                "tools": example.tools,
                "opened_thinking": text.rstrip().endswith("<think>"),
            }
            if example.source_name:
                about["source_name"] = example.source_name
            if (own := reference_message(example)) and (calls := own.get("tool_calls")):
                about["reference_calls"] = [call["function"] for call in calls]
            self._check(about)
        except RowError as error:
            return BadRow(example.line, str(error))
        return text, about


class WithoutPrefills:
    """Rejects a prompt that ends with a prefill, which would be mistaken for the reference."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder

    def encode(self, examples: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        return self._encoder.encode([self._checked(example) for example in examples])

    @staticmethod
    def _checked(example: Example | BadRow) -> Example | BadRow:
        if isinstance(example, BadRow) or example.shape != "prompt":
            return example
        if example.messages[-1]["role"] != "assistant":
            return example
        mapping = {"messages": example.origins[-1].path[0]}
        return BadRow(
            example.line,
            "Its prompt ends with an assistant's turn, and sampling cannot continue such a "
            "prefill. Remove that turn or, if it is the reference for the graders, set "
            + propose("data.columns", mapping)
            + ".",
        )


def prompt_and_reference(example: Example) -> tuple[list[Message], str | None]:
    """Splits a row into its prompt and its last completion, which only graders get to see."""
    if example.replies:
        is_bad = example.label is False
        return example.messages, None if is_bad else example.replies[0][-1]["content"]
    if example.messages[-1]["role"] == "assistant":
        return example.messages[:-1], example.messages[-1]["content"]
    return example.messages, None


def reference_message(example: Example) -> Message | None:
    """Returns the row's own completion, or the best of several. One labelled bad gives None."""
    if example.text is not None or example.label is False:
        return None
    last = (example.replies[0] if example.replies else example.messages)[-1]
    return last if last["role"] == "assistant" else None
