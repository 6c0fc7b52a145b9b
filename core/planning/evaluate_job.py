"""Plans what only an `evaluate` job has: the choice of how to measure, and a named baseline."""

import json
from collections.abc import Callable, Iterator
from itertools import islice

from core.data.example import Example
from core.data.mix import held_out_sources
from core.data.shapes import SAMPLE_ROWS, to_examples
from core.data.split import split_to_repeat
from core.errors import TuneryError, unsupported
from core.protocol.tasks import Parent, PlanTask
from core.spec.algorithms import usual_objective
from core.spec.data_summary import Source
from core.spec.job import JobSpec
from core.spec.objective import HEAD_NAMES, Objective
from core.spec.plan import BASELINE_FOLDER, Head, Plan

# These settings say how to load `model`, so they do not apply to the baseline.
_OF_THE_MODEL = {
    "revision",
    "base_model",
    "quantization",
    "config_overrides",
    "special_tokens",
    "added_tokens",
}


def with_objective(spec: JobSpec, head: Head, task: PlanTask) -> JobSpec:
    """Returns the spec of an `evaluate` job with its objective filled in. Others are unchanged."""
    if not spec.evaluates:
        return spec
    objective = spec.objective or _suited_to_the_rows(spec, head, task)
    if objective and objective.head != head:
        kind = f"no {HEAD_NAMES[objective.head]}" if head == "tokens" else f"a {HEAD_NAMES[head]}"
        raise unsupported(
            "algorithm.objective",
            f"'{spec.model}' is {kind}, so it cannot be measured that way. Compare models of one "
            "kind, and leave algorithm.objective out.",
        )
    resolved = spec.algorithm.model_copy(update={"objective": objective})
    return spec.model_copy(update={"algorithm": resolved})


def _suited_to_the_rows(spec: JobSpec, head: Head, task: PlanTask) -> Objective | None:
    """Chooses an objective by the model's head and the first rows. Prompts alone have none."""
    if head != "tokens":
        return usual_objective(head)
    assert spec.data
    examples: list[Example] = []
    for source in held_out_sources(spec.data):
        with source.blamed():
            rows = islice(source.open(task, lambda _: None).rows, SAMPLE_ROWS)
            found = to_examples(rows, source.settings, lambda _: None)
            examples += [example for example in found if isinstance(example, Example)]
    if any(example.label is not None for example in examples):
        return usual_objective(head, "labelled")
    if any(example.replies for example in examples):
        return usual_objective(head, "pairs")
    are_prompts = all(e.text is None and e.messages[-1]["role"] != "assistant" for e in examples)
    return None if examples and are_prompts else usual_objective(head, "replies")


def compare_with_training(plan: Plan, task: PlanTask) -> Iterator[str]:
    """Warns if the job in `model` trained on these rows, or with other prompts around them."""
    parent, data = task.parent, plan.spec.data
    trained_on = parent and parent.plan and parent.plan.spec.data
    if plan.spec.makes_model or not (parent and parent.plan and trained_on and data):
        return
    has_images = plan.images and parent.plan.images
    for field in ("system_prompt", "prompt_template", *(["max_image_side"] if has_images else [])):
        own, is_given = getattr(trained_on, field), field in task.spec["data"]
        is_inherited = (data.inherit or plan.spec.algorithm.inherits_data) and not is_given
        if own != getattr(data, field) and (data.inherit is False or not is_inherited):
            yield (
                f"{parent.id} was trained with another data.{field} ({json.dumps(own)[:200]}), so "
                "it is asked in a way that it has not seen."
            )
    is_compared = plan.prediction is None or plan.prediction.references
    if is_compared and _digests(plan, "eval") & _digests(parent.plan, "train"):
        yield f"{parent.id} was trained on this very file, so the figures will flatter it."
    if data.eval is None and isinstance(parent, Parent):
        examples = sum(each.examples for each in plan.sources) or plan.rows.train + plan.rows.eval
        if split_to_repeat(task, plan.data_sha256["train"], examples) is None:
            yield (
                f"These are not known to be the rows that {parent.id} held out, so it may have "
                "trained on them. Give rows that it has not seen as data.eval."
            )


def _digests(plan: Plan, field: Source) -> set[str]:
    """Returns the SHA-256 of each source of `data.train` or `data.eval`."""
    whole = [plan.data_sha256[field]] if field in plan.data_sha256 else []
    return {*whole, *(each.sha256 for each in plan.sources if each.source == field)}


def add_baseline(plan: Plan, task: PlanTask, make_plan: Callable[[PlanTask], Plan]) -> None:
    """Gives a named baseline a plan of its own, since its tokenizer and template may differ."""
    spec = plan.spec
    if spec.baseline is None or plan.evaluation is None:
        return
    fields = {name: value for name, value in task.spec.items() if name not in _OF_THE_MODEL}
    fields |= spec.model_dump(mode="json", include={"algorithm", "evaluation", "dtype"})
    fields |= {"model": spec.baseline, "algorithm": fields["algorithm"] | {"baseline": None}}
    if spec.data:  # Both models get the same prompts, whatever the baseline was trained with.
        fields["data"] = spec.data.model_dump(mode="json") | {"inherit": False}
    output = task.output and task.output / BASELINE_FOLDER
    if output:
        output.mkdir()
    changes = {"spec": fields, "parent": task.reward_models.get(spec.baseline), "output": output}
    try:
        other = make_plan(task.model_copy(update=changes))
    except TuneryError as error:
        error.message, error.param = f"In the baseline: {error.message}", "algorithm.baseline"
        raise
    plan.evaluation.baseline_plan = other
    if other.memory_bytes > plan.memory_bytes:  # The two models are loaded one at a time.
        plan.memory_bytes = plan.device.memory_bytes = other.memory_bytes
    plan.warnings += ["In the baseline: " + w for w in other.warnings if w not in plan.warnings]
