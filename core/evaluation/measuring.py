"""Measuring one model while it is loaded: its scores, its completions and the general text."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from core.algorithms.base import score_once
from core.algorithms.measures import SequenceScores
from core.data.general_text import general_examples
from core.data.measured import PROMPTS, Measured, read_measured
from core.engine.batches import Examples, collate
from core.engine.vision import keep_features
from core.errors import TuneryError, explain
from core.evaluation.answering import generate
from core.evaluation.scoring import score_held_out, scorer
from core.evaluation.swapped_images import with_images_swapped
from core.graders import Answer
from core.models.config import context_length
from core.protocol.tasks import Failed, Note, Reporter
from core.spec.plan import ModelRef
from core.spec.report import EvaluationError
from core.workspace.job import Job
from core.workspace.loading import free_memory, with_adapter, with_model

# A pass that keeps no activations fits this many tokens wherever training fitted one row.
FEWEST_PASS_TOKENS = 512
Found = TypeVar("Found")


@dataclass(frozen=True)
class Side:
    """One of the two models that a report compares, with the held-out rows in its own tokens."""

    model_ref: ModelRef
    job: Job  # whose tokenizer and settings it runs with
    scored: Measured
    prompts: Measured
    is_result: bool = True  # false for the model that the result is compared with

    @classmethod
    def of(cls, model_ref: ModelRef, job: Job) -> "Side":
        held_out, objective = read_measured(job.task.prepared), job.spec.objective
        nothing = held_out.only(np.arange(0))
        are_prompts = objective is None or objective.sampling is not None
        prompts = held_out if objective and are_prompts else nothing  # RL uses them all
        if (job.task.prepared / PROMPTS).is_dir():
            prompts = read_measured(job.task.prepared / PROMPTS)
        return cls(model_ref, job, nothing if are_prompts else held_out, prompts)

    def only_scored(self, model_ref: ModelRef) -> "Side":
        return replace(self, model_ref=model_ref, prompts=self.prompts.only(np.arange(0)))

    def swapped(self, rows: Measured) -> Examples | None:
        """Returns the rows with their images swapped, if the report measures this side on those."""
        if not self.is_result or self.job.images is None:
            return None
        return with_images_swapped(rows.examples, self.job.images, self.job.spec.training.seed)

    @property
    def reads_general_text(self) -> bool:
        return self.job.spec.evaluation.general_text and self.job.plan.start.head == "tokens"


@dataclass
class Measurement:
    scored: SequenceScores | None = None
    general: SequenceScores | None = None
    answers: list[Answer] | None = None
    error: EvaluationError | None = None  # set if generating failed; the scores still hold
    # The same with the images swapped between rows. Completions are written only if none is scored.
    swapped_scored: SequenceScores | None = None
    swapped_answers: list[Answer] | None = None


def measure(side: Side, device: str, say: Reporter) -> Measurement:
    """Loads the side's model, measures it, and unloads it."""
    _announce(side, say)
    return with_model(side.model_ref, side.job, device, lambda model: _measure(model, side, say))


def measure_both(
    before: Side, after: Side, device: str, say: Reporter
) -> tuple[Measurement, Measurement]:
    """Measures two sides. If `after` is `before` with an adapter, their base is loaded once."""
    bare = after.model_ref.model_copy(update={"adapter": None})
    if before.job is not after.job or not before.model_ref.is_same(bare):
        new = measure(after, device, say)
        return measure(before, device, say), new

    def without_and_with(base: Any) -> tuple[Measurement, Measurement]:
        old = _measure(base, before, say)
        free_memory()
        _announce(after, say)
        return old, _measure(with_adapter(base, after.model_ref, after.job), after, say)

    _announce(before, say)
    return with_model(before.model_ref, before.job, device, without_and_with)


def _announce(side: Side, say: Reporter) -> None:
    message = (
        f"Measuring {side.model_ref.name}: {len(side.scored)} examples to score and "
        f"{len(side.prompts)} prompts to answer."
    )
    say(Note(type="evaluating", message=message))


def _measure(model: Any, side: Side, say: Reporter) -> Measurement:
    job, found = side.job, Measurement()
    budget = max(job.spec.training.micro_batch_tokens or 0, FEWEST_PASS_TOKENS)
    if job.images:
        keep_features(model)

    def scored(score: Callable[[int], SequenceScores]) -> SequenceScores:
        scores = _in_less_memory(lambda part: score(budget // part))
        if not np.isfinite(scores.values).all():
            raise TuneryError(
                f"The output of {side.model_ref.name} is NaN or infinite: its weights are damaged, "
                "or too large for float16. Use an earlier checkpoint, or another dtype.",
                code="model_damaged",
                param="model",
            )
        return scores

    if len(side.scored):
        score = partial(score_held_out, model, job, say=say)
        found.scored = scored(partial(score, side.scored.examples))
        if swapped := side.swapped(side.scored):
            found.swapped_scored = scored(partial(score, swapped))
    if side.reads_general_text:
        texts = general_examples(job.tokenizer, context_length(model.config) or 512)
        batch = collate(texts, job.tokenizer.pad_token_id)
        found.general = scored(lambda tokens: score_once(batch, scorer(model, job, tokens)))
    if len(side.prompts):
        prompts = list(side.prompts.examples)
        try:
            found.answers = _answers(model, prompts, job, budget, say)
            if not found.scored and (swapped := side.swapped(side.prompts)):
                found.swapped_answers = _answers(model, swapped, job, budget, say)
        except Exception as error:
            if not job.spec.trains:
                raise
            found.error = as_report_error(error)
    return found


def _answers(model: Any, prompts: Examples, job: Job, budget: int, say: Reporter) -> list[Answer]:
    planned = job.plan.evaluation
    at_once = (planned.answered_at_once if planned else job.plan.sampled_at_once) or 1
    return _in_less_memory(
        lambda part: generate(model, prompts, job, -(-at_once // part), budget // part, say)
    )


def as_report_error(error: Exception) -> EvaluationError:
    if not isinstance(error, TuneryError):
        traceback.print_exception(error)
    return EvaluationError(**Failed.of(error).model_dump(exclude={"kind"}))


def _in_less_memory(work: Callable[[int], Found]) -> Found:
    """Retries `work` with smaller batches when memory runs out. Its argument is the divisor."""
    for part in (1, 4):
        try:
            return work(part)
        except Exception as error:
            if explain(error).code != "out_of_memory":
                raise
        free_memory()
    return work(2**40)
