"""The pieces of a row that did not become part of its example, each with the fix."""

from collections.abc import Iterator
from functools import lru_cache

from core.data.example import Message, Unused
from core.data.shapes import flags, names
from core.data.shapes.cells import Cells
from core.data.shapes.detect import RowLayout
from core.data.shapes.faults import brief
from core.data.shapes.values import is_blank
from core.fixes import propose
from core.spec.data import DataSpec

_NO_ROLE = "The model sees only the columns that have a role."
USE_PAIRS = "To learn from the worse replies too, set " + propose("algorithm", "dpo") + "."
_UNKNOWN_KEY = (
    "Tunery does not know such keys, and no setting reads them.",
    "Move whatever the model should see into a message's content.",
)
_MISPLACED_FLAG = (
    "Loss flags count only on the assistant's turns and their content parts. Other turns are "
    "never trained, and rows have no weights.",
    'To leave a reply out of the loss, give its turn "weight": 0.',
)
_NOT_IN_THE_SIDES = (
    "The replies are whole conversations, and they lack these turns.",
    "Start each conversation with them, or keep only the replies in those columns.",
)


class Leftovers:
    def __init__(self, layout: RowLayout, data: DataSpec, suggested: dict[str, str] | None) -> None:
        self._layout, self._suggested = layout, suggested
        self._mapped = data.columns.model_dump(exclude_none=True) if data.columns else {}
        self._column = lru_cache(maxsize=256)(self._explain_column)

    def of_row(self, cells: Cells, messages: list[Message]) -> Iterator[Unused]:
        """Yields the pieces of the row that did not go into `messages`."""
        texts = {message["content"].strip() for message in messages} if cells.free else set()
        for column in cells.free:
            value = cells.fields[column]
            is_text = isinstance(value, str)
            # Many data sets repeat a turn in a column of its own. Nothing is lost with that.
            if not is_blank(value) and not (is_text and value.strip() in texts):
                lacks_system = bool(messages) and messages[0]["role"] != "system"
                yield self._column(column, is_text, lacks_system)
        for path in cells.ledger.untaken():
            yield Unused(path, *(_MISPLACED_FLAG if flags.is_flag(path[-1]) else _UNKNOWN_KEY))
        for path in cells.ledger.discarded(messages):
            yield Unused(path, *_NOT_IN_THE_SIDES)

    def _explain_column(self, column: str, is_text: bool, lacks_system: bool) -> Unused:
        layout, name = self._layout, brief(column)
        if layout.shape != "text" and names.fold(column) in names.SYNONYMS["images"]:
            fix = "To show its images to the model, set " + self._with(images=column) + "."
            return Unused((column,), _NO_ROLE, fix)
        if layout.shape == "text":
            return self._beside_a_document(column)
        if flags.is_known_flag(column) and not is_text:
            return Unused((column,), *_MISPLACED_FLAG)
        if names.fold(column) in names.SYNONYMS["rejected"] and "rejected" not in layout.columns:
            return Unused((column,), "Only the row's own reply is read.", USE_PAIRS)
        words = (*names.words(column), *names.words(column.lower()))  # `CoT` is one word
        is_reasoning = is_text and not names.REASONING_WORDS.isdisjoint(words)
        if is_reasoning and layout.shape not in ("preference", "ranking", "prompt"):
            fix = (
                f"To train {name} as the reply's reasoning, set "
                + self._with(reasoning=column)
                + "."
            )
            return Unused((column,), "A column of reasoning is read only if it is named.", fix)
        if layout.template:
            fix = f"To put {name} in the prompt, add {{{column}}} to data.prompt_template."
        elif layout.has_plain_prompt:
            fix = f"To put {name} in the prompt, set " + self._template_with(column) + "."
        elif is_text and lacks_system:
            fix = f"To make {name} the system message, set " + self._with(system=column) + "."
        else:
            fix = f"To show {name} to the model, write it into one of the row's messages."
        return Unused((column,), _NO_ROLE, fix)

    def _beside_a_document(self, column: str) -> Unused:
        text = self._layout.columns["text"]
        mapping = {"prompt": text, "completion": column}
        reason = f"{brief(text)} is trained as plain text"
        if mapping == self._suggested:
            reason += ", although the table looks like prompts with their answers"
        setting = propose("data.columns", mapping)
        fix = f"To teach the model to answer with {brief(column)}, set " + setting + "."
        return Unused((column,), f"{reason}.", fix)

    def _with(self, **roles: str) -> str:
        return propose("data.columns", self._mapped | roles)

    def _template_with(self, column: str) -> str:
        columns = self._layout.columns
        shown = [*(columns[role] for role in ("prompt", "input") if role in columns), column]
        setting: str = propose("data.prompt_template", "\n\n".join(f"{{{each}}}" for each in shown))
        if self._mapped.get("input"):
            setting += ", and remove `input` from data.columns"
        return setting
