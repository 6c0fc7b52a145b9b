"""The evaluation stage: it loads two models in turn, and compares them on the same rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from core.algorithms import algorithm_of
from core.algorithms.measures import HeldOut, SequenceScores, grade_means
from core.data.measured import in_common
from core.episodes.rewards import with_environment
from core.errors import TuneryError
from core.evaluation import figures
from core.evaluation.automatic import add_automatic
from core.evaluation.by_source import BySource
from core.evaluation.held_out import MIN_ROWS_FOR_VERDICT
from core.evaluation.labels import add_labels
from core.evaluation.measuring import Side, as_report_error, measure, measure_both
from core.evaluation.swapped_images import add_swapped_grades, add_swapped_loss
from core.graders import Answer, Grades
from core.models.loading import SPREAD
from core.models.provenance import Provenance
from core.protocol.tasks import HeldOutMeasured, Reporter
from core.spec.graders import Grader
from core.spec.plan import BASELINE_FOLDER, ModelRef, Start
from core.spec.report import Change, Compared, Report
from core.workspace.completions import grader_set
from core.workspace.job import Job
from core.workspace.loading import free_memory, placement, result_of
from core.workspace.model_refs import named_by, start_of

# Training on one task nearly always raises the loss on general text a little. This much raises its
# perplexity by 65%.
FORGETTING_NATS = 0.5


def evaluate(job: Job, weights: Path | None, say: Reporter) -> Report:
    """Returns the report. `weights` is the checkpoint that training chose, if the job trained."""
    # cuDNN's attention would compile again for each shape, and so for each generated token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    report, device = Report.empty(), placement(job)
    before, after = _sides(job, weights, report)
    before = replace(before, is_result=False)
    if not (len(after.scored) or len(after.prompts) or after.reads_general_text):
        return report
    where = "the job's cards" if device == SPREAD else device
    report.compared = Compared(
        before=before.model_ref.name, after=after.model_ref.name, device=where
    )

    is_same = before.model_ref.is_same(after.model_ref) and before.job is after.job
    if is_same:
        old = new = measure(after, device, say)
    else:
        old, new = measure_both(before, after, device, say)
    if old.scored and new.scored:
        reference = _reference(before, device, say) or old.scored
        _add_scores(report, after, old.scored, new.scored, reference)
        if new.swapped_scored:
            sides = (new.scored, new.swapped_scored)
            held_out = (HeldOut(after.scored.examples, scores, reference) for scores in sides)
            own, swapped = map(algorithm_of(job).measure, held_out)
            add_swapped_loss(report, after.scored, own, swapped, say)
    if old.general and new.general:
        report.general_text = figures.token_loss(old.general, new.general)
    report.error = new.error or old.error
    if old.answers and new.answers:
        figures.add_answers(report, old.answers, new.answers, job.spec.evaluation.shown)
        BySource(job.plan, report).add_completions(old.answers, new.answers, after.prompts.rows)
        _grade(after, report, old.answers, new.answers, new.swapped_answers, say)
        if kind := job.plan.evaluation and job.plan.evaluation.completion_kind:
            goal = job.spec.objective  # A student imitates its teacher, and not the rows.
            imitates = bool(goal and goal.data_kind == "replies" and not goal.teaching)
            add_automatic(report, kind, old.answers, new.answers, imitates=imitates)

    _decide(job, report)
    report.notes += _cautions(job, report, is_same=is_same)
    report.notes += BySource(job.plan, report).cautions()
    if weights:
        _complete_the_curve(job, weights, report, say)
    return report


def _sides(job: Job, weights: Path | None, report: Report) -> tuple[Side, Side]:
    if weights:
        after = Side.of(result_of(job, weights), job)
        return replace(after, model_ref=start_of(job.plan, job.task.job_folder)), after
    planned = job.plan.evaluation
    assert planned
    after = Side.of(named_by(job.plan), job)
    if planned.baseline_plan is None:
        assert planned.baseline
        return replace(after, model_ref=planned.baseline), after

    own = {"plan": planned.baseline_plan, "prepared": job.task.prepared / BASELINE_FOLDER}
    before = Side.of(named_by(planned.baseline_plan), Job(job.task.model_copy(update=own)))
    scored, prompts = (
        in_common(before.scored, after.scored),
        in_common(before.prompts, after.prompts),
    )
    lost = max(len(after.scored) - len(scored[1]), len(after.prompts) - len(prompts[1]))
    if lost and not (len(scored[1]) or len(prompts[1])):
        raise TuneryError(
            "No row fits whole in both models' tokens. Raise training.max_length.",
            code="no_usable_rows",
            param="training.max_length",
        )
    if lost:
        report.notes.append(
            f"{lost} examples are left out, which the two tokenizers cut or split differently."
        )
    return (
        replace(before, scored=scored[0], prompts=prompts[0]),
        replace(after, scored=scored[1], prompts=prompts[1]),
    )


def _add_scores(
    report: Report, side: Side, old: SequenceScores, new: SequenceScores, reference: SequenceScores
) -> None:
    """Adds the algorithm's held-out measure, which is the one that training uses."""
    algorithm, examples, rows = algorithm_of(side.job), side.scored.examples, side.scored.rows
    before, after = (algorithm.measure(HeldOut(examples, s, reference)) for s in (old, new))
    figures.add_measures(report, before, after, rows)
    BySource(side.job.plan, report).add_measures(before, after, rows)
    if after.labels:
        add_labels(report, before, after)
    if after.desired_sequences is not None and after.desired_sequences.any():
        report.perplexity = figures.perplexity(old, new, after.desired_sequences, rows)


