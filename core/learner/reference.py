"""The frozen policy that DPO, KTO and RL compare the model with."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from core.engine.batches import Batch
from core.engine.fused_head import attach_fused_head
from core.learner.learner import Learner

Weights = dict[str, torch.Tensor]


def trained_weights(model: Any) -> Weights:
    """Returns the parameters that train, by name."""
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


class ReferencePolicy:
    """A second model if one is given. Otherwise it is the learner's own, so the base is held once:
    with `adapter_weights` swapped in, or with the adapter turned off if there are none."""

    def __init__(
        self, learner: Learner, second_model: Any = None, adapter_weights: Weights | None = None
    ) -> None:
        self._learner, self._second_model = learner, second_model
        if second_model is not None:
            attach_fused_head(second_model, learner.settings.temperature)
        self._swaps = []
        if adapter_weights:
            # They match by order, since a text-only class may have stored them under other names.
            own = trained_weights(learner.model).values()
            pairs = zip(own, adapter_weights.values(), strict=True)
            self._swaps = [(parameter, start.to(parameter.device)) for parameter, start in pairs]

    def log_probs(self, batch: Batch) -> torch.Tensor:
        """Returns each trained token's log-probability, on the learner's own path."""
        passes = self._learner.passes
        with self._model() as model:
            forward = partial(passes.forward, model.eval())
            return passes.collect(batch, forward, ("log_probs",)).log_probs

    @contextmanager
    def _model(self) -> Iterator[Any]:
        policy = self._learner.model
        if self._second_model is not None:
            yield self._second_model
        elif not self._swaps:
            with policy.disable_adapter():
                yield policy
        else:
            self._swap()
            try:
                yield policy
            finally:
                self._swap()

    def _swap(self) -> None:
        for parameter, other in self._swaps:
            parameter.data, other.data = other.data, parameter.data
