"""Plans the report: which held-out rows are scored, which get completions, and the memory."""

from dataclasses import replace

import numpy as np
from transformers import PreTrainedModel

from core.data.measured import Origins, draw_lots, write_measured
from core.engine.sampler import check_can_sample
from core.errors import TuneryError, unsupported
from core.models.config import context_length
from core.planning.draft import Draft
from core.planning.frozen_models import as_plan_fields, find_frozen_models, weight_bytes
from core.planning.prompts import HeldOutPrompts
from core.sizing.fitting import ENOUGH_ANSWERS
from core.sizing.memory import Adapter, Load, frozen_bytes, peak_memory
from core.sizing.shape import Shape
from core.spec.diffusion import MAX_REPLY_LENGTH, Sampler
from core.spec.evaluation import EvaluationSpec
from core.spec.hardware import Device
from core.spec.plan import EvaluationPlan, Plan
from core.workspace.model_refs import default_baseline

FEWEST_MEASURED_ROWS = 200
FEWEST_GRADED, MOST_GRADED = 100, 500
FEWEST_ANSWERS, MOST_ANSWERS = 4, 32
# The data is read again as far as the last prompt. Without graders that is not worth a long wait.
NEAR_ROWS = 20_000
NEW_TOKENS_WITHOUT_REPLY, MOST_NEW_TOKENS = 256, 1024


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
    enough = max(FEWEST_MEASURED_ROWS, trained_rows // 5) if spec.trains else max(plan.rows.eval, 1)
    asked.max_rows = asked.max_rows or enough
    chosen = draw_lots(held_out.rows, asked.max_rows, spec.training.seed)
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
    if lengths:
        _fit_answering(plan, max(lengths) + spec.max_new_tokens, draft.device, shape, load)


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
        longest = spec.training.max_length - spec.max_new_tokens
        if not asked.graders:  # The held-out examples are prompts already.
            return [min(plan.lengths.max, longest)] * len(rows)
        return HeldOutPrompts(plan, draft.tokenizer, draft.task, rows).write(longest, draft.note)
    if not _can_answer(plan, draft.model):
        return []
    if plan.diffusion:
        _follow_sampler(asked, plan.diffusion.sampler, context)
    if asked.answers is None:
        asked.answers = _default_answers(plan, len(rows))
    if not (asked.answers and len(rows)):
        return []
    if not asked.graders:
        rows = rows[: max(asked.answers, int((rows < NEAR_ROWS).sum()))]
    rows = rows[draw_lots(rows, asked.answers, spec.training.seed)]
    prompts = HeldOutPrompts(plan, draft.tokenizer, draft.task, rows)
    reply = prompts.longest_reply()
    asked.max_new_tokens = asked.max_new_tokens or _default_new_tokens(plan, reply, context)
    if asked.max_new_tokens >= context:
        raise unsupported(
            "evaluation.max_new_tokens",
            f"A prompt and its answer must together fit in the model's {context} tokens.",
        )
    if asked.graders and reply >= asked.max_new_tokens:
        draft.note(
            f"A held-out reply has {reply} tokens, so an answer like it would be cut off at "
            f"evaluation.max_new_tokens ({asked.max_new_tokens})."
        )
    return prompts.write(min(spec.training.max_length, context - asked.max_new_tokens), draft.note)


def _can_answer(plan: Plan, model: PreTrainedModel) -> bool:
    """Whether the model can generate. If it cannot, a spec that needs completions is refused."""
    asked = plan.spec.evaluation
    try:
        if plan.start.head == "score":
            raise unsupported("model", "A reward model writes no answers.")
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


def _default_answers(plan: Plan, rows: int) -> int:
    """Returns how many completions to generate, at a small share of the cost of training."""
    spec = plan.spec
    if spec.evaluation.graders:
        affordable = plan.steps * spec.training.batch_size // 10
        return min(max(affordable, FEWEST_GRADED), MOST_GRADED) if spec.trains else rows
    if not spec.trains:
        return MOST_ANSWERS
    rows_each = 50
    if plan.diffusion:  # Each pass of each model costs a third as much as training on the row.
        rows_each = max(rows_each, 7 * (plan.diffusion.sampler.steps or spec.max_new_tokens))
    affordable = plan.steps * spec.training.batch_size // rows_each
    return min(max(affordable, FEWEST_ANSWERS), MOST_ANSWERS)


def _default_new_tokens(plan: Plan, longest_reply: int, context: int) -> int:
    """Returns a length limit that leaves room for completions like the rows' own."""
    spec = plan.spec
    room = longest_reply * 3 // 2 + 8 if longest_reply else NEW_TOKENS_WITHOUT_REPLY
    most = MOST_NEW_TOKENS
    if not spec.evaluation.graders:
        # Each new token is a forward pass, so a short job can afford few.
        most = min(max(2 * plan.steps, 32), 256) if spec.trains else 256
    return max(min(room, most, context // 2), 1)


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
                "or choose a smaller reward model.",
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
