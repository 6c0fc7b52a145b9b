"""Sampling completions: exact ids and their log-probabilities, by the given settings and no others.

`generate` would mix in the model's own generation config, and draws from one stream for the whole
batch. Here each row has its own seed, so its completion does not depend on the rows beside it.

`sample` takes a list of prompts, `stream` shows their completions as they grow, and `as_finished`
takes any number of requests lazily. All three batch continuously; the parts are in `sampling/`.
Conversations of several turns are sampled by `turn_sampler`.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from core.engine.images import Images
from core.engine.patching import applied
from core.engine.sampling.abilities import Agree, Notify, SamplerAbilities
from core.engine.sampling.batching import continuously, in_fixed_batches
from core.engine.sampling.cache import StepShape
from core.engine.sampling.decoder import SlotDecoder
from core.engine.sampling.plain import check_can_sample
from core.engine.sampling.requests import (
    ActiveRow,
    Completion,
    SampleRequest,
    SamplerLimits,
    Sampling,
    Seed,
)
from core.engine.sampling.stand_ins import FEWEST_ROWS_TO_PACK, stand_ins

__all__ = [
    "HELD_OUT_DRAWS",
    "ORDER_DRAWS",
    "TRAINING_DRAWS",
    "Completion",
    "SampleRequest",
    "SamplerLimits",
    "Sampling",
    "Seed",
    "as_finished",
    "check_can_sample",
    "draw_tokens",
    "sample",
    "stream",
]

# Parts of a seed. RL's held-out curve and the report share their draws.
TRAINING_DRAWS, HELD_OUT_DRAWS, ORDER_DRAWS = range(3)
# On a CPU, top-p first tries this many of the likeliest tokens, as sorting them all is slow.
LIKELIEST = 1024
_log = logging.getLogger(__name__)


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def sample(
    model: Any,
    prompts: list[list[int]],
    seeds: list[Seed],
    sampling: Sampling,
    prefill_tokens: int,
    agree: Agree = _alone,
    *,
    at_once: int | None = None,
    notify: Notify = _log.warning,
    images: list[Images] | None = None,
) -> list[Completion]:
    """Returns one completion for each prompt. At most `at_once` are written at a time."""
    if not prompts:
        return []
    at_once = at_once or len(prompts)
    order, requests, limits = _ordered(prompts, images, seeds, at_once, prefill_tokens)
    finished = as_finished(model, requests, sampling, limits, agree, notify=notify)
    completions = {order[index]: completion for index, completion in finished}
    return [completions[at] for at in range(len(prompts))]


def stream(
    model: Any,
    prompts: list[list[int]],
    seeds: list[Seed],
    sampling: Sampling,
    prefill_tokens: int,
    *,
    images: list[Images] | None = None,
) -> Iterator[list[Completion]]:
    """Yields a completion for each prompt, each time that some of them have grown.

    This is for chat, so it does not pack the weights, which would delay the first token.
    """
    order, requests, limits = _ordered(prompts, images, seeds, len(prompts), prefill_tokens)
    completions = [Completion() for _ in prompts]
    for grown in _grow(model, requests, sampling, limits, _alone, _log.warning, packs=False):
        for row in grown:
            completions[order[row.index]] = row.completion
        yield completions


def as_finished(
    model: Any,
    requests: Iterable[SampleRequest],
    sampling: Sampling,
    limits: SamplerLimits,
    agree: Agree = _alone,
    *,
    notify: Notify = _log.warning,
) -> Iterator[tuple[int, Completion]]:
    """Yields each request's number, from 0, and its completion, as soon as that is done.

    Requests are taken as they are needed, so memory does not depend on how many there are. The
    model's weights and the autocast setting must stay as they are until the last is yielded.
    """
    for grown in _grow(model, requests, sampling, limits, agree, notify, packs=True):
        yield from ((row.index, row.completion) for row in grown if row.is_done)


def _ordered(
    prompts: list[list[int]],
    images: list[Images] | None,
    seeds: list[Seed],
    at_once: int,
    prefill_tokens: int,
) -> tuple[list[int], list[SampleRequest], SamplerLimits]:
    """Sorts prompts so that equal ones are neighbours, and neighbours need little padding."""
    shown = images or [()] * len(prompts)
    keys = list(zip(map(tuple, prompts), shown, strict=True))
    order = sorted(range(len(prompts)), key=lambda at: (-len(prompts[at]), keys[at]))
    rows = min(at_once, len(prompts))
    groups = sum(-(-count // rows) for count in Counter(keys).values())
    limits = SamplerLimits(rows, len(prompts[order[0]]), prefill_tokens, min(groups, rows))
    return order, [SampleRequest(prompts[at], seeds[at], images=shown[at]) for at in order], limits


@torch.no_grad()
def _grow(
    model: Any,
    requests: Iterable[SampleRequest],
    sampling: Sampling,
    limits: SamplerLimits,
    agree: Agree,
    notify: Notify,
    *,
    packs: bool,
) -> Iterator[list[ActiveRow]]:
    """Yields the rows that have got a token, after each forward pass."""
    rows = _checked_rows(requests, sampling, limits)
    append_tokens = partial(draw_tokens, sampling, agree)
    patches = stand_ins(model, packs=packs and limits.rows >= FEWEST_ROWS_TO_PACK)
    abilities = SamplerAbilities(model, agree, notify)
    abilities.check_length(limits.longest_prompt + sampling.max_new_tokens)
    if not abilities.has_slots(patches):
        del patches  # to free the packed weights
        yield from in_fixed_batches(model, rows, abilities.plain_limits(limits), append_tokens)
        return
    limits = abilities.prefill_limits(limits)
    capacity = StepShape(
        rows=limits.rows,
        prompts=limits.prompts or limits.rows,
        group=limits.rows,
        prompt_tokens=limits.longest_prompt,
        own_tokens=sampling.max_new_tokens,
    )
    decoder = SlotDecoder(
        model, capacity, abilities.refuse_graphs if abilities.may_replay() else None
    )
    passes = continuously(model, decoder, rows, limits, append_tokens)
    while True:
        with applied(patches):  # Between passes the caller has the model as it was.
            grown = next(passes, None)
        if grown is None:
            return
        yield grown


def _checked_rows(
    requests: Iterable[SampleRequest], sampling: Sampling, limits: SamplerLimits
) -> Iterator[ActiveRow]:
    for index, request in enumerate(requests):
        if not 0 < len(request.prompt) <= limits.longest_prompt:
            raise ValueError(
                f"Request {index} has a prompt of {len(request.prompt)} tokens, and the sampler "
                f"was set up for 1 to {limits.longest_prompt}."
            )
        yield ActiveRow(index, request, sampling)


def draw_tokens(
    sampling: Sampling, agree: Agree, rows: list[ActiveRow], logits: torch.Tensor
) -> None:
    """Draws each row's next token on the device. Reading the result is a step's only sync."""
    if sampling.temperature not in (0, 1):
        logits = logits.float() / sampling.temperature
    log_probs = logits.log_softmax(dim=-1, dtype=torch.float32)
    allowed = _without(log_probs, sampling.banned_ids)
    if sampling.temperature:
        uniform = torch.tensor([row.random.random() for row in rows], dtype=torch.float64)
        uniform = uniform.to(log_probs.device, non_blocking=True)
        tokens = agree(draw(allowed, uniform, sampling.top_k, sampling.top_p))
    else:
        tokens = agree(allowed.argmax(dim=-1))
    chosen = log_probs.gather(1, tokens[:, None])[:, 0]
    entropies = -log_probs.exp().mul_(log_probs).nansum(dim=-1)
    drawn = torch.stack([tokens.double(), chosen.double(), entropies.double()], dim=1).tolist()
    for row, (token, log_prob, entropy) in zip(rows, drawn, strict=True):
        row.append(int(token), log_prob, entropy)


def _without(log_probs: torch.Tensor, banned_ids: list[int]) -> torch.Tensor:
    """Returns the log-probabilities given that none of these tokens is drawn."""
    if not banned_ids:
        return log_probs
    allowed = log_probs.clone()
    for token in banned_ids:
        allowed[:, token] = -torch.inf
    return allowed.log_softmax(dim=-1)


def draw(log_probs: torch.Tensor, uniform: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    """Returns, for each row, the token at which its cumulative probability passes `uniform`."""
    probs, order = log_probs.exp(), None
    if top_k or top_p < 1:
        probs, order = _likeliest(probs, top_k, top_p)
    # A block of tokens is drawn, and then a token in it. This saves a running sum over them all.
    blocks = probs.unflatten(1, (-1, math.gcd(probs.shape[1], 256)))
    block, within = _passed_at(blocks.sum(dim=2), uniform[:, None])
    chosen = blocks.gather(1, block[:, :, None].expand(-1, -1, blocks.shape[2]))[:, 0]
    picks = block * blocks.shape[2] + _passed_at(chosen, within)[0]
    return (picks if order is None else order.gather(1, picks))[:, 0]


def _passed_at(weights: torch.Tensor, share: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the entry in which a row passes `share` of its sum, and how far into it that is."""
    cumulative = weights.cumsum(dim=1, dtype=torch.float64)
    target = share * cumulative[:, -1:]
    entry = torch.searchsorted(cumulative, target, right=True)
    entry = entry.clamp(max=weights.shape[1] - 1)  # for NaN logits, which the caller will report
    beyond = (cumulative.gather(1, entry) - target) / weights.gather(1, entry)
    return entry, (1 - beyond).clamp(min=0)


def _likeliest(probs: torch.Tensor, top_k: int, top_p: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the probabilities that top-k and then top-p leave, in order, and their tokens."""
    count = min(top_k or probs.shape[1], probs.shape[1])
    kept, order = probs.topk(min(count, LIKELIEST) if probs.is_cpu and not top_k else count)
    wanted = top_p * (kept if top_k else probs).sum(dim=-1, keepdim=True)
    if kept.shape[1] < count and (kept.sum(dim=-1, keepdim=True) < wanted).any():
        kept, order = probs.topk(count)
    return kept.masked_fill_(kept.cumsum(dim=-1) - kept >= wanted, 0), order
