"""Makes the plan of a `predict` job: its rows, the length of completions, memory and disk."""

from dataclasses import replace

from core.data.inference import Conversations
from core.data.prepare import PreparedData
from core.engine.sampler import check_can_sample
from core.errors import TuneryError, unsupported
from core.planning.diffusion import DiffusionPlanner
from core.planning.draft import Draft
from core.planning.frozen_models import as_plan_fields, find_frozen_models
from core.planning.grading import GraderTrials
from core.planning.load import describe_load, fit_to_device
from core.planning.predictions.columns import with_prompt_column
from core.planning.predictions.rows import RowPass
from core.planning.predictions.texts import TextPass
from core.planning.timing import estimate_time
from core.sizing.memory import Adapter, Load, peak_memory
from core.sizing.precision import device_needs
from core.sizing.shape import Shape
from core.spec.data_summary import DataSummary
from core.spec.diffusion import MAX_REPLY_LENGTH, Denoiser, SamplerChanges
from core.spec.plan import EvaluationPlan, FrozenModel, Plan
from core.spec.predictions import PredictionPlan
from core.spec.vocabulary import Vocabulary

FEWEST_NEW_TOKENS, MOST_NEW_TOKENS = 256, 4096  # the bounds of the default limit
THINKING_TOKENS = 1024  # the least default for a model that thinks first
PREFILL_TOKENS = 2048
_BYTES_PER_TOKEN = 8  # a generous figure for text as JSON
_BYTES_PER_ROW = 400  # the added columns' names, and the scores


def plan_predictions(
    draft: Draft, vocabulary: Vocabulary, masks: DiffusionPlanner | None, shape: Shape
) -> Plan:
    """Returns the plan, without its warnings."""
    spec, task = draft.spec, draft.task
    assert spec.data
    _check_writes_text(draft)
    frozen = find_frozen_models(spec, task, "report")
    spec.evaluation = spec.evaluation.model_copy()
    denoiser = _denoiser(draft, vocabulary, masks) if masks else None
    rows: RowPass
    if draft.start.head == "labels":
        rows = TextPass(draft, vocabulary)
        summary = rows.run()
    else:
        spec.data = with_prompt_column(
            spec.data, task, draft.note, takes_images=draft.images.takes_images
        )
        rows, summary = _read(draft, vocabulary, room=spec.max_new_tokens if denoiser else 1)

    load = _fit(draft, shape, summary, frozen, denoiser)
    spec.training.micro_batch_tokens = spec.training.micro_batch_tokens or load.tokens
    memory, lengths = peak_memory(shape, load), rows.reference_lengths
    usual = sum(length * count for length, count in lengths.items()) // max(lengths.total(), 1)
    plan = Plan(
        **dict(summary),
        spec=spec,
        start=draft.start,
        vocabulary=vocabulary,
        diffusion=denoiser,
        steps=summary.rows.read,
        sampled_at_once=load.sampled_at_once or None,
        prediction=PredictionPlan(
            added_columns=rows.added_columns(),
            references=lengths.total(),
            expected_tokens=min(usual + 1 if usual else FEWEST_NEW_TOKENS, spec.max_new_tokens),
        ),
        evaluation=EvaluationPlan.model_validate(as_plan_fields(frozen)),
        parameters=shape.parameters,
        trainable_parameters=0,
        lora=None,
        dtype=spec.dtype,
        export_dtype=spec.export_dtype,
        attention=spec.attention,
        device=device_needs(draft.device, load, memory),
        memory_bytes=memory,
        disk_bytes=_disk_needed(draft, rows, summary),
        warnings=[],
    )
    estimate_time(plan, draft.model, shape, load, draft.device)
    return plan


def _check_writes_text(draft: Draft) -> None:
    if draft.start.head == "score":
        raise unsupported(
            "model",
            f"'{draft.spec.model}' is a reward model, which writes no text. To score a language "
            'model\'s completions with it, name it in a "reward_model" grader under '
            'evaluation.graders. To measure it on pairs, use "algorithm": "evaluate".',
        )
    if draft.start.head == "tokens":
        check_can_sample(draft.model)


