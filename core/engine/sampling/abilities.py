"""Probes which sampling optimisations a model supports, and warns of those that it does not."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from core.engine.patching import Patch
from core.engine.sampling.graphs import can_replay
from core.engine.sampling.probe import DecodingProbe
from core.engine.sampling.requests import SamplerLimits
from core.engine.support import steady_context
from core.models.heads import unwrapped

# Gives every rank of a sharded model the first rank's tensor, so that they all act alike.
Agree = Callable[[torch.Tensor], torch.Tensor]
# Receives a warning, once for each model, about each optimisation that the model cannot use.
Notify = Callable[[str], None]


@dataclass
class _Findings:
    faults: dict[str, str | None] = field(default_factory=dict)  # by the name of the ability
    notices: set[str] = field(default_factory=set)


_findings: WeakKeyDictionary[Any, _Findings] = WeakKeyDictionary()


class SamplerAbilities:
    """Probes a model for each ability when it is first needed, and remembers the result."""

    def __init__(self, model: Any, agree: Agree, notify: Notify) -> None:
        self._model, self._agree, self._notify = model, agree, notify
        self._probe, self._found = DecodingProbe(model), _findings.setdefault(model, _Findings())

    def has_slots(self, stand_ins: list[Patch]) -> bool:
        """Returns whether the slot cache serves the model."""
        notice = (
            "Continuous batching cannot serve this model: {}. The sampler takes its plain path, "
            "which takes more time."
        )
        return self._passes("slots", lambda: self._probe.why_not_slots(stand_ins), notice)

    def plain_limits(self, limits: SamplerLimits) -> SamplerLimits:
        """Returns the limits within which the plain path is right for the model."""
        notice = "The sampler writes this model's completions one at a time, since in a batch {}."
        if limits.rows > 1 and not self._passes("rows", self._probe.why_not_batches, notice):
            limits = replace(limits, rows=1)
        return self.prefill_limits(limits, together=limits.rows)

    def prefill_limits(self, limits: SamplerLimits, together: int = 1) -> SamplerLimits:
        """Returns limits that fit `together` prompts in one pass, if the model needs that."""
        notice = "The sampler reads this model's prompts whole, since in pieces {}."
        whole = together * limits.longest_prompt
        is_cut = whole > limits.prefill_tokens
        if not is_cut or self._passes("pieces", self._probe.why_not_pieces, notice):
            return limits
        return replace(limits, prefill_tokens=whole)

    def can_continue(self) -> bool:
        """Returns whether several tokens can be added to a cache, as a later turn's are."""
        notice = "The sampler reads each turn's whole prompt again, since in pieces {}."
        return self._passes("pieces", self._probe.why_not_pieces, notice)

    def may_replay(self) -> bool:
        """Returns whether a CUDA graph is worth trying. Each graph is probed as it is made."""
        return "graphs" not in self._found.faults and can_replay(self._model)

    def refuse_graphs(self, reason: str) -> None:
        self._found.faults["graphs"] = reason
        self._say(f"The sampler uses no CUDA graph for this model: {reason}. It takes more time.")

    def check_length(self, tokens: int) -> None:
        """Warns if rows of this length would change the rotary embedding for the whole batch."""
        if tokens > (context := steady_context(unwrapped(self._model).config.get_text_config())):
            self._say(
                f"Past {context} tokens this model's rotary embedding depends on the longest row "
                "of a pass, so a completion can then depend on the rows beside it. To avoid that, "
                f"keep a prompt and its completion within {context} tokens."
            )

    def _passes(self, ability: str, probe: Callable[[], str | None], notice: str) -> bool:
        if ability not in self._found.faults:
            fault = probe()
            if self._agree(torch.tensor([int(fault is not None)], device=self._model.device)):
                self._found.faults[ability] = fault or "it failed the probe on another device"
                self._say(notice.format(self._found.faults[ability]))
            else:
                self._found.faults[ability] = None
        return self._found.faults[ability] is None

    def _say(self, notice: str) -> None:
        if notice not in self._found.notices:
            self._found.notices.add(notice)
            self._notify(notice)
