"""Sampling from a diffusion model, with completions in the causal sampler's form."""

from collections.abc import Iterator
from typing import Any

from core.engine.sampler import Completion, Sampling, Seed
from core.errors import TuneryError
from core.models.unmasking import Unmasking, unmask_in_steps
from core.spec.diffusion import Denoiser


def stream_unmasked(
    model: Any, prompts: list[list[int]], seeds: list[Seed], sampling: Sampling, denoiser: Denoiser
) -> Iterator[list[Completion]]:
    """Yields a completion for each prompt as it grows. They have no log-probabilities.

    `max_new_tokens` cuts a completion short and does not change the number of masks, because a
    model writes badly at lengths that it has not been trained on.
    """
    settings = Unmasking.of(
        denoiser.model_dump(),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
    )
    completions = [Completion() for _ in prompts]
    try:
        for written in unmask_in_steps(model, prompts, settings, seeds):
            for completion, ids in zip(completions, written, strict=True):
                for token in ids[len(completion.ids) : sampling.max_new_tokens]:
                    if not completion.finished:
                        completion.ids.append(token)
                        completion.finished = sampling.has_ended(completion.ids)
            yield completions
            if all(c.finished or len(c.ids) == sampling.max_new_tokens for c in completions):
                return
    except FloatingPointError as error:
        message = f"{error} Try another checkpoint."
        raise TuneryError(message, code="model_damaged", param="model") from error
