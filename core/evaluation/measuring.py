"""All that is asked of one model while it is loaded: scores, answers and the general text."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from core.data.general_text import general_examples
from core.data.measured import PROMPTS, Measured, read_measured
from core.errors import TuneryError, explain
from core.evaluation.answering import generate
from core.evaluation.scoring import Scored, score
from core.graders import Answer
from core.models.config import context_length
from core.protocol.tasks import Failed
from core.spec.plan import ModelRef
from core.spec.report import EvaluationError
from core.workspace.job import Job
from core.workspace.loading import free_memory, with_model

# A pass that keeps no activations fits this many wherever training fitted one row.
FEWEST_PASS_TOKENS = 512
Found = TypeVar("Found")


@dataclass(frozen=True)
class Side:
    """A model, and the held-out rows in its tokens."""

    contender: ModelRef
    job: Job  # whose tokenizer and settings it runs with
    scored: Measured
    prompts: Measured

    @classmethod
    def of(cls, contender: ModelRef, job: Job) -> "Side":
        held_out, objective = read_measured(job.task.prepared), job.spec.objective
        nothing = held_out.only(np.arange(0))
        are_prompts = objective is None or objective.data_kind == "prompts"
        prompts = held_out if objective and are_prompts else nothing  # RL answers them all
        if (job.task.prepared / PROMPTS).is_dir():
            prompts = read_measured(job.task.prepared / PROMPTS)
        return cls(contender, job, nothing if are_prompts else held_out, prompts)

    def only_scored(self, contender: ModelRef) -> "Side":
        return replace(self, contender=contender, prompts=self.prompts.only(np.arange(0)))

    @property
    def reads_general_text(self) -> bool:
        return self.job.spec.evaluation.general_text and self.job.plan.start.head == "tokens"


@dataclass
class Measurement:
    scored: Scored | None = None
    general: Scored | None = None
    answers: list[Answer] | None = None
    error: EvaluationError | None = None  # of generating, which leaves the scores standing


def measure(side: Side, device: str) -> Measurement:
    return with_model(side.contender, side.job, device, lambda model: _measure(model, side))


def _measure(model: Any, side: Side) -> Measurement:
    job, found = side.job, Measurement()
    budget = max(job.spec.training.micro_batch_tokens or 0, FEWEST_PASS_TOKENS)

    def scored(examples: Any) -> Scored:
        scores = _in_less_memory(lambda part: score(model, examples, job, budget // part))
        if not np.isfinite(scores.values).all():
            raise TuneryError(
                f"The output of {side.contender.name} is NaN or infinite: its weights are damaged, "
                "or too large for float16. Use an earlier checkpoint, or another dtype.",
                code="model_damaged",
                param="model",
            )
        return scores

    if len(side.scored):
        found.scored = scored(side.scored.examples)
    if side.reads_general_text:
        found.general = scored(general_examples(job.tokenizer, context_length(model.config) or 512))
    if len(side.prompts):
        prompts, planned = list(side.prompts.examples), job.plan.evaluation
        at_once = (planned.answered_at_once if planned else job.plan.sampled_at_once) or 1
        try:
            found.answers = _in_less_memory(
                lambda part: generate(model, prompts, job, -(-at_once // part), budget // part)
            )
        except Exception as error:
            if not job.spec.trains:
                raise
            found.error = as_report_error(error)
    return found


def as_report_error(error: Exception) -> EvaluationError:
    if not isinstance(error, TuneryError):
        traceback.print_exception(error)
    return EvaluationError(**Failed.of(error).model_dump(exclude={"kind"}))


def _in_less_memory(work: Callable[[int], Found]) -> Found:
    """`work` is told by how much to divide its batches."""
    for part in (1, 4):
        try:
            return work(part)
        except Exception as error:
            if explain(error).code != "out_of_memory":
                raise
        free_memory()
    return work(2**40)
