"""The frozen policy that DPO, KTO and RL measure the model against.

Under LoRA it is the same model with the adapter's first values swapped in, or with the adapter off,
so the base is held once. Otherwise it is a second model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from trl.trainer.utils import add_fused_lm_head

from core.engine.sharding import load_on_ranks
from core.models.loading import grow_embedding
from core.spec.plan import loads_second_model
from core.workspace.job import Job

Weights = dict[str, torch.Tensor]


def weights_to_keep(job: Job, model: Any) -> Weights:
    """What a reference needs of the model as it starts. A resume cannot get that from it."""
    if job.spec.reference != "parent" or job.spec.lora is None:
        return {}
    return {name: p.detach().cpu().clone() for name, p in _trained(model).items()}


class Reference:
    def __init__(self, job: Job, model: Any, kept: Weights) -> None:
        self._model = model
        self._second = None
        if loads_second_model(job.spec, job.plan.start):
            self._second = load_on_ranks(job, lambda: _second_model(job))
        trained = _trained(model) if kept else {}
        # By order and not by name: a text-only class may have stored them under other names.
        pairs = zip(trained.values(), kept.values(), strict=True)
        self._swaps = [(parameter, start.to(parameter.device)) for parameter, start in pairs]

    @contextmanager
    def policy(self) -> Iterator[Any]:
        if self._second is not None:
            yield self._second
        elif not self._swaps:
            with self._model.disable_adapter():
                yield self._model
        else:
            self._swap()
            try:
                yield self._model
            finally:
                self._swap()

    def _swap(self) -> None:
        for parameter, other in self._swaps:
            parameter.data, other.data = other.data, parameter.data


def _trained(model: Any) -> Weights:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def _second_model(job: Job) -> Any:
    source = job.plan.start.origin if job.spec.reference == "base" else job.base
    # In the policy's own precision, so that the two start equal.
    dtype = job.plan.dtype if job.spec.lora else "float32"
    model = job.load(source, dtype=dtype, device=job.placement).eval().requires_grad_(False)
    grow_embedding(model, job.plan.vocabulary.embedding_rows)
    add_fused_lm_head(model, temperature=getattr(job.spec.algorithm, "temperature", 1.0))
    return model
