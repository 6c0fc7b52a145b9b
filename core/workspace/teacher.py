"""A distillation job's teacher, and the completions that its student samples."""

from typing import Any

from core.engine.batches import Examples
from core.engine.sampler import Completion, Sampling, sample
from core.protocol.tasks import Reporter
from core.spec.plan import FrozenModel, Start
from core.workspace.completions import held_out_seeds, sampler_notices
from core.workspace.frozen import load_frozen
from core.workspace.job import Job


def teachers_among(frozen: list[FrozenModel]) -> list[Start]:
    return [each.start for each in frozen if each.role.name == "teacher"]


def load_teacher(job: Job) -> Any:
    """Loads the teacher whole on the job's device, or returns None if the job has none."""
    if not (teachers := teachers_among(job.plan.frozen_models("training"))):
        return None
    [start] = teachers
    return load_frozen(start, job.plan.dtype, job.device)


def student_sampling(job: Job, temperature: float = 1.0) -> Sampling:
    """Returns how the student samples its completions.

    Held-out ones keep the default temperature, so that jobs and a sweep's trials can be compared.
    """
    assert job.spec.objective
    return Sampling(
        max_new_tokens=job.spec.objective.sampled_tokens,
        stop_ids=job.plan.vocabulary.stop_ids,
        decode=job.tokenizer.decode,
        temperature=temperature,
    )


def completed_by(
    model: Any, job: Job, prompts: Examples, token_budget: int, say: Reporter
) -> Examples:
    """Returns held-out prompts with a freshly loaded model's completions, for the report."""
    completions = sample(
        model,
        [prompt["input_ids"][0] for prompt in prompts],
        held_out_seeds(job, prompts),
        student_sampling(job),
        token_budget,
        at_once=job.plan.sampled_at_once,
        notify=sampler_notices(say),
    )
    return with_completions(job, prompts, completions)


def with_completions(job: Job, prompts: Examples, completions: list[Completion]) -> Examples:
    """Returns examples that train exactly the sampled ids. Nothing is tokenised again."""
    tokens, stop = len(job.tokenizer), job.plan.vocabulary.stop_ids[0]
    examples = []
    for example, completion in zip(prompts, completions, strict=True):
        prompt, ids = example["input_ids"][0], completion.ids
        # An id in the padding of the student's embedding may have no row in the teacher's.
        if padding := [at for at, token in enumerate(ids) if token >= tokens]:
            ids = [*ids[: padding[0]], stop]
        trained = [False] * len(prompt) + [True] * len(ids)
        examples.append({"input_ids": [prompt + ids], "trained": [trained]})
    return examples
