"""Planning the report: which held-out rows are scored and answered, and at what cost."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from core.data.measured import Origins, draw_lots, write_measured
from core.engine.sampler import check_can_sample
from core.errors import TuneryError, unsupported
from core.models.config import context_length, load_config, skeleton
from core.planning.grading import find_reward_models
from core.planning.prompts import HeldOutPrompts
from core.protocol.tasks import PlanTask
from core.sizing.fitting import ENOUGH_ANSWERS
from core.sizing.memory import Adapter, Load, frozen_bytes, peak_memory
from core.sizing.shape import Shape
from core.spec.diffusion import MAX_REPLY_LENGTH, Sampler
from core.spec.evaluation import EvaluationSpec
from core.spec.hardware import Device
from core.spec.plan import EvaluationPlan, Plan
from core.spec.reinforcement import Online
from core.workspace.model_refs import default_baseline

FEWEST_MEASURED_ROWS = 200
FEWEST_GRADED, MOST_GRADED = 100, 500
FEWEST_ANSWERS, MOST_ANSWERS = 4, 32
# The data is read again as far as the last prompt. Without graders that is not worth a long wait.
NEAR_ROWS = 20_000
NEW_TOKENS_WITHOUT_REPLY, MOST_NEW_TOKENS = 256, 1024


@dataclass(frozen=True)
class Setting:
    """What the planner has found so far."""

    task: PlanTask
    model: PreTrainedModel  # its skeleton
    tokenizer: PreTrainedTokenizerBase
    shape: Shape
    load: Load
    device: Device
    note: Callable[[str], None]


def plan_evaluation(plan: Plan, held_out: Origins, setting: Setting) -> None:
    """Sets `plan.evaluation`, and resolves the spec's."""
    spec, task = plan.spec, setting.task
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
        setting.note(
            f"{planned.rows} of the {plan.rows.eval} held-out examples are measured. "
            "evaluation.max_rows sets that."
        )

    planned.reward_models = find_reward_models(asked.graders, task, "evaluation.graders")
    lengths = _plan_prompts(plan, np.unique(held_out.rows[chosen]), setting)
    planned.prompts = len(lengths)
    if lengths:
        _fit_answering(plan, max(lengths) + spec.max_new_tokens, setting)


def _check_has_rows(plan: Plan) -> None:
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


def _plan_prompts(plan: Plan, rows: np.ndarray, setting: Setting) -> list[int]:
    """Returns their lengths."""
    spec, asked = plan.spec, plan.spec.evaluation
    context = context_length(setting.model.config) or 2**40
    if isinstance(spec.objective, Online):
        longest = spec.training.max_length - spec.max_new_tokens
        if not asked.graders:  # the held-out examples are the prompts
            return [min(plan.lengths.max, longest)] * len(rows)
        return HeldOutPrompts(plan, setting.tokenizer, setting.task, rows).write(
            longest, setting.note
        )
    if not _can_answer(plan, setting.model):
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
    prompts = HeldOutPrompts(plan, setting.tokenizer, setting.task, rows)
    reply = prompts.longest_reply()
    asked.max_new_tokens = asked.max_new_tokens or _default_new_tokens(plan, reply, context)
    if asked.max_new_tokens >= context:
        raise unsupported(
            "evaluation.max_new_tokens",
            f"A prompt and its answer must together fit in the model's {context} tokens.",
        )
    if asked.graders and reply >= asked.max_new_tokens:
        setting.note(
            f"A held-out reply has {reply} tokens, so an answer like it would be cut off at "
            f"evaluation.max_new_tokens ({asked.max_new_tokens})."
        )
    return prompts.write(
        min(spec.training.max_length, context - asked.max_new_tokens), setting.note
    )


