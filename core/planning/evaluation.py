"""Plans the report: which held-out rows are scored, which get completions, and the memory."""

from dataclasses import replace

import numpy as np
from transformers import PreTrainedModel

from core.data.measured import Origins, draw_lots, write_measured
from core.data.mix import rows_in_sources, source_of_rows
from core.engine.sampler import check_can_sample
from core.errors import TuneryError, unsupported
from core.models.config import context_length
from core.planning.draft import Draft
from core.planning.frozen_models import as_plan_fields, find_frozen_models, weight_bytes
from core.planning.prompts import HeldOutPrompts
from core.sizing.fitting import ENOUGH_ANSWERS, HEADROOM
from core.sizing.memory import Adapter, Load, frozen_bytes, peak_memory
from core.sizing.shape import Shape
from core.spec.diffusion import MAX_REPLY_LENGTH, Sampler
from core.spec.evaluation import AUTOMATIC_MEASURES, EvaluationSpec
from core.spec.hardware import Device
from core.spec.objective import HEAD_NAMES, scores_sequences
from core.spec.plan import EvaluationPlan, Plan
from core.spec.report import CompletionKind
from core.workspace.model_refs import default_baseline

FEWEST_GRADED, MOST_GRADED = 100, 500
FEWEST_ANSWERS, MOST_ANSWERS = 8, 32  # for long text
FEWEST_STRUCTURED, MOST_STRUCTURED = 20, 200  # for long JSON or tool calls
SHORT_REPLY = 64  # Completions of up to this many tokens cost little more than their prompts.
# The data is read again as far as the last prompt. For text that is not worth a long wait.
NEAR_ROWS = 20_000
NEW_TOKENS_WITHOUT_REPLY, MOST_NEW_TOKENS = 256, 1024
_HAVE_ONE_RIGHT_FORM = ("labels", "json", "tool_calls")


