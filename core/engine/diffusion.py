"""The diffusion sampler, giving completions as the causal one does."""

from collections.abc import Iterator
from typing import Any

from core.engine.sampler import Completion, Sampling, Seed
from core.errors import TuneryError
from core.models.unmasking import Unmasking, unmask_in_steps
from core.spec.diffusion import Denoiser


def stream_unmasked(
    model: Any, prompts: list[list[int]], seeds: list[Seed], sampling: Sampling, denoiser: Denoiser
) -> Iterator[list[Completion]]:
    """`max_new_tokens` cuts a reply, and leaves the number of masks as it is: a model writes worst
    at lengths that it has not seen. The completions have no log-probabilities."""
    settings = Unmasking.of(
        denoiser.model_dump(),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
    )
    completions = [Completion() for _ in prompts]
    try:
        for replies in unmask_in_steps(model, prompts, settings, seeds):
            for completion, reply in zip(completions, replies, strict=True):
                for token in reply[len(completion.ids) : sampling.max_new_tokens]:
                    if not completion.finished:
                        completion.ids.append(token)
                        completion.finished = sampling.has_ended(completion.ids)
            yield completions
            if all(c.finished or len(c.ids) == sampling.max_new_tokens for c in completions):
                return
    except FloatingPointError as error:
        message = f"{error} Try another checkpoint."
        raise TuneryError(message, code="model_damaged", param="model") from error
