"""Generating completions for held-out prompts with a freshly loaded model."""

from typing import Any

from core.engine.batches import Examples
from core.engine.diffusion import stream_unmasked
from core.engine.sampler import Completion, Sampling, Seed, sample
from core.episodes.player import EpisodePlayer
from core.graders import Answer
from core.protocol.tasks import Reporter
from core.spec.diffusion import Denoiser, SamplerChanges
from core.workspace.completions import (
    as_answer,
    conversations_of,
    held_out_seeds,
    prompt_images,
    sampler_notices,
    sampling_of,
)
from core.workspace.job import Job


def generate(
    model: Any, prompts: Examples, job: Job, at_once: int, token_budget: int, say: Reporter
) -> list[Answer]:
    """Returns one completion or episode for each prompt, in the form that graders read."""
    if job.spec.environment:
        with EpisodePlayer(job, say) as player:
            played = player.play(
                model, prompts, held_out_seeds(job, prompts), at_once, token_budget
            )
        return [episode.answer for episode in played]
    sampling, conversations = sampling_of(job), conversations_of(job)
    ids, seeds = [prompt["input_ids"][0] for prompt in prompts], held_out_seeds(job, prompts)
    if job.plan.diffusion:
        written = _unmask(model, ids, seeds, sampling, job.plan.diffusion, at_once)
    else:
        notify, images = sampler_notices(say), prompt_images(job, prompts)
        written = sample(
            model, ids, seeds, sampling, token_budget, at_once=at_once, notify=notify, images=images
        )
    pairs = zip(prompts, written, strict=True)
    return [as_answer(prompt, completion, sampling, conversations) for prompt, completion in pairs]


def _unmask(
    model: Any,
    ids: list[list[int]],
    seeds: list[Seed],
    sampling: Sampling,
    denoiser: Denoiser,
    at_once: int,
) -> list[Completion]:
    """Samples from a diffusion model, with prompts of similar length together."""
    denoiser = denoiser.changed(SamplerChanges(reply_length=sampling.max_new_tokens))
    longest_first = sorted(range(len(ids)), key=lambda at: -len(ids[at]))
    written: dict[int, Completion] = {}
    for first in range(0, len(ids), at_once):
        some = longest_first[first : first + at_once]
        prompts, own_seeds = [ids[at] for at in some], [seeds[at] for at in some]
        *_, completions = stream_unmasked(model, prompts, own_seeds, sampling, denoiser)
        written |= zip(some, completions, strict=True)
    return [written[at] for at in range(len(ids))]
