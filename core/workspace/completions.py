"""How a job samples completions and hands them to its graders, in training and in the report."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from core.data.inference import Conversations
from core.engine.batches import Examples
from core.engine.images import Images, placed
from core.engine.sampler import HELD_OUT_DRAWS, Completion, Sampling, Seed
from core.graders import Answer, GraderSet
from core.graders.client import score_on_client
from core.graders.reward_model import RewardModels
from core.protocol.tasks import Note, Reporter
from core.spec.graders import Grader
from core.spec.plan import Start
from core.workspace.calling import client_channel
from core.workspace.job import Job
from core.workspace.judge import judge_loader


def sampling_of(job: Job) -> Sampling:
    """Returns the algorithm's own sampling settings if it has any, and otherwise the report's."""
    plain = Sampling(
        max_new_tokens=job.spec.max_new_tokens,
        stop_ids=job.plan.vocabulary.stop_ids,
        decode=lambda ids: job.tokenizer.decode(ids, clean_up_tokenization_spaces=False),
        temperature=job.spec.evaluation.temperature,
        # Beside an image, the model would take this token for one of that image's.
        banned_ids=[job.images.processor.slot_id] if job.images else [],
    )
    if (own := job.spec.sampling) is None:
        return plain
    return replace(
        plain, temperature=own.temperature, top_p=own.top_p, top_k=own.top_k, stop_texts=own.stop
    )


def prompt_images(job: Job, prompts: Examples) -> list[Images]:
    """Returns each prompt's images, for the sampler."""
    return [placed((prompt.get("images") or [[]])[0], job.read_image) for prompt in prompts]


def held_out_seeds(job: Job, prompts: Examples) -> list[Seed]:
    """Returns a seed for each prompt by its line, so every model draws the same random numbers."""
    lines = [json.loads(prompt["about"]).get("line") or 0 for prompt in prompts]
    return [(job.spec.training.seed, HELD_OUT_DRAWS, line) for line in lines]


def sampler_notices(report: Reporter) -> Callable[[str], None]:
    """Returns a function that turns the sampler's warnings into events of the job."""
    return lambda text: report(Note(type="sampler", level="warn", message=text))


def conversations_of(job: Job) -> Conversations:
    return Conversations(job.tokenizer, job.plan.vocabulary, None)


def as_answer(
    prompt: dict[str, Any], completion: Completion, sampling: Sampling, conversations: Conversations
) -> Answer:
    """Returns what a grader reads: a completion, its prompt's row, and the model's chat format."""
    opening = conversations.reply_opening(prompt["input_ids"][0])
    row = Answer(**json.loads(prompt["about"]))
    return replace(
        row,
        completion=sampling.text_of(completion.ids),
        tokens=len(completion.ids),
        finished=completion.finished,
        reply_format=conversations.reply_format,
        opening=opening,
        opened_thinking=row.opened_thinking or bool(opening),
    )


def grader_set(
    job: Job,
    graders: list[Grader],
    reward_models: dict[str, Start],
    report: Reporter,
    param: str = "algorithm.graders",
) -> GraderSet:
    """Returns the graders, ready to run. `param` is their place in the spec, for errors."""
    scorer = RewardModels(
        reward_models,
        job.plan.dtype,
        job.device,
        job.spec.training.micro_batch_tokens or 1,
        lambda text: report(Note(type="reward_model", level="warn", message=text)),
    )
    on_client = partial(score_on_client, client_channel(job))
    section = job.plan if param == "algorithm.graders" else job.plan.evaluation
    judges = section.judges if section else {}
    load_judge = judge_loader(judges, job.plan.dtype, job.device, sampler_notices(report))
    return GraderSet(graders, job.task.access, scorer.score, param, report, on_client, load_judge)