def plan_evaluation(plan: Plan, draft: Draft, held_out: Origins, shape: Shape, load: Load) -> None:
    """Sets `plan.evaluation`, and fills in the defaults of the spec's `evaluation` section."""
    spec, task = plan.spec, draft.task
    spec.evaluation = asked = spec.evaluation.model_copy()
    plan.evaluation = planned = EvaluationPlan()
    if not spec.trains and spec.baseline is None:
        planned.baseline = default_baseline(plan, task)
    if spec.data is None:
        return
    _check_has_rows(plan)
    trained_rows = plan.steps * spec.training.batch_size
    enough = max(plan.rows.eval, 1)
    if spec.trained_objective:
        enough = max(spec.trained_objective.fewest_measured_rows, trained_rows // 5)
    asked.max_rows = asked.max_rows or enough
    chosen = _draw(plan, held_out.rows, asked.max_rows)
    planned.rows = len(chosen)
    if task.output:
        write_measured(task.output, held_out, chosen)
    if plan.rows.eval > planned.rows:
        draft.note(
            f"{planned.rows} of the {plan.rows.eval} held-out examples are measured. "
            "evaluation.max_rows sets that."
        )

    for field, models in as_plan_fields(find_frozen_models(spec, task, "report")).items():
        setattr(planned, field, models)
    lengths = _plan_prompts(plan, np.unique(held_out.rows[chosen]), draft)
    planned.prompts = len(lengths)
    if spec.best_needs_completions:
        _check_best_metric(plan)
        _fit_grading_in_training(plan, max(lengths) + spec.tokens_after_prompt, draft, shape, load)
    if lengths:
        _fit_answering(plan, max(lengths) + spec.tokens_after_prompt, draft.device, shape, load)


def _draw(plan: Plan, rows: np.ndarray, most: int) -> np.ndarray:
    """Returns the indices of a seeded sample of held-out rows, with some of every source."""
    return draw_lots(rows, most, plan.spec.training.seed, source_of_rows(plan, rows))


def _check_has_rows(plan: Plan) -> None:
    """Refuses a setting that needs held-out rows, if there are none."""
    spec = plan.spec
    needs = {
        "evaluation.graders": spec.evaluation.graders,
        "training.keep_best": spec.training.keep_best,
        "algorithm": spec.evaluates,
    }
    for param, is_asked in needs.items():
        if is_asked and not plan.rows.eval:
            raise unsupported(
                param, "Nothing is held out to measure. Give data.eval, or raise eval_fraction."
            )


def _plan_prompts(plan: Plan, rows: np.ndarray, draft: Draft) -> list[int]:
    """Chooses and writes the prompts that both models complete. Returns their lengths in tokens."""
    spec, asked = plan.spec, plan.spec.evaluation
    context = context_length(draft.model.config) or 2**40
    if spec.sampling:
        longest = spec.training.max_length - spec.tokens_after_prompt
        if not asked.graders:  # The held-out examples are prompts already.
            return [min(plan.lengths.max, longest)] * len(rows)
        return HeldOutPrompts(plan, draft, rows).write(longest, draft.note)
    if not _can_answer(plan, draft.model):
        return []
    if plan.diffusion:
        _follow_sampler(asked, plan.diffusion.sampler, context)
    if asked.answers == 0 or not len(rows):
        asked.answers = asked.answers or 0
        return []
    prompts = _read_prompts(plan, rows, draft)
    reply = prompts.longest_reply()
    asked.max_new_tokens = asked.max_new_tokens or _default_new_tokens(
        plan, prompts.kind, reply, context
    )
    if asked.max_new_tokens >= context:
        raise unsupported(
            "evaluation.max_new_tokens",
            f"A prompt and its answer must together fit in the model's {context} tokens.",
        )
    if (asked.graders or prompts.kind in _HAVE_ONE_RIGHT_FORM) and reply >= asked.max_new_tokens:
        draft.note(
            f"A held-out reply has {reply} tokens, so an answer like it would be cut off at "
            f"evaluation.max_new_tokens ({asked.max_new_tokens})."
        )
    longest = min(spec.training.max_length, context - asked.max_new_tokens)
    lengths = prompts.write(longest, draft.note)
    assert plan.evaluation
    plan.evaluation.completion_kind = prompts.kind if prompts.compared else None
    return lengths


def _read_prompts(plan: Plan, rows: np.ndarray, draft: Draft) -> HeldOutPrompts:
    """Reads the prompts, and settles how many there are. That depends on what is read, so it reads
    as many as it could need, and keeps a smaller draw of them."""
    asked = plan.spec.evaluation

    def read(among: np.ndarray) -> HeldOutPrompts:
        drawn = among[_draw(plan, among, asked.answers or MOST_GRADED)]
        return HeldOutPrompts(plan, draft, drawn)

    if asked.graders:
        asked.answers = asked.answers or (_cheap_answers(plan) if plan.spec.trains else len(rows))
        return read(rows)
    is_near = rows_in_sources(plan, rows) < NEAR_ROWS
    is_near[: asked.answers or FEWEST_GRADED] = True
    near = rows[is_near]
    prompts = read(near)
    if prompts.kind not in _HAVE_ONE_RIGHT_FORM:
        rows = near
    elif len(near) < len(rows):  # A file may be sorted by its labels.
        prompts = read(rows)
    asked.answers = asked.answers or _default_answers(plan, prompts.kind, prompts.longest_reply())
    prompts.keep(rows[_draw(plan, rows, asked.answers)])
    return prompts


def _check_best_metric(plan: Plan) -> None:
    """Refuses a metric for `keep_best` that this job's completions cannot give."""
    spec, planned, param = plan.spec, plan.evaluation, "training.keep_best.metric"
    assert planned
    if plan.diffusion:
        problem = "A diffusion model writes no completions during training. Use loss or accuracy."
        raise unsupported(param, problem)
    if spec.evaluation.graders:
        return
    if planned.completion_kind is None:
        raise unsupported(
            param,
            f"To measure {spec.best_metric}, the model must answer held-out rows that have a "
            "completion of their own, and evaluation.answers must not be 0. Use loss instead.",
        )
    if spec.best_metric not in (suited := AUTOMATIC_MEASURES[planned.completion_kind]):
        raise unsupported(
            param,
            f"The rows' completions were read as {planned.completion_kind}. Use "
            f"{' or '.join(suited)}, or name evaluation.graders and use grade.",
        )


def _can_answer(plan: Plan, model: PreTrainedModel) -> bool:
    """Whether the model can generate. If it cannot, a spec that needs completions is refused."""
    asked = plan.spec.evaluation
    try:
        if scores_sequences(plan.start.head):
            raise unsupported("model", f"A {HEAD_NAMES[plan.start.head]} writes no answers.")
        if plan.start.head == "tokens":
            check_can_sample(model)
    except TuneryError as error:
        if asked.graders or asked.answers or plan.spec.objective is None:
            param = "evaluation.graders" if asked.graders else "evaluation.answers"
            raise unsupported(param, f"{error.message} Leave {param} out.") from error
        return False
    return True


def _follow_sampler(asked: EvaluationSpec, sampler: Sampler, context: int) -> None:
    """Takes defaults from a diffusion model's sampler. `max_new_tokens` is its number of masks."""
    assert sampler.reply_length
    asked.max_new_tokens = asked.max_new_tokens or min(sampler.reply_length, context // 2)
    if asked.max_new_tokens > MAX_REPLY_LENGTH:
        raise unsupported("evaluation.max_new_tokens", f"The most is {MAX_REPLY_LENGTH} masks.")
    if "temperature" not in asked.model_fields_set:
        asked.temperature = sampler.temperature


def _cheap_answers(plan: Plan) -> int:
    """Returns a number of completions that gives a narrow interval."""
    affordable = plan.steps * plan.spec.training.batch_size // 10
    return min(max(affordable, FEWEST_GRADED), MOST_GRADED) if plan.spec.trains else MOST_GRADED


def _default_answers(plan: Plan, kind: CompletionKind | None, longest_reply: int) -> int:
    """Returns how many completions to generate with no grader, at a small share of the job."""
    spec, rows_each = plan.spec, 50
    fewest, most = FEWEST_ANSWERS, MOST_ANSWERS
    if plan.diffusion:  # Each pass of each model costs a third as much as training on the row.
        rows_each = max(rows_each, 7 * (plan.diffusion.sampler.steps or spec.max_new_tokens))
    elif kind and longest_reply <= SHORT_REPLY:
        return _cheap_answers(plan)
    elif kind in _HAVE_ONE_RIGHT_FORM or spec.best_needs_completions:
        fewest, most = FEWEST_STRUCTURED, MOST_STRUCTURED
    affordable = plan.steps * spec.training.batch_size // rows_each
    return min(max(affordable, fewest), most) if spec.trains else most


def _default_new_tokens(
    plan: Plan, kind: CompletionKind | None, longest_reply: int, context: int
) -> int:
    """Returns a length limit that leaves room for completions like the rows' own."""
    spec = plan.spec
    room = longest_reply * 3 // 2 + 8 if longest_reply else NEW_TOKENS_WITHOUT_REPLY
    most = MOST_NEW_TOKENS
    must_end = kind in _HAVE_ONE_RIGHT_FORM or 0 < longest_reply <= SHORT_REPLY
    if not (spec.evaluation.graders or must_end or spec.best_needs_completions):
        # Each new token is a forward pass, so a short job can afford few.
        most = min(max(2 * plan.steps, 32), 256) if spec.trains else 256
    return max(min(room, most, context // 2), 1)


def _fit_grading_in_training(
    plan: Plan, longest: int, draft: Draft, shape: Shape, load: Load
) -> None:
    """Chooses how many completions training samples at once, beside all that it holds."""
    if plan.spec.sampling:  # It samples such completions at every step.
        return
    assert plan.evaluation
    sampling = replace(load, longest=max(longest, load.longest))

    def peak_with(answers: int) -> int:
        return peak_memory(shape, replace(sampling, sampled_at_once=answers))

    room = max(plan.memory_bytes, HEADROOM * draft.device.memory_bytes)
    at_once = min(plan.evaluation.prompts, ENOUGH_ANSWERS[load.kind])
    while at_once > 1 and peak_with(at_once) > room:
        at_once //= 2
    if (needed := peak_with(at_once)) > draft.device.memory_bytes:
        raise TuneryError(
            f"Sampling during training needs about {needed / 2**30:.1f} GiB, and the largest "
            f"device has {draft.device.memory_bytes / 2**30:.1f} GiB. Lower "
            "evaluation.max_new_tokens, or keep the best checkpoint by loss.",
            code="does_not_fit",
            param="training.keep_best.metric",
        )
    plan.sampled_at_once = at_once
    plan.memory_bytes = plan.device.memory_bytes = max(plan.memory_bytes, needed)


def _fit_answering(plan: Plan, longest: int, device: Device, shape: Shape, load: Load) -> None:
    """Chooses how many completions to generate at once, within the memory that the job has."""
    planned = plan.evaluation
    assert planned
    lone = replace(
        load,
        adapter=Adapter(0, 0, 0),
        checkpointing=True,  # This is the nearest to keeping no activations.
        offloading=False,
        reference=None,
        reward_model_bytes=0,
        longest=longest,
        sampled_at_once=1,
        block=min(plan.diffusion.sampler.block_size, longest) if plan.diffusion else 0,
    )
    needed = peak_memory(shape, lone)
    # The graders' models load after the model has been unloaded, so they reuse its memory.
    graders = weight_bytes(plan.frozen_models("report"), plan.dtype)
    needed += max(graders - frozen_bytes(shape, plan.dtype, lone.quantization), 0)
    room = max(plan.memory_bytes, needed)
    if needed > plan.memory_bytes and plan.spec.evaluation.graders:
        if needed > device.memory_bytes:
            raise TuneryError(
                f"Grading needs about {needed / 2**30:.1f} GiB, and the largest device has "
                f"{device.memory_bytes / 2**30:.1f} GiB. Lower evaluation.max_new_tokens, "
                "or choose a smaller reward model or judge.",
                code="does_not_fit",
                param="evaluation",
            )
        plan.memory_bytes = plan.device.memory_bytes = needed
    at_once = min(planned.prompts, ENOUGH_ANSWERS[lone.kind])
    if not plan.spec.trains:  # There is no memory from training to reuse, so it asks for more.
        room = max(room, int(0.9 * device.memory_bytes))

    def peak_with(answers: int) -> int:
        return peak_memory(shape, replace(lone, sampled_at_once=answers))

    while at_once > 1 and peak_with(at_once) > room:
        at_once //= 2
    planned.answered_at_once = at_once
    if not plan.spec.trains:
        plan.memory_bytes = plan.device.memory_bytes = max(plan.memory_bytes, peak_with(at_once))
