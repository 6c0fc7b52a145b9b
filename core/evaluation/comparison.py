"""The evaluation stage, top to bottom: two models, loaded in turn, on the same held-out rows."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from core.data.measured import in_common
from core.errors import TuneryError
from core.evaluation import figures
from core.evaluation.held_out import MIN_ROWS_FOR_VERDICT
from core.evaluation.measuring import Measurement, Side, as_report_error, measure
from core.evaluation.scoring import Scored
from core.graders import Answer, GraderSet
from core.graders.reward_model import RewardModels
from core.models.loading import SPREAD
from core.models.provenance import Provenance
from core.protocol.tasks import HeldOutMeasured, Note, Reporter
from core.spec.algorithms import Evaluate
from core.spec.graders import Grader
from core.spec.plan import BASELINE_FOLDER, ModelRef, Start
from core.spec.preferences import Dpo, Kto
from core.spec.reinforcement import Online
from core.spec.report import Change, Compared, Report
from core.workspace.job import Job
from core.workspace.loading import free_memory, placement, result_of
from core.workspace.model_refs import named_by, start_of

# Training on one task nearly always costs a little here. This is a perplexity 65% higher.
FORGETTING_NATS = 0.5


def evaluate(job: Job, weights: Path | None, say: Reporter) -> Report:
    """`weights` is the checkpoint that training chose. An `evaluate` job has none."""
    # cuDNN's attention compiles anew for each shape, and so for each token of an answer.
    torch.backends.cuda.enable_cudnn_sdp(False)
    report, device = Report.empty(), placement(job)
    before, after = _sides(job, weights, report)
    if not (len(after.scored) or len(after.prompts) or after.reads_general_text):
        return report
    where = "the job's cards" if device == SPREAD else device
    report.compared = Compared(
        before=before.contender.name, after=after.contender.name, device=where
    )

    new = _measure(after, device, say)
    is_same = before.contender.is_same(after.contender) and before.job is after.job
    old = new if is_same else _measure(before, device, say)
    if old.scored and new.scored:
        reference = _reference(before, device, say) or old.scored
        sides = [old.scored, new.scored]
        figures.add_scores(report, job.spec.objective, after.scored, sides, reference)
    if old.general and new.general:
        report.general_text = figures.token_loss([old.general, new.general])
    report.error = new.error or old.error
    if old.answers and new.answers:
        figures.add_answers(report, old.answers, new.answers, job.spec.evaluation.shown)
        _grade(job, report, old.answers, new.answers, say)

    _decide(job, report)
    report.notes += _cautions(job, report, is_same=is_same)
    if weights:
        _complete_the_curve(job, weights, report, say)
    return report


def _sides(job: Job, weights: Path | None, report: Report) -> tuple[Side, Side]:
    if weights:
        after = Side.of(result_of(job, weights), job)
        return replace(after, contender=start_of(job.plan, job.task.job_folder)), after
    planned = job.plan.evaluation
    assert planned
    after = Side.of(named_by(job.plan), job)
    if planned.baseline_plan is None:
        assert planned.baseline
        return replace(after, contender=planned.baseline), after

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


def _measure(side: Side, device: str, say: Reporter) -> Measurement:
    message = (
        f"Measuring {side.contender.name}: {len(side.scored)} examples to score and "
        f"{len(side.prompts)} prompts to answer."
    )
    say(Note(type="evaluating", message=message))
    return measure(side, device)


def _reference(before: Side, device: str, say: Reporter) -> Scored | None:
    """The reference policy's scores, where that is not the starting model."""
    job = before.job
    objective, origin = job.spec.objective, job.plan.start.origin
    if not (isinstance(objective, Dpo | Kto) and objective.reference == "base" and origin):
        return None
    bare = ModelRef(
        name=origin.name,
        base=origin,
        quantization=job.spec.quantization,
        config_overrides=job.plan.start.config_overrides,
    )
    if bare.is_same(before.contender):
        return None
    return _measure(before.only_scored(bare), device, say).scored


def _grade(job: Job, report: Report, old: list[Answer], new: list[Answer], say: Reporter) -> None:
    """Once both models are unloaded, so that a reward model has their memory."""

    def by(total: str, graders: list[Grader], models: dict[str, Start], param: str) -> None:
        scorer = RewardModels(
            models,
            job.plan.dtype,
            job.device,
            job.spec.training.micro_batch_tokens or 1,
            lambda text: say(Note(type="reward_model", level="warn", message=text)),
        )
        with GraderSet(graders, job.task.access, scorer.score, param, say) as panel:
            after = panel.grade(new)
            before = after if old is new else panel.grade(old)
        figures.add_grades(report, total, graders, before, after)

    objective, planned = job.spec.objective, job.plan.evaluation
    try:
        if isinstance(objective, Online):
            by("reward", objective.graders, job.plan.reward_models, "algorithm.graders")
            free_memory()
        if planned and job.spec.evaluation.graders:
            by("grade", job.spec.evaluation.graders, planned.reward_models, "evaluation.graders")
    except Exception as error:
        if not job.spec.trains:
            raise
        report.error = as_report_error(error)


def _decide(job: Job, report: Report) -> None:
    """By one figure, chosen from the spec alone. If that is missing, no other stands in."""
    algorithm, objective = job.spec.algorithm, job.spec.objective
    name = "reward" if isinstance(objective, Online) else "loss"
    if isinstance(algorithm, Evaluate) and algorithm.baseline and isinstance(objective, Dpo | Kto):
        name = "accuracy"  # the loss rises with any drift from the reference, whichever is better
    if job.spec.evaluation.graders:
        name = "grade"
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
        yield (
            f"{share} of the answers ended within {job.spec.max_new_tokens} "
            "tokens. Either the model does not stop, or max_new_tokens is too low for the task."
        )


def _complete_the_curve(job: Job, weights: Path, report: Report, say: Reporter) -> None:
    """Training leaves out the held-out passes that this stage was going to make anyway."""
    record = Provenance.read(weights)
    assert record
    measures = {
        f"eval_{name}": change
        for name, change in report.measures.items()
        if name.partition("/")[0] in ("accuracy", "reward")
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
