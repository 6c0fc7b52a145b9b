"""The one stage of a `predict` job. It saves as it goes, so it may be ended at any moment."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch

from core.graders import GraderSet
from core.prediction.artifact import describe, read_answer, write_artifact
from core.prediction.journal import Journal, Outcome
from core.prediction.labelling import label_rows
from core.prediction.sampling import Answered, answer_rows, sampling_for
from core.protocol.predictions import ARTIFACT
from core.protocol.tasks import Note, Reporter, RowsAnswered
from core.spec.report import Report
from core.workspace.completions import conversations_of, grader_set
from core.workspace.job import Job
from core.workspace.loading import with_model
from core.workspace.model_refs import named_by


def predict(job: Job, report: Reporter) -> Report:
    """Generates completions for the rows that earlier attempts left, and writes the artifact."""
    # cuDNN's attention would compile again for each shape, and so for each generated token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    journal = Journal(job.task)
    if journal.rows:
        message = f"Resumed after row {journal.rows}."
        report(Note(type="resumed", message=message, data={"step": journal.rows}))
    report(RowsAnswered(rows=journal.rows, saved_bytes=journal.size))
    if journal.rows < job.plan.steps:
        with_model(named_by(job.plan), job, job.device, partial(_answer, job, journal, report))
    summary = write_artifact(job, journal.read(), job.exports / ARTIFACT)
    return Report.empty().model_copy(update={"notes": describe(summary)})


def _answer(job: Job, journal: Journal, report: Reporter, model: Any) -> None:
    first, began, tokens = journal.rows, time.monotonic(), 0
    is_classifier = job.plan.start.head == "labels"
    groups = label_rows(model, job, first) if is_classifier else _written(model, job, first, report)
    for outcomes, their_tokens in groups:
        journal.append(outcomes)
        tokens, seconds = tokens + their_tokens, time.monotonic() - began
        progress = RowsAnswered(
            rows=journal.rows,
            saved_bytes=journal.size,
            seconds_per_row=seconds / (journal.rows - first),
            tokens_per_second=tokens / seconds,
        )
        report(progress)


def _written(
    model: Any, job: Job, first: int, report: Reporter
) -> Iterator[tuple[list[Outcome], int]]:
    """Yields the outcomes of the rows from index `first` on, a group at a time, with its tokens."""
    plan = job.plan
    assert plan.evaluation and plan.sampled_at_once
    graders, reward_models = job.spec.evaluation.graders, plan.evaluation.reward_models
    with grader_set(job, graders, reward_models, report, "evaluation.graders") as running:
        grading, at_once = _Grading(job, running), plan.sampled_at_once
        answered = answer_rows(model, job, first, report)
        # The groups are cut at fixed rows, since a reward model's rounding depends on its batch.
        for _, rows in groupby(answered, key=lambda each: each[0] // at_once):
            group = list(rows)
            tokens = sum(len(completion.ids) for *_, completion in group if completion)
            yield grading.outcomes(group), tokens


class _Grading:
    """Turns completions into text, and scores those of the rows that can be graded."""

    def __init__(self, job: Job, graders: GraderSet) -> None:
        self._graders = graders
        self._sampling, self._conversations = sampling_for(job), conversations_of(job)

    def outcomes(self, group: list[Answered]) -> list[Outcome]:
        outcomes, answers = [Outcome() for _ in group], {}
        for at, (_, row, completion) in enumerate(group):
            if completion:
                text = self._sampling.text_of(completion.ids)
                opening = self._conversations.reply_opening(row.prompt_ids)
                outcomes[at] = Outcome(text, completion.finished, opening)
            if completion and row.is_graded:
                answer = read_answer(row, outcomes[at], self._conversations.reply_format)
                answers[at] = replace(answer, tokens=len(completion.ids))
        for label, scores in self._graders.grade(list(answers.values())).scores.items():
            for at, score in zip(answers, scores, strict=True):
                outcomes[at].scores[label] = score
        return outcomes
