"""Finds the prompt's column in data that training would read as documents."""

from collections.abc import Callable

from core.data.example import Row
from core.data.shapes import REFERENCE_ROLES, names
from core.data.shapes.detect import RowLayout
from core.data.shapes.faults import brief
from core.data.shapes.image_columns import image_column
from core.data.shapes.sample import ColumnSample
from core.data.shapes.suggest import suggest_columns
from core.errors import TuneryError
from core.fixes import propose
from core.planning.data_settings import first_rows, mapping_of
from core.protocol.tasks import PlanTask
from core.spec.data import Columns, DataSpec

_DETECTED_ROLES = ("messages", "prompt", "chosen")  # Each of these gives a row its prompt.


def with_prompt_column(
    data: DataSpec, task: PlanTask, note: Callable[[str], None], *, takes_images: bool
) -> DataSpec:
    """Returns the settings with a column such as `text`, or the only column, as the prompt."""
    mapping, rows = mapping_of(data), first_rows(data, task)
    refuse_one_document(data, rows, task)
    sample = ColumnSample(rows)
    is_detected = any(sample.named(names.SYNONYMS[role], []) for role in _DETECTED_ROLES)
    found = image_column(sample, [], by_values=takes_images, by_name=not mapping)
    if "text" not in mapping and mapping.get("images", found):
        return data  # Beside an image, `text` is its caption, as it is in training.
    if data.prompt_template or any(map(mapping.get, _DETECTED_ROLES)):
        return data
    if text := mapping.pop("text", None):
        mapping["prompt"] = text
    elif not is_detected and (column := _likely_prompt(sample, list(mapping.values()))):
        mapping["prompt"] = column
        if reference := _likely_reference(sample, column, data):
            mapping["completion"] = reference
            note(
                f"{brief(column)} is read as the prompt, and {brief(reference)} as the reference "
                "that each completion is compared with. To compare with nothing, set "
                + propose("data.columns.completion", "", '"completion": "" in data.columns')
                + "."
            )
    return data.model_copy(update={"columns": Columns(**mapping)}) if mapping else data


def _likely_prompt(sample: ColumnSample, taken: list[str]) -> str | None:
    named = sample.named(names.SYNONYMS["text"], taken)
    free = [c for c in sample.columns if c not in taken and not names.is_bookkeeping(c)]
    is_text = len(free) == 1 and sample.mostly(free[0], lambda value: isinstance(value, str))
    return named[0] if named else free[0] if is_text else None


def _likely_reference(sample: ColumnSample, prompt: str, data: DataSpec) -> str | None:
    """Returns a column such as `label`, unless the spec or the detection names the reference."""
    is_named = not mapping_of(data).keys().isdisjoint(REFERENCE_ROLES)
    if is_named or sample.named(names.SYNONYMS["completion"], [prompt]):
        return None
    as_documents = RowLayout("text", {"text": prompt}, {}, frozenset(), None, False)
    return (suggest_columns(as_documents, sample, data) or {}).get("completion")


def refuse_one_document(data: DataSpec, rows: list[Row], task: PlanTask) -> None:
    """Refuses plain text of several lines, which the reader would join into one prompt."""
    if data.format or not rows or list(rows[0].fields) != ["text"]:
        return

    def first_row_as(file_format: str) -> list[Row]:
        return first_rows(data.model_copy(update={"format": file_format}), task)[:1]

    if first_row_as("text") == rows[:1] != first_row_as("lines"):
        raise TuneryError(
            "The file is plain text, or a table with one column of an unknown name. If each line "
            "is a prompt, set "
            + propose("data.format", "lines", "data.format to lines")
            + ". If its first line is a header, set "
            + propose("data.format", "csv", "data.format to csv")
            + ". If all of it is one prompt, set "
            + propose("data.format", "text", "data.format to text")
            + ".",
            code="ambiguous_file",
            param="data.format",
        )
