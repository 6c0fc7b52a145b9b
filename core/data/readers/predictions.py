"""Reads a finished `predict` job's rows as data, each with the model's completion."""

from collections.abc import Callable, Iterator
from pathlib import Path

from core.data.example import BadRow, Message, PredictedRow, Row, SkippedRow
from core.data.images.kept import kept_images
from core.fixes import propose
from core.protocol.predictions import Json, read_rows, read_summary, split_row
from core.spec.data import PredictionsData


def read_predictions(
    folder: Path, source: PredictionsData, param: str, note: Callable[[str], None]
) -> Iterator[Row | BadRow]:
    """Yields every row. `param` is the source's place in the spec, such as `data.train`."""
    summary = read_summary(folder)
    if summary.cut_off and source.keep == "all":
        note(
            f"{summary.cut_off} of the predictions were cut off at their length limit, and would "
            "teach the model to stop too early. To leave them out, set "
            + propose(f"{param}.keep", "finished")
            + "."
        )
    rows = zip(read_rows(folder), kept_images(folder), strict=False)
    for line, (row, read_file) in enumerate(rows, 1):
        own, added = split_row(row, summary.added_columns)
        if reason := _why_skipped(added, source):
            yield SkippedRow(line, reason)
        else:
            yield PredictedRow(
                line, own, read_file, _completion(added), summary.added_columns.answer
            )


def _why_skipped(added: Json, source: PredictionsData) -> str | None:
    if added["error"]:
        return "The row was not answered."
    if not (added["answer"] or added["tool_calls"]):
        return "The model's completion is empty."
    if source.keep != "all" and added["finish_reason"] != "stop":
        return "The model's completion was cut off."
    if source.keep == "correct" and not added["correct"]:
        return "The model's completion is wrong, or had nothing to be compared with."
    return None


def _completion(added: Json) -> Message:
    message: Message = {"role": "assistant", "content": added["answer"]}
    if added["reasoning"]:
        message["reasoning_content"] = added["reasoning"]
    if calls := added["tool_calls"]:
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message
