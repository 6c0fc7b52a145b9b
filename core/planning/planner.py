"""Makes a plan: everything about a job that can be known without loading its weights."""

from core.engine.sampler import check_can_sample
from core.export.formats import FORMATS
from core.fixes import fixes_of
from core.models.config import not_for_text
from core.models.loading import embedding_rows
from core.planning import placement, schedule
from core.planning.adapter import outline
from core.planning.advice import advise
from core.planning.diffusion import DiffusionPlanner
from core.planning.disk import disk_needed, side_bytes
from core.planning.draft import Draft, start_draft
from core.planning.evaluate_job import add_baseline, compare_with_training
from core.planning.evaluation import plan_evaluation
from core.planning.frozen_models import as_plan_fields, find_frozen_models
from core.planning.images import warn_of_blind_graders
from core.planning.labels import check_classifier, settle_labels
from core.planning.learnable import settle_trained_tokens
from core.planning.load import describe_load, fit_to_device
from core.planning.predictions.plan import plan_predictions
from core.planning.reading import read_data
from core.planning.teacher import check_teacher
from core.planning.thinking import with_thinking_if_needed
from core.planning.timing import estimate_time
from core.planning.tokens import plan_vocabulary
from core.protocol.tasks import PlanTask
from core.sizing.memory import peak_memory, trained_parameters
from core.sizing.precision import device_needs
from core.sizing.shape import Shape
from core.spec.plan import Plan

MAX_WARNINGS = 100


@with_thinking_if_needed
def make_plan(task: PlanTask) -> Plan:
    """Plans a job. The quick checks come first, so a mistake shows before the data is read."""
    warnings: dict[str, None] = {}  # a set that keeps its order
    draft = start_draft(task, note=warnings.setdefault)
    spec, start, model, tokenizer = draft.spec, draft.start, draft.model, draft.tokenizer
    for name in spec.exports or []:
        FORMATS[name].check_start(start.head, task.access)
    strategies = placement.strategies(spec, draft.device)
    if spec.objective and spec.objective.sampled_tokens:
        check_can_sample(model)
    check_classifier(draft)
    frozen = find_frozen_models(spec, task, "training")

    # Settle the tokens, read the data, and find out what will train.
    masks = _diffusion_planner(draft)
    vocabulary = plan_vocabulary(draft, masks)
    check_teacher(draft, frozen)
    shape = _shape_of_text_model(draft)
    if spec.prediction:
        return _finished(plan_predictions(draft, vocabulary, masks, shape), draft, warnings)
    data = read_data(draft, vocabulary, masks.reply_length if masks else None)
    draft = settle_labels(draft, data.summary)
    model, shape = draft.model, Shape.of(draft.model)  # A classifier's head now has its size.
    settle_trained_tokens(vocabulary, spec, start, model, tokenizer, data, draft.note)
    denoiser = masks.finish(spec, vocabulary, data.reply_length, draft.note) if masks else None
    lora, adapter = outline(spec, start, model, vocabulary.trained_token_ids, draft.note)

    # Fit the job into the device's memory and onto the disk.
    load = fit_to_device(draft, shape, describe_load(draft, adapter, data, frozen), strategies)
    steps = schedule.count_steps(spec.training, data.summary.rows) if spec.trains else 0
    memory, side_files = peak_memory(shape, load), side_bytes(start, model, tokenizer)
    plan = Plan(
        **dict(data.summary) | as_plan_fields(frozen),
        spec=spec,
        start=start,
        vocabulary=vocabulary,
        diffusion=denoiser,
        steps=steps,
        sampled_at_once=load.sampled_at_once or None,
        parameters=shape.parameters,
        trainable_parameters=trained_parameters(shape, load),
        lora=lora,
        dtype=spec.dtype,
        export_dtype=spec.export_dtype,
        attention=spec.attention,
        device=device_needs(draft.device, load, memory),
        memory_bytes=memory,
        disk_bytes=disk_needed(spec, start, shape, load, steps, side_files, task),
        warnings=[],
    )

    _try_exports(plan, draft)

    # Settle the learning rate, plan the report, and estimate the time.
    schedule.resolve_training(plan, shape.hidden, load, draft.note)
    plan_evaluation(plan, draft, data.held_out, shape, load)
    estimate_time(plan, model, shape, load, draft.device)
    return _finished(plan, draft, warnings)


def _try_exports(plan: Plan, draft: Draft) -> None:
    """Lets each export format try the job's first rows. A merge has those of the job it merges."""
    spec, task = draft.spec, draft.task
    if not spec.trains and spec.makes_model and task.parent and task.parent.plan:
        plan.merged_sample = task.parent.plan.training_sample
    for name in spec.exports or []:
        FORMATS[name].try_out(plan, draft.tokenizer, task.access)


def _finished(plan: Plan, draft: Draft, warnings: dict[str, None]) -> Plan:
    """Gathers the warnings, plans a named baseline, and saves the tokenizer."""
    task = draft.task
    plan.warnings = [*list(warnings)[:MAX_WARNINGS], *advise(plan)]
    plan.warnings += [*warn_of_blind_graders(plan), *compare_with_training(plan, task)]
    add_baseline(plan, task, make_plan)
    plan.fixes = fixes_of([*plan.warnings, *(each.reason for each in plan.rejections)])
    if task.output:
        draft.tokenizer.save_pretrained(task.output / "tokenizer")
    return plan


def _diffusion_planner(draft: Draft) -> DiffusionPlanner | None:
    if draft.start.head != "masks":
        return None
    rows = embedding_rows(draft.model)
    return DiffusionPlanner(draft.spec, draft.start, rows, draft.tokenizer, draft.task.parent)


def _shape_of_text_model(draft: Draft) -> Shape:
    """Returns the model's shape, or refuses a model that cannot run on text alone."""
    shape = Shape.of(draft.model)
    if shape.activations.refuses_text:
        reason = f"it raises {shape.activations.trace_error}"
        raise not_for_text(draft.start.base, draft.model, reason)
    return shape