def _can_answer(plan: Plan, model: PreTrainedModel) -> bool:
    """A model that cannot is refused only if the spec asks for answers."""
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
    """For a diffusion model, `max_new_tokens` is the number of masks."""
    assert sampler.reply_length
    asked.max_new_tokens = asked.max_new_tokens or min(sampler.reply_length, context // 2)
    if asked.max_new_tokens > MAX_REPLY_LENGTH:
        raise unsupported("evaluation.max_new_tokens", f"The most is {MAX_REPLY_LENGTH} masks.")
    if "temperature" not in asked.model_fields_set:
        asked.temperature = sampler.temperature


def _default_answers(plan: Plan, rows: int) -> int:
    spec = plan.spec
    if spec.evaluation.graders:
        affordable = plan.steps * spec.training.batch_size // 10
        return min(max(affordable, FEWEST_GRADED), MOST_GRADED) if spec.trains else rows
    if not spec.trains:
        return MOST_ANSWERS
    rows_each = 50
    if plan.diffusion:  # each step of each model reads the whole row, at a third of training's cost
        rows_each = max(rows_each, 7 * (plan.diffusion.sampler.steps or spec.max_new_tokens))
    affordable = plan.steps * spec.training.batch_size // rows_each
    return min(max(affordable, FEWEST_ANSWERS), MOST_ANSWERS)


def _default_new_tokens(plan: Plan, longest_reply: int, context: int) -> int:
    spec = plan.spec
    room = longest_reply * 3 // 2 + 8 if longest_reply else NEW_TOKENS_WITHOUT_REPLY
    most = MOST_NEW_TOKENS
    if not spec.evaluation.graders:
        # Each new token is a forward pass, so a short job can afford few.
        most = min(max(2 * plan.steps, 32), 256) if spec.trains else 256
    return max(min(room, most, context // 2), 1)


def _fit_answering(plan: Plan, longest: int, setting: Setting) -> None:
    """As many answers side by side as the memory that the job holds anyway has room for."""
    planned, shape = plan.evaluation, setting.shape
    assert planned
    lone = replace(
        setting.load,
        adapter=Adapter(0, 0, 0),
        checkpointing=True,  # the nearest to keeping no activations
        offloading=False,
        reference=None,
        reward_model_bytes=0,
        longest=longest,
        sampled_at_once=1,
        block=min(plan.diffusion.sampler.block_size, longest) if plan.diffusion else 0,
    )
    needed = peak_memory(shape, lone)
    if planned.reward_models:
        sizes = [
            frozen_bytes(
                Shape.of(
                    skeleton(each.base, load_config(each.base, each.config_overrides), "score")
                ),
                plan.dtype,
                each.adapter_quantization,
            )
            for each in planned.reward_models.values()
        ]
        # They load once the model has gone.
        needed += max(sum(sizes) - frozen_bytes(shape, plan.dtype, lone.quantization), 0)
    room = max(plan.memory_bytes, needed)
    if needed > plan.memory_bytes and plan.spec.evaluation.graders:
        if needed > setting.device.memory_bytes:
            raise TuneryError(
                f"Grading needs about {needed / 2**30:.1f} GiB, and the largest device has "
                f"{setting.device.memory_bytes / 2**30:.1f} GiB. Lower evaluation.max_new_tokens, "
                "or choose a smaller reward model.",
                code="does_not_fit",
                param="evaluation",
            )
        plan.memory_bytes = plan.device.memory_bytes = needed
    at_once = min(planned.prompts, ENOUGH_ANSWERS[lone.kind])
    if not plan.spec.trains:  # it has no training's memory to use, and asks for its own
        room = max(room, int(0.9 * setting.device.memory_bytes))

    def peak_with(answers: int) -> int:
        # A cache that grows by a token at a time leaves as much again in gaps in the heap.
        copies = 2 if lone.kind == "cpu" else 1
        return peak_memory(shape, replace(lone, sampled_at_once=copies * answers))

    while at_once > 1 and peak_with(at_once) > room:
        at_once //= 2
    planned.answered_at_once = at_once
    if not plan.spec.trains:
        plan.memory_bytes = plan.device.memory_bytes = max(plan.memory_bytes, peak_with(at_once))