def _denoiser(draft: Draft, vocabulary: Vocabulary, masks: DiffusionPlanner) -> Denoiser:
    """Returns how to sample from a diffusion model. `max_new_tokens` is its number of masks."""
    spec, asked = draft.spec, draft.spec.evaluation
    denoiser = masks.finish(spec, vocabulary, None, draft.note)
    assert denoiser.sampler.reply_length
    usual = min(denoiser.sampler.reply_length, spec.training.max_length // 2)
    asked.max_new_tokens = asked.max_new_tokens or usual
    if asked.max_new_tokens > (most := min(MAX_REPLY_LENGTH, spec.training.max_length - 1)):
        raise unsupported("evaluation.max_new_tokens", f"The most is {most} masks. Lower this.")
    if "temperature" not in asked.model_fields_set:
        asked.temperature = denoiser.sampler.temperature
    return denoiser.changed(SamplerChanges(reply_length=asked.max_new_tokens))


def _read(draft: Draft, vocabulary: Vocabulary, room: int) -> tuple[RowPass, DataSummary]:
    """Reads the rows, tries the graders on them, and settles the length of completions."""
    spec, asked = draft.spec, draft.spec.evaluation
    trials = GraderTrials(asked.graders, draft.task, "evaluation.graders")
    with trials.grader_set:
        rows = RowPass(draft, vocabulary, trials, room)
        summary = rows.run()
        longest = max(rows.reference_lengths, default=0)
        fewest = THINKING_TOKENS if _may_think(draft, vocabulary, summary) else FEWEST_NEW_TOKENS
        default = min(max(longest * 3 // 2, fewest), MOST_NEW_TOKENS)
        limit = asked.max_new_tokens = min(
            asked.max_new_tokens or default, spec.training.max_length - 1
        )
        trials.warn(spec, draft.tokenizer, draft.note)
    if longest >= limit:
        draft.note(
            f"A row's own completion has {longest} tokens, so one like it would be cut off at "
            f"evaluation.max_new_tokens ({limit})."
        )
    if (left := spec.training.max_length - summary.lengths.max) < limit:
        draft.note(
            f"The longest prompt leaves room for only {left} tokens of completion, within "
            f"{spec.training.max_length} tokens (training.max_length, or the model's context)."
        )
    return rows, summary


def _may_think(draft: Draft, vocabulary: Vocabulary, summary: DataSummary) -> bool:
    """Whether the template knows thinking, and has not closed the thought in the prompt."""
    thinking = Conversations(draft.tokenizer, vocabulary, None).reply_format.thinking
    prompt = "".join(span.text for span in summary.preview[0].spans)
    return thinking is not None and thinking.split_prompt(prompt)[1] in ("none", "open")


def _fit(
    draft: Draft,
    shape: Shape,
    summary: DataSummary,
    frozen: list[FrozenModel],
    denoiser: Denoiser | None,
) -> Load:
    """Returns the load that writes as many completions at once as the device has room for."""
    longest = summary.lengths.max + draft.spec.max_new_tokens
    if is_classifier := draft.start.head == "labels":  # It cuts long texts, and samples nothing.
        longest = min(longest, draft.spec.training.max_length)
    data = PreparedData(summary, longest, max(longest, PREFILL_TOKENS), has_conversations=True)
    load = replace(
        describe_load(draft, Adapter(0, 0, 0), data, frozen),
        sampled_at_once=0 if is_classifier else summary.rows.used,
        block=min(denoiser.sampler.block_size, longest) if denoiser else 0,
    )
    return fit_to_device(draft, shape, load, ["data_parallel"])


def _disk_needed(draft: Draft, rows: RowPass, summary: DataSummary) -> int:
    """Returns the size of the saved completions, predictions, images and list of wrong rows."""
    completion = _BYTES_PER_TOKEN * draft.spec.max_new_tokens + _BYTES_PER_ROW
    needed = 2 * rows.written_bytes + 3 * summary.rows.read * completion + draft.images.stored_bytes
    if needed + rows.written_bytes > (free := draft.task.free_disk_bytes):
        raise TuneryError(
            f"The predictions may need {needed / 2**30:.2f} GiB, and the disk under TUNERY_HOME "
            f"has {free / 2**30:.2f} GiB free. Delete old jobs, or lower "
            "evaluation.max_new_tokens.",
            code="disk_full",
        )
    return needed
