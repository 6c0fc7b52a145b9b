"""Warnings about a plan that will run, but may not be what was meant."""

from collections.abc import Iterator

from core.data.mix import measured_sources
from core.data.shapes.faults import listed
from core.fixes import propose
from core.models.config import context_length, load_config
from core.sizing.memory import CALIBRATIONS
from core.spec.job import TrainingSpec
from core.spec.judge import JudgeGrader
from core.spec.plan import Plan


def advise(plan: Plan) -> Iterator[str]:
    """Yields the warnings that can be read from a finished plan."""
    if plan.spec.trains:
        yield from _on_training(plan)
    if plan.spec.data and plan.spec.data.max_rows:
        yield from _on_row_limit(plan, plan.spec.data.max_rows)
    yield from _on_sources(plan)
    yield from _on_judges(plan)
    if plan.spec.evaluates:
        yield from _on_evaluating(plan)
    is_given_plain = plan.vocabulary.template == "plain" and plan.spec.chat_template is None
    if is_given_plain and plan.start.head != "labels":
        yield "The model has no chat template, so it gets `plain`, which travels with the export."
    if not CALIBRATIONS[plan.device.kind].is_measured:
        yield "The memory estimate is unmeasured on GPUs: it has not been compared with a real one."


def _on_sources(plan: Plan) -> Iterator[str]:
    if not plan.spec.trains:
        return
    if names := [each.name for each in plan.sources if each.source == "train" and not each.train]:
        yield (
            f"Nothing is trained on from {listed(names)}: every prompt there is also in another "
            "source, and was held out. Give data.eval, or another training.seed."
        )
    if plan.rows.eval and (names := [e.name for e in measured_sources(plan) if not e.eval]):
        yield (
            f"Nothing is held out from {listed(names)}, so the report has no figures for that. "
            "To measure every source, give data.eval."
        )


def _on_judges(plan: Plan) -> Iterator[str]:
    spec = plan.spec
    if spec.sampling and spec.trains:
        for grader in spec.sampling.graders:
            if isinstance(grader, JudgeGrader) and grader.label in plan.judges:
                together = spec.sampling.group_size if grader.mode == "rank" else 1
                yield from _on_context_of_judge(plan, grader, together)
    for grader in [*(spec.sampling.graders if spec.sampling else []), *spec.evaluation.graders]:
        if plan.images and isinstance(grader, JudgeGrader):
            yield (
                f"The judge '{grader.label}' does not see the rows' images. Its rubric must say "
                "what is right, for example with {reference} or a column."
            )


def _on_context_of_judge(plan: Plan, grader: JudgeGrader, completions: int) -> Iterator[str]:
    """Warns if long completions would end the job. The judge's tokens may differ a little."""
    start = plan.judges[grader.label]
    context = context_length(load_config(start.base, start.config_overrides))
    most = plan.lengths.max + completions * plan.spec.tokens_after_prompt + grader.max_tokens
    if context and most > context:
        yield (
            f"The judge '{grader.label}' may need over {most} tokens for one request, and its "
            f"context is {context}. The job would then fail. Lower its max_tokens or the "
            "algorithm's max_new_tokens, or choose a judge with a longer context."
        )


def _on_row_limit(plan: Plan, limit: int) -> Iterator[str]:
    if plan.rows.read >= limit:
        yield (
            f"At most the first {limit} rows of each file are read, because of "
            "data.max_rows. To read them all, set "
            + propose("data.max_rows", None, '"max_rows": null under "data"')
            + "."
        )


def _on_evaluating(plan: Plan) -> Iterator[str]:
    rows = plan.rows
    if rows.rejected:
        yield f"{rows.rejected} of {rows.read} rows are left out: see `rejections`."
    if plan.truncation.trained_tokens:
        yield f"training.max_length cuts {plan.truncation.trained_tokens} reply tokens."
    if rows.train:
        yield (
            f"Only the {rows.eval} examples that training would hold out of data.train are "
            "evaluated. To evaluate on a whole file, give it as data.eval."
        )
    if plan.spec.objective is None and not plan.spec.evaluation.graders:
        yield "The rows have no replies, so only evaluation.graders could give a verdict."


def _on_training(plan: Plan) -> Iterator[str]:
    rows, training, algorithm = plan.rows, plan.spec.training, plan.spec.trained_objective
    assert algorithm
    if rows.rejected:
        yield f"{rows.rejected} of {rows.read} rows are left out: see `rejections`."
    if training.max_steps and training.epochs != TrainingSpec().epochs:
        yield (
            f"training.epochs ({training.epochs:g}) is ignored, because training.max_steps "
            f"({training.max_steps}) is set. To train by epochs, set "
            + propose("training.max_steps", None)
            + "."
        )
    yield from algorithm.warnings(rows)
    if plan.truncation.trained_tokens:
        writes = plan.start.head != "score"
        yield (
            f"{plan.truncation.rows} rows are longer than training.max_length "
            f"({training.max_length}), which cuts {plan.truncation.trained_tokens} reply tokens. "
            + ("A reply that is cut does not teach the model to stop. " * writes)
            + f"The longest row has {plan.lengths.max} tokens."
            + " To cut nothing, set "
            + propose(
                "training.max_length",
                plan.lengths.max,
                f'"training.max_length": {plan.lengths.max}',
            )
            + "."
        )
    if rows.duplicates:
        yield f"{rows.duplicates} training examples repeat an earlier one."
    if rows.eval_overlap:
        yield (
            f"{rows.eval_overlap} of {rows.eval} held-out examples have a prompt that is also "
            "trained on, so the held-out figures will flatter the model."
        )
    if not rows.eval:
        yield "Nothing is held out, so the report cannot tell whether the model improved."
    measures = -(-plan.steps // (training.eval_every or plan.steps))
    if training.keep_best and (training.keep_best.patience or 0) + 1 >= measures:
        effect = "stop early" if training.keep_best.patience else "choose a checkpoint"
        every = max(plan.steps // ((training.keep_best.patience or 0) + 4), 1)
        example = " For example, set " + propose("training.eval_every", every) + "."
        yield (
            f"{measures} held-out measures are too few to {effect}. Lower training.eval_every."
            + (example if every < (training.eval_every or plan.steps) else "")
        )
    if (training.warmup_steps or 0) >= plan.steps:
        yield (
            f"The warm-up ends at step {training.warmup_steps} and the run at step {plan.steps}, "
            "so the learning rate never reaches its peak. "
            "For a shorter one, set " + propose("training.warmup_steps", plan.steps // 10) + "."
        )
