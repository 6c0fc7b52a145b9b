"""Works out which pieces of each row reach neither the tokens nor a grader.

A piece can be lost at three steps: reading the row leaves it behind (`Example.unused`), the
algorithm has no use for it, or the chat template does not write it.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from core.data.chat import ChatFormat
from core.data.example import CALL_ID, ITEM, Example, Message, Origin, Path, Unused
from core.data.images.marks import MARKER
from core.data.shapes.leftovers import USE_PAIRS
from core.data.shapes.tools import has_undeclared_null
from core.data.shapes.values import is_blank
from core.data.template_drops import INLINE_REASONING, TemplateDrops
from core.data.usage_report import BOOKKEEPING, UsageReport
from core.fixes import propose
from core.spec.data_summary import Source
from core.spec.grader_inputs import GraderInputs, grader_inputs, template_names
from core.spec.grader_texts import split_path
from core.spec.graders import Grader
from core.spec.objective import DataKind

JUDGED_KINDS = ("pairs", "conversation_pairs", "labelled")

_USE_CHATML = "To keep it, set " + propose("chat_template", "chatml") + "."
_DROPPED = "The chat template leaves this out of some turns, as many do with text beside a call."
_EARLIER_REASONING = (
    "The chat template leaves out the reasoning of earlier turns that are not trained, as it does "
    "at inference.",
    _USE_CHATML,
)
_DROPPED_BY_TEMPLATE = {
    "name": (
        "The chat template does not write the names of speakers.",
        'Start each content with its name, or set "chat_template" to Jinja text that writes '
        "message.name.",
    ),
    "tools": (
        "The chat template does not read tools from a system turn.",
        (
            "Move them to a `tools` column, and use a template that writes tools, such as "
            + propose("chat_template", "chatml")
            + "."
        ),
    ),
    "reasoning_content": _EARLIER_REASONING,
    INLINE_REASONING: _EARLIER_REASONING,
    "tool_call_id": BOOKKEEPING,
    CALL_ID: BOOKKEEPING,
}
_DROPPED_FROM_TOOL = (
    "The chat template writes only some keys of a tool's definition.",
    _USE_CHATML,
)
_AFTER_THE_LAST_REPLY = (
    "Turns after the last trained reply teach nothing.",
    "End each conversation with a reply that is trained.",
)
_NOT_TAKEN = {
    "replies": ("This algorithm trains on the best reply alone.", USE_PAIRS),
    "labelled": (
        "This algorithm takes only the best and the worst reply of a ranking.",
        ("To learn from all of them, set " + propose("algorithm", "dpo") + "."),
    ),
    "prompts": (
        "The model writes its own answers here, and graders get only the text of the best reply.",
        'To learn from the rows\' replies, set "algorithm" to "sft" or "dpo".',
    ),
}
_UNGRADED_REPLY = (
    "The model writes its own answers here, and no grader compares them with the row's reply.",
    'Add a grader that does, such as "exact" or "numeric".',
)
_READ_IN_PART = "Graders read other keys of the same column, and the model sees none of it."
_FOR_PLUGINS = "The model never sees such columns. Only a plug-in or a client grader may read them."
_FOR_ENVIRONMENT = (
    "The model never sees such columns, but an environment's class gets them in `reset`.",
    "If your code reads them, nothing needs to change.",
)
_REPLIES_IN_PROMPT = (
    "the prompt holds turns of the assistant, and they are trained like the "
    "completion. If they are only examples or context, set "
    + propose("data.train_on", "last_turn", '"train_on": "last_turn" under "data"')
    + "."
)
_NULL_ARGUMENTS = (
    "a tool call is trained with null arguments. Arrow and `datasets` add such nulls when they pad "
    "each call with the keys of the others. Remove them, or give the rows a `tools` column: nulls "
    "that its schemas do not declare are dropped."
)
_MARKER_AS_TEXT = (
    f"a prompt holds {MARKER}, and no image goes with it, so the model reads that as text. "
    "If the rows have a column of images, name it in data.columns.images."
)


class UsageTracker:
    """Records the unused pieces of each row. `kind` is the kind of data the algorithm takes."""

    def __init__(self, kind: DataKind, chat: ChatFormat, graders: list[Grader]) -> None:
        self.kind = kind
        self.has_environment = False  # which gets every column, as a plug-in does
        self.report = UsageReport()
        self._drops = TemplateDrops(chat)
        self._graded = lru_cache(maxsize=256)(lambda columns: grader_inputs(graders, columns))
        names = [name for grader in graders for name in template_names(grader)]
        self._graded_paths = {(name,) for name in names} | set(map(_as_path, names))

    def account_for(self, source: Source, example: Example) -> None:
        graded = self._graded(tuple(example.columns))
        pieces = [self._with_graders(piece, graded) for piece in example.unused]
        cautions: set[str] = set()
        if example.text is None:
            origin_of = dict(zip(map(id, example.turns), example.origins, strict=True))
            pieces += self._not_taken(example, origin_of, graded)
            for messages, trained in self._conversations(example):
                origins = [origin_of[id(message)] for message in messages]
                pieces += self._not_written(example, messages, origins, trained)
                cautions.update(_cautions(example, messages, origins, trained))
        if graded.columns:
            pieces = [left for piece in pieces for left in self._ungraded(piece, example.columns)]
        self.report.count(source, example, pieces, cautions)

    def _ungraded(self, piece: Unused, holder: Any) -> Iterator[Unused]:
        """Yields the piece if no grader reads it, or its other keys if graders read only some."""
        path = piece.path
        if any(path[: len(read)] == read for read in self._graded_paths):
            return
        if not any(read[: len(path)] == path for read in self._graded_paths):
            yield piece
            return
        value = holder.get(path[-1]) if isinstance(holder, dict) else None
        for key, held in value.items() if isinstance(value, dict) else ():
            if not is_blank(held):
                inner = (*path, key)
                yield from self._ungraded(Unused(inner, _READ_IN_PART, _how_to_grade(inner)), value)

    def _with_graders(self, piece: Unused, graded: GraderInputs) -> Unused:
        if len(piece.path) > 1:
            return piece
        if self.has_environment:
            return Unused(piece.path, *_FOR_ENVIRONMENT)
        if graded.plugins:
            return piece._replace(reason=_FOR_PLUGINS)
        if self.kind == "prompts":
            return piece._replace(fix=piece.fix + " " + _how_to_grade(piece.path))
        return piece

    def _sides_taken(self, example: Example) -> list[list[Message]]:
        sides = example.replies
        taken = {"replies": sides[:1], "labelled": sides[:1] + sides[1:][-1:], "prompts": []}
        return taken.get(self.kind, sides)

    def _conversations(self, example: Example) -> Iterator[tuple[list[Message], list[int]]]:
        """Yields each conversation that becomes tokens, with the indexes of its trained turns."""
        prompt = example.messages
        if self.kind == "prompts":
            has_reply = not example.replies and prompt[-1]["role"] == "assistant"
            prompt = prompt[:-1] if has_reply else prompt
            yield prompt, [len(prompt)]
            return
        for side in self._sides_taken(example) or [[]]:
            messages = prompt + side
            if self.kind == "conversation_pairs":  # scored as a whole
                yield messages, [len(messages) - 1]
                continue
            answers = range(len(prompt) if side else 1, len(messages))
            yield messages, [i for i in answers if _is_trained(messages[i])]

    def _not_taken(
        self, example: Example, origin_of: dict[int, Origin], graded: GraderInputs
    ) -> Iterator[Unused]:
        """Yields the completions, or parts of them, that the algorithm has no use for."""
        taken = self._sides_taken(example)
        left = [m for side in example.replies if not any(side is t for t in taken) for m in side]
        if self.kind == "prompts":
            reference = (example.replies[0] if example.replies else example.messages)[-1]
            if reference["role"] == "assistant" and example.label is not False:
                left = [message for message in left if message is not reference]
                origin = origin_of[id(reference)]
                if not (graded.reply or graded.plugins or self.has_environment):
                    yield Unused(origin.path, *_UNGRADED_REPLY)
                elif "reasoning_content" in reference or "tool_calls" in reference:
                    path = origin.keys.get("reasoning_content", (*origin.path, "tool_calls"))
                    yield Unused(path, *_NOT_TAKEN["prompts"])
        for message in left:
            yield Unused(origin_of[id(message)].path, *_NOT_TAKEN[self.kind])

    def _not_written(
        self, example: Example, messages: list[Message], origins: list[Origin], trained: list[int]
    ) -> Iterator[Unused]:
        """Yields the pieces of a conversation that are in none of its rendered texts."""
        for origin in origins[trained[-1] + 1 :]:
            yield Unused(origin.path, *_AFTER_THE_LAST_REPLY)
        for index, piece in self._drops.in_messages(messages, example.tools, trained):
            key = "content" if piece == INLINE_REASONING else piece
            why = _DROPPED_BY_TEMPLATE.get(piece, (_DROPPED, _USE_CHATML))
            if piece == "name" and messages[index]["role"] == "tool":  # the call has it already
                why = BOOKKEEPING
            yield Unused(origins[index].keys.get(key, origins[index].path), *why)
        for index, path in enumerate(example.tool_paths):
            for keys in self._drops.in_tool(messages[: trained[0]], example.tools, index):
                yield Unused((*path, *keys), *_DROPPED_FROM_TOOL)


def _as_path(name: str) -> Path:
    return tuple(ITEM if isinstance(step, int) else step for step in split_path(name))


def _how_to_grade(path: Path) -> str:
    return f'To grade against it, give a grader "reference": "{{{".".join(path)}}}".'


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _cautions(
    example: Example, messages: list[Message], origins: list[Origin], trained: list[int]
) -> Iterator[str]:
    """Yields a warning for each thing that is trained although the author may not have meant it."""
    if any(message["role"] == "user" and MARKER in message["content"] for message in messages):
        yield _MARKER_AS_TEXT
    for index in (index for index in trained if index < len(messages)):
        if origins[-1].role == "completion" and origins[index].role in ("prompt", "messages"):
            yield _REPLIES_IN_PROMPT
        calls = messages[index].get("tool_calls", ())
        if any(has_undeclared_null(call, example.tools) for call in calls):
            yield _NULL_ARGUMENTS
