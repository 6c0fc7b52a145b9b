"""Generating answers to held-out prompts with a freshly loaded model."""

import json
from dataclasses import replace
from typing import Any

from core.data.inference import Conversations
from core.engine.batches import Examples
from core.engine.diffusion import stream_unmasked
from core.engine.sampler import HELD_OUT_DRAWS, Completion, Sampling, Seed, sample
from core.graders import Answer
from core.spec.diffusion import SamplerChanges
from core.spec.reinforcement import Online
from core.workspace.job import Job


def generate(
    model: Any, prompts: Examples, job: Job, at_once: int, token_budget: int
) -> list[Answer]:
    """One answer to each prompt, with its row, as graders read it."""
    sampling, conversations = (
        _sampling(job),
        Conversations(job.tokenizer, job.plan.vocabulary, None),
    )
    ids = [prompt["input_ids"][0] for prompt in prompts]
    lines = [json.loads(prompt["about"]).get("line") or 0 for prompt in prompts]
    seeds: list[Seed] = [(job.spec.training.seed, HELD_OUT_DRAWS, line) for line in lines]
    longest_first = sorted(range(len(ids)), key=lambda at: -len(ids[at]))
    written: dict[int, Completion] = {}
    for first in range(0, len(ids), at_once):
        some = longest_first[first : first + at_once]
        asked = model, [ids[at] for at in some], [seeds[at] for at in some], sampling
        if denoiser := job.plan.diffusion:
            masks = SamplerChanges(reply_length=sampling.max_new_tokens)
            *_, completions = stream_unmasked(*asked, denoiser.changed(masks))
        else:
            completions = sample(*asked, token_budget)
        written |= zip(some, completions, strict=True)
    return [as_answer(p, written[at], sampling, conversations) for at, p in enumerate(prompts)]


def as_answer(
    prompt: dict[str, Any], completion: Completion, sampling: Sampling, conversations: Conversations
) -> Answer:
    """Returns a completion with its prepared prompt's row, and the format that splits it."""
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


def _sampling(job: Job) -> Sampling:
    objective, evaluation = job.spec.objective, job.spec.evaluation
    plain = Sampling(
        max_new_tokens=job.spec.max_new_tokens,
        stop_ids=job.plan.vocabulary.stop_ids,
        decode=lambda ids: job.tokenizer.decode(ids, clean_up_tokenization_spaces=False),
        temperature=evaluation.temperature,
    )
    if not isinstance(objective, Online):
        return plain
    return replace(
        plain,
        temperature=objective.temperature,
        top_p=objective.top_p,
        top_k=objective.top_k,
        stop_texts=objective.stop,
    )