def _reference(before: Side, device: str, say: Reporter) -> SequenceScores | None:
    """Returns the reference policy's scores, unless that policy is the starting model."""
    job = before.job
    objective, origin = job.spec.objective, job.plan.start.origin
    if not (objective and objective.held_out_reference == "base" and origin):
        return None
    bare = ModelRef(
        name=origin.name,
        base=origin,
        quantization=job.spec.quantization,
        config_overrides=job.plan.start.config_overrides,
    )
    if bare.is_same(before.model_ref):
        return None
    return measure(before.only_scored(bare), device, say).scored


def _grade(
    side: Side,
    report: Report,
    old: list[Answer],
    new: list[Answer],
    swapped: list[Answer] | None,
    say: Reporter,
) -> None:
    """Grades the completions. Both models are unloaded by now, which leaves room for a reward
    model."""
    job, own, planned = side.job, side.job.spec.sampling, side.job.plan.evaluation

    def grades(graders: list[Grader], models: dict[str, Start], param: str) -> list[Grades]:
        with grader_set(job, graders, models, say, param) as running:
            after = running.grade(new)
            if swapped and report.swapped_images is None:
                metric = "reward" if own else "grade"
                add_swapped_grades(report, metric, side.prompts, after, running.grade(swapped), say)
            return [after if old is new else running.grade(old), after]

    try:
        if own:
            both = grades(own.graders, job.plan.reward_models, "algorithm.graders")
            both = list(map(partial(with_environment, job.spec.environment), both, (old, new)))
            held_out = [HeldOut(side.prompts.examples, grades=each) for each in both]
            means = [algorithm_of(job).measure(each).means for each in held_out]
            figures.add_grades(report, job.spec, *means)
            BySource(job.plan, report).add_grades(means[0], means[1], side.prompts.rows)
            free_memory()
        if planned and (graders := job.spec.evaluation.graders):
            both = grades(graders, planned.reward_models, "evaluation.graders")
            means = [grade_means("grade", each) for each in both]
            figures.add_grades(report, job.spec, *means)
            BySource(job.plan, report).add_grades(means[0], means[1], side.prompts.rows)
    except Exception as error:
        if not job.spec.trains:
            raise
        report.error = as_report_error(error)


def _decide(job: Job, report: Report) -> None:
    """Takes the verdict from the one figure that the spec decides on. No other stands in for it."""
    name = job.spec.verdict_metric
    figure: Change | None = report.held_out if name == "loss" else report.measures.get(name)
    if figure and figure.verdict:
        report.verdict, report.decided_by = figure.verdict, name


def _cautions(job: Job, report: Report, *, is_same: bool) -> Iterator[str]:
    decisive = report.measures.get(report.decided_by or "") or report.held_out
    if is_same:
        yield "The model is compared with itself. Name another in algorithm.baseline."
    if report.decided_by and decisive and decisive.rows < MIN_ROWS_FOR_VERDICT:
        yield f"A verdict needs {MIN_ROWS_FOR_VERDICT} examples, and there are {decisive.rows}."
    if job.plan.rows.eval_overlap:
        yield (
            f"{job.plan.rows.eval_overlap} held-out examples have a prompt that is also trained "
            "on, which flatters the result."
        )
    if job.spec.training.keep_best:
        yield (
            "The same held-out examples chose the checkpoint, which flatters it a little. An "
            "`evaluate` job on another file has no such bias."
        )
    if report.general_text and report.general_text.change_low > FORGETTING_NATS:
        rise = report.general_text.after - report.general_text.before
        yield f"The loss on general text is {rise:.2f} nats a token higher: a sign of forgetting."
    stopped = report.measures.get("stopped")
    if stopped and stopped.after < 0.5:
        share = f"Only {stopped.after:.0%}" if stopped.after else "None"
        if job.spec.environment:
            yield (
                f"{1 - stopped.after:.0%} of the episodes were ended by a limit. If the task needs "
                "more, raise max_new_tokens or the limits in algorithm.environment."
            )
            return
        yield (
            f"{share} of the answers ended within {job.spec.max_new_tokens} "
            "tokens. Either the model does not stop, or max_new_tokens is too low for the task."
        )


def _complete_the_curve(job: Job, weights: Path, report: Report, say: Reporter) -> None:
    """Reports the ends of the held-out curve that training left to this stage, to save passes."""
    record = Provenance.read(weights)
    assert record and job.spec.objective
    measures = {
        f"eval_{name}": change
        for name, change in report.measures.items()
        if name in job.spec.objective.metric_names
    }
    ends = {
        "before": not job.plan.measures_in_training,
        "after": not job.spec.training.measures_last_step,
    }
    for end, step in (("before", 0), ("after", record.step)):
        if ends[end] and (report.held_out or measures):
            loss = getattr(report.held_out, end, None)
            metrics = {name: getattr(change, end) for name, change in measures.items()}
            say(HeldOutMeasured(step=step, loss=loss, metrics=metrics))
