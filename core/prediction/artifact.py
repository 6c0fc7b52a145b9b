"""Writes the `predictions` artifact from a job's rows and their saved completions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from core.data.images.data_urls import without_data_urls
from core.data.images.kept import keep_images
from core.data.images.pictures import thumbnail
from core.data.planned_rows import PlannedRow, read_planned_rows
from core.data.replies.format import ReplyFormat
from core.folders import seal
from core.graders import Answer
from core.graders.answer import without_thinking
from core.prediction.journal import Outcome
from core.prediction.judging import Judge
from core.protocol.predictions import (
    ROWS,
    SUMMARY,
    WRONG_ROWS,
    Json,
    as_line,
    for_people,
    with_calls,
)
from core.spec.predictions import AddedColumns, Prediction, PredictionSummary
from core.spec.report import CompletionKind
from core.workspace.completions import conversations_of
from core.workspace.job import Job

SHOWN_IMAGES = 4  # of a wrong row
_PROMPT_SETTINGS = {"columns", "prompt_template", "system_prompt", "max_image_side"}


def read_answer(row: PlannedRow, outcome: Outcome, reply_format: ReplyFormat) -> Answer:
    """Returns a row's completion in the form that graders read."""
    answer = Answer(
        **row.about, columns=without_data_urls(row.columns) if row.images else row.columns
    )
    return replace(
        answer,
        completion=outcome.completion,
        finished=outcome.finished,
        reply_format=reply_format,
        opening=outcome.opening,
        opened_thinking=answer.opened_thinking or bool(outcome.opening),
    )


def write_artifact(job: Job, outcomes: Iterable[Outcome], folder: Path) -> PredictionSummary:
    """Writes and seals the folder in one pass over the rows, and returns its summary."""
    assert job.plan.prediction and job.spec.data
    names, reply_format = job.plan.prediction.added_columns, conversations_of(job).reply_format
    kind: CompletionKind | None = "labels" if job.plan.start.head == "labels" else None
    judge = Judge(job.spec.evaluation.graders, read_planned_rows(job.task.prepared), kind)
    totals = _Totals()
    folder.mkdir(parents=True)
    with (folder / ROWS).open("wb") as all_rows, (folder / WRONG_ROWS).open("wb") as wrong_rows:
        pairs = zip(read_planned_rows(job.task.prepared), outcomes, strict=True)
        for number, (row, outcome) in enumerate(pairs, 1):
            answer = None if row.error else read_answer(row, outcome, reply_format)
            correct = judge.is_correct(answer, outcome.scores) if answer else None
            added = _text_columns(answer) | {
                "scores": outcome.scores,
                "correct": correct,
                "error": row.error,
            }
            record = row.columns | {getattr(names, usual): v for usual, v in added.items()}
            all_rows.write(as_line(record))
            totals.add(row, added)
            if row.error or correct is False:
                wrong_rows.write(as_line(_shown(row, record, names, number, job).model_dump()))
    summary = totals.summary()
    summary.added_columns = names
    summary.data = job.spec.data.model_dump(mode="json", include=_PROMPT_SETTINGS)
    summary.decided_by = judge.name if summary.compared else None
    summary.measures, summary.confusions = judge.measures(), judge.confusions()
    (folder / SUMMARY).write_bytes(as_line(summary.model_dump()))
    if job.images:
        keep_images(job.task.prepared, folder)
    seal(folder)
    return summary


def describe(summary: PredictionSummary) -> list[str]:
    """Returns the summary as sentences, for the job's report."""
    notes = [f"{summary.rows - summary.unanswered} of {summary.rows} rows were answered."]
    if summary.compared:
        right = summary.compared - summary.wrong
        notes.append(
            f"{right} of {summary.compared} ({right / summary.compared:.1%}) are right, by "
            f"{summary.decided_by}."
        )
    if "similarity" in summary.measures:
        notes.append(f"The mean similarity (ROUGE-L) is {summary.measures['similarity']:.3f}.")
    notes += [
        f"The mean score of '{name}' is {mean:.4g}, over {summary.graded} rows."
        for name, mean in summary.scores.items()
    ]
    if summary.cut_off:
        notes.append(
            f"{summary.cut_off} completions were cut off. Either the model does not stop, or "
            "evaluation.max_new_tokens is too low for the task."
        )
    return notes


def _text_columns(answer: Answer | None) -> Json:
    """Returns the completion's parts. As in chat, calls are read only if the row defines tools."""
    if answer is None:
        return {"answer": None, "finish_reason": None}
    reply = answer.reply_format.split(answer.whole, answer.tools or None)
    parts = {"reasoning": answer.reasoning, "tool_calls": reply.calls}
    return {
        "answer": without_thinking(reply.content),
        **{name: part for name, part in parts.items() if part},
        "finish_reason": "stop" if answer.finished else "length",
    }


def _shown(row: PlannedRow, record: Json, names: AddedColumns, number: int, job: Job) -> Prediction:
    prompt = row.about["messages"][-1]["content"] if row.about else None
    reference = with_calls(row.about.get("reference"), row.about.get("reference_calls"))
    shown = for_people(record, names, number, prompt=prompt, reference=reference)
    if job.images:
        keys = [span["key"] for span in row.images[-SHOWN_IMAGES:]]
        shown.thumbnails = [thumbnail(job.images.picture(key)) for key in keys]
    return shown


class _Totals:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._score_sums: dict[str, float] = {}
        self._columns: dict[str, None] = {}  # a set that keeps its order

    def add(self, row: PlannedRow, added: Json) -> None:
        self._columns |= dict.fromkeys(row.columns)
        self._counts.update(
            rows=1,
            unanswered=int(row.error is not None),
            cut_off=int(added["finish_reason"] == "length"),
            compared=int(added["correct"] is not None),
            wrong=int(added["correct"] is False),
            graded=int(row.is_graded),
        )
        for name, score in added["scores"].items():
            self._score_sums[name] = self._score_sums.get(name, 0) + score

    def summary(self) -> PredictionSummary:
        scores = {name: total / self._counts["graded"] for name, total in self._score_sums.items()}
        found: Json = {**self._counts, "scores": scores, "columns": list(self._columns)}
        return PredictionSummary(**found)
