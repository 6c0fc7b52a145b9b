"""Deciding which rows run together. Each function yields the rows that have just got a token."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from typing import Any

import torch

from core.engine.sampling.decoder import ReadPrompt, SlotDecoder
from core.engine.sampling.plain import PlainDecoder
from core.engine.sampling.requests import ActiveRow, SamplerLimits

Group = list[ActiveRow]  # rows with the same prompt and images
AppendTokens = Callable[[list[ActiveRow], torch.Tensor], None]  # draws from each row's logits
# A forward pass of its own costs a prompt about as much as this many tokens of padding.
WORTH_PADDING = {"cpu": 24, "cuda": 1024}


def continuously(
    model: Any,
    decoder: SlotDecoder,
    rows: Iterable[ActiveRow],
    limits: SamplerLimits,
    append_tokens: AppendTokens,
) -> Iterator[list[ActiveRow]]:
    """Gives a finished row's slot to the next request, before the next step.

    Prompts are read a batch ahead, so that most replacements need no forward pass of their own.
    """
    batches = _prefill_batches(_groups(rows, limits.rows), limits, model.device.type)
    waiting: deque[tuple[ActiveRow, ReadPrompt]] = deque()
    while True:
        while len(decoder) < limits.rows:
            if waiting:
                decoder.start(*waiting.popleft())
            elif groups := next(batches, None):
                waiting += read_prompts(model, groups, limits.prefill_tokens, append_tokens)
                yield [row for group in groups for row in group]
            else:
                break
        if not len(decoder):
            return
        yield _advanced(decoder, append_tokens)


def in_fixed_batches(
    model: Any, rows: Iterable[ActiveRow], limits: SamplerLimits, append_tokens: AppendTokens
) -> Iterator[list[ActiveRow]]:
    """Runs the plain path, on which a batch must end before the next can start."""
    remaining = iter(rows)
    while live := list(islice(remaining, limits.rows)):
        groups = list(_groups(live, limits.rows))
        decoder = _reader(model, groups, limits.prefill_tokens)
        decoder.keep([at for at, group in enumerate(groups) for _ in group])
        while True:
            append_tokens(live, decoder.logits)
            yield live
            going_on = [at for at, row in enumerate(live) if not row.is_done]
            if not going_on:
                break
            if len(going_on) < len(live):
                decoder.keep(going_on)
                live = [live[at] for at in going_on]
            decoder.advance([row.completion.ids[-1] for row in live])
        del decoder  # before the next batch's cache is made


def read_prompts(
    model: Any, groups: list[Group], prefill_tokens: int, append_tokens: AppendTokens
) -> list[tuple[ActiveRow, ReadPrompt]]:
    """Reads each group's prompt and draws its rows' first tokens. Returns the rows that go on."""
    reader = _reader(model, groups, prefill_tokens)
    of_rows = [at for at, group in enumerate(groups) for _ in group]
    append_tokens([row for group in groups for row in group], reader.logits[of_rows])
    going_on = [[row for row in group if not row.is_done] for group in groups]
    found = []
    for at, group in enumerate(going_on):
        is_last = not any(going_on[at + 1 :])
        length = len(groups[at][0].prompt)
        prompt = ReadPrompt(length, reader.cache, at, is_last, len(group), reader.shifts[at])
        found += [(row, prompt) for row in group]
    return found


def _reader(model: Any, groups: list[Group], prefill_tokens: int) -> PlainDecoder:
    prompts, images = [group[0].prompt for group in groups], [group[0].images for group in groups]
    return PlainDecoder(model, prompts, prefill_tokens, images)


def _advanced(decoder: SlotDecoder, append_tokens: AppendTokens) -> list[ActiveRow]:
    rows, logits = decoder.step()
    append_tokens(rows, logits)
    decoder.release_done()
    return rows


def _groups(rows: Iterable[ActiveRow], largest: int) -> Iterator[Group]:
    for _, same in groupby(rows, key=lambda row: (row.prompt, row.images)):
        while group := list(islice(same, largest)):
            yield group


def _prefill_batches(
    groups: Iterable[Group], limits: SamplerLimits, device: str
) -> Iterator[list[Group]]:
    """Joins consecutive groups whose prompts fit one forward pass with little padding."""
    batch: list[Group] = []
    rows = longest = 0
    for group in groups:
        length = len(group[0].prompt)
        padding = max(longest - length, (length - longest) * len(batch))
        fits = max(longest, length) * (len(batch) + 1) <= limits.prefill_tokens
        fits &= rows + len(group) <= limits.rows
        if batch and not (fits and padding <= WORTH_PADDING[device]):
            yield batch
            batch, rows, longest = [], 0, 0
        batch.append(group)
        rows, longest = rows + len(group), max(longest, length)
    if batch:
        yield batch
