"""What only an `evaluate` job needs of its plan: how to read its file, and its baseline."""

import json
from collections.abc import Callable, Iterator
from itertools import islice

from core.data.example import Example
from core.data.shapes import SAMPLE_ROWS, to_examples
from core.data.sources import OpenSource
from core.data.split import split_to_repeat
from core.errors import TuneryError, unsupported
from core.protocol.tasks import Parent, PlanTask
from core.spec.algorithms import Evaluate, Sft
from core.spec.diffusion import Diffusion
from core.spec.job import JobSpec
from core.spec.objective import Objective
from core.spec.plan import BASELINE_FOLDER, Head, Plan
from core.spec.preferences import Dpo, Kto, Reward

# These say how to load `model`. The baseline is loaded as its own files say.
_OF_THE_MODEL = {
    "revision",
    "base_model",
    "quantization",
    "config_overrides",
    "special_tokens",
    "added_tokens",
}


def with_objective(spec: JobSpec, head: Head, task: PlanTask) -> JobSpec:
    algorithm = spec.algorithm
    if not isinstance(algorithm, Evaluate):
        return spec
    objective = algorithm.objective or _suited_to_the_rows(spec, head, task)
    for own, its_head, kind in ((Reward, "score", "reward"), (Diffusion, "masks", "diffusion")):
        is_one = head == its_head
        if isinstance(objective, own) != is_one:
            raise unsupported(
                "algorithm.objective",
                f"'{spec.model}' is {'a' if is_one else 'no'} {kind} model, so it cannot be "
                "measured that way. Compare models of one kind, and leave algorithm.objective out.",
            )
    resolved = algorithm.model_copy(update={"objective": objective})
    return spec.model_copy(update={"algorithm": resolved})


def _suited_to_the_rows(spec: JobSpec, head: Head, task: PlanTask) -> Objective | None:
    """None for prompts alone, which have no loss."""
    if head == "score":
        return Reward(name="reward")
    if head == "masks":
        return Diffusion(name="diffusion")
    data = spec.data
    assert data
    source = data.eval or data.train
    assert source
    try:
        rows = islice(OpenSource(source, data, task, lambda _: None).rows, SAMPLE_ROWS)
        examples = [e for e in to_examples(rows, data, lambda _: None) if isinstance(e, Example)]
    except TuneryError as error:
        error.param = error.param or ("data.eval" if data.eval else "data.train")
        raise
    if any(example.label is not None for example in examples):
        return Kto(name="kto")
    if any(example.replies for example in examples):
        return Dpo(name="dpo")
    are_prompts = all(e.text is None and e.messages[-1]["role"] != "assistant" for e in examples)
    return None if examples and are_prompts else Sft(name="sft")


def compare_with_training(plan: Plan, task: PlanTask) -> Iterator[str]:
    """Warnings, where the job in `model` was trained in a way that bears on these rows."""
    parent, data = task.parent, plan.spec.data
    trained_on = parent and parent.plan and parent.plan.spec.data
    if not (plan.spec.evaluates and parent and parent.plan and trained_on and data):
        return
    for field in ("system_prompt", "prompt_template"):
        if (own := getattr(trained_on, field)) != getattr(data, field):
            yield (
                f"{parent.id} was trained with another data.{field} ({json.dumps(own)[:200]}), so "
                "it is asked in a way that it has not seen."
            )
    if plan.data_sha256.get("eval") == parent.plan.data_sha256["train"]:
        yield f"{parent.id} was trained on this very file, so the figures will flatter it."
    if data.eval is None and isinstance(parent, Parent):
        examples = plan.rows.train + plan.rows.eval
        if split_to_repeat(task, plan.data_sha256["train"], examples) is None:
            yield (
                f"These are not known to be the rows that {parent.id} held out, so it may have "
                "trained on them. Give rows that it has not seen as data.eval."
            )


def add_baseline(plan: Plan, task: PlanTask, make_plan: Callable[[PlanTask], Plan]) -> None:
    """The baseline gets a plan of its own, since its tokenizer and its template may differ."""
    spec = plan.spec
    if spec.baseline is None or plan.evaluation is None:
        return
    fields = {name: value for name, value in task.spec.items() if name not in _OF_THE_MODEL}
    fields |= spec.model_dump(mode="json", include={"algorithm", "evaluation", "dtype"})
    fields |= {"model": spec.baseline, "algorithm": fields["algorithm"] | {"baseline": None}}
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
    if other.memory_bytes > plan.memory_bytes:  # they load in turn
        plan.memory_bytes = plan.device.memory_bytes = other.memory_bytes
    plan.warnings += [f"In the baseline: {w}" for w in other.warnings if w not in plan.warnings]
