"""Samples the turns of conversations that stop and go on, such as an agent's between tool calls.

A turn can start while others are being written. Between its turns, a conversation keeps the cache
of its last prompt, so the next prompt costs only the tokens that were added since.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch

from core.engine.patching import applied
from core.engine.sampler import draw_tokens
from core.engine.sampling.abilities import Agree, Notify, SamplerAbilities
from core.engine.sampling.batching import in_fixed_batches
from core.engine.sampling.cache import StepShape
from core.engine.sampling.decoder import ReadPrompt, SlotDecoder
from core.engine.sampling.histories import Histories, History
from core.engine.sampling.requests import (
    ActiveRow,
    Completion,
    SampleRequest,
    SamplerLimits,
    Sampling,
)
from core.engine.sampling.stand_ins import FEWEST_ROWS_TO_PACK, stand_ins


@dataclass(frozen=True)
class TurnRequest:
    conversation: int
    request: SampleRequest
    kept_tokens: int  # how many of the prompt's ids the next prompt is expected to begin with


class TurnSampler:
    """Holds at most `limits.rows` open conversations.

    The model's weights and the autocast setting must stay as they are while it is in use.
    """

    @torch.no_grad()
    def __init__(
        self, model: Any, sampling: Sampling, limits: SamplerLimits, agree: Agree, notify: Notify
    ) -> None:
        self._model, self._sampling = model, sampling
        self._append_tokens = partial(draw_tokens, sampling, agree)
        self._patches = stand_ins(model, packs=limits.rows >= FEWEST_ROWS_TO_PACK)
        self._writing: dict[int, ActiveRow] = {}  # by conversation, like `_kept`
        self._kept: dict[int, History] = {}
        self._decoder: SlotDecoder | None = None
        abilities = SamplerAbilities(model, agree, notify)
        abilities.check_length(limits.longest_prompt)
        if not abilities.has_slots(self._patches):
            self._patches, self._limits = [], abilities.plain_limits(limits)
            self._plain_passes: list[Iterator[list[ActiveRow]]] = []
            return
        self._can_continue = abilities.can_continue()
        self._histories = Histories(model, abilities.prefill_limits(limits).prefill_tokens)
        rows = limits.rows
        capacity = StepShape(rows, rows, rows, limits.longest_prompt, sampling.max_new_tokens)
        refuse_graphs = abilities.refuse_graphs if abilities.may_replay() else None
        self._decoder = SlotDecoder(model, capacity, refuse_graphs)

    @property
    def is_idle(self) -> bool:
        return not self._writing

    @torch.no_grad()
    def start(self, turns: list[TurnRequest]) -> None:
        """Starts a completion for each turn."""
        rows = {
            turn.conversation: ActiveRow(turn.conversation, turn.request, self._sampling)
            for turn in turns
        }
        self._writing |= rows
        if self._decoder is None:
            started = list(rows.values())
            passes = in_fixed_batches(self._model, started, self._limits, self._append_tokens)
            self._plain_passes.append(passes)
            return
        by_prompt = sorted(turns, key=lambda turn: turn.request.prompt)
        with applied(self._patches):
            for _, same in groupby(by_prompt, key=lambda turn: turn.request.prompt):
                self._start_together(list(same), self._decoder)

    @torch.no_grad()
    def step(self) -> list[tuple[int, Completion]]:
        """Adds a token to the completions, and returns those that are done, by conversation."""
        if self._decoder is None:
            while self._plain_passes and next(self._plain_passes[0], None) is None:
                del self._plain_passes[0]
        elif len(self._decoder):
            with applied(self._patches):
                self._append_tokens(*self._decoder.step())
            self._decoder.release_done()
        done = [number for number, row in self._writing.items() if row.is_done]
        return [(number, self._writing.pop(number).completion) for number in done]

    def close(self, conversation: int) -> None:
        """Frees what is kept for a conversation's next turn."""
        self._kept.pop(conversation, None)

    def _start_together(self, turns: list[TurnRequest], decoder: SlotDecoder) -> None:
        """Reads the prompt that the turns share, and draws their first tokens."""
        first, prompt = turns[0], turns[0].request.prompt
        history = self._kept.get(first.conversation)
        if self._can_continue:
            history = self._histories.read(prompt[: first.kept_tokens], history)
            self._kept |= {turn.conversation: history for turn in turns}
        history = self._histories.read(prompt, history)
        rows = [self._writing[turn.conversation] for turn in turns]
        self._append_tokens(rows, history.logits.expand(len(rows), -1))
        going_on = [row for row in rows if not row.is_done]
        read = ReadPrompt(
            len(prompt), history.cache, 0, is_last_of_source=False, unstarted=len(going_on)
        )
        for row in going_on:
            decoder.start(row, read)
