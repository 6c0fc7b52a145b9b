"""Scoring sequences with a freshly loaded model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from core.engine.batches import Batch, collate, split, trained_mask
from core.evaluation.denoising import denoising_scores
from core.models.heads import unwrapped
from core.models.probe import PROBE_TOKENS
from core.sizing.peak import release_heap
from core.workspace.job import Job

EXAMPLES_AT_ONCE = 256


@dataclass(frozen=True)
class Scored:
    """One number for each sequence of some examples."""

    values: np.ndarray  # the log-probability of its trained tokens; from a reward model, its score
    tokens: np.ndarray  # how many trained tokens it has
    example: np.ndarray  # whose it is
    restored: np.ndarray | None = (
        None  # for diffusion, [2, sequences]: masks filled rightly, and all
    )


@torch.no_grad()
def score(model: Any, examples: Any, job: Job, token_budget: int) -> Scored:
    """`examples` are a list or a data set, as the token file holds them."""
    parts = []
    for first in range(0, len(examples), EXAMPLES_AT_ONCE):
        last = min(first + EXAMPLES_AT_ONCE, len(examples))
        batch = collate([examples[at] for at in range(first, last)], job.tokenizer.pad_token_id)
        found = _score_batch(model, batch, job, token_budget)
        parts.append(torch.cat([batch["example"][None] + first, found]))
    example, values, tokens, *restored = torch.cat(parts, dim=1).numpy()
    return Scored(values, tokens, example.astype(int), np.stack(restored) if restored else None)


def _score_batch(model: Any, batch: Batch, job: Job, token_budget: int) -> torch.Tensor:
    """[figures, sequences], in the order of `Scored`."""

    def in_passes(whole: Batch, of_part: Callable[[Any, Batch], torch.Tensor]) -> torch.Tensor:
        rows, found = [], []
        for part in split(whole | {"row": torch.arange(len(whole["example"]))}, token_budget):
            release_heap(job.device)
            on_device = {name: tensor.to(model.device) for name, tensor in part.items()}
            rows.append(part["row"])
            found.append(of_part(model, on_device).double().cpu())
        return torch.cat(found, dim=-1)[..., torch.cat(rows).argsort()]

    if job.plan.start.head == "masks":
        return denoising_scores(batch, job, in_passes)
    values = in_passes(batch, _rewards if job.plan.start.head == "score" else _log_probs)
    return torch.stack([values, trained_mask(batch).sum(dim=1)])


def _rewards(model: Any, batch: Batch) -> torch.Tensor:
    return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, 0]


def _log_probs(model: Any, batch: Batch) -> torch.Tensor:
    """Through the model's own forward pass, so that an adapter on its head counts, as does all that
    it does to its logits. Those are made for a few trained positions at a time, to save memory."""
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    sums = torch.zeros(len(batch["input_ids"]), dtype=torch.float64)
    with _computed_once(_backbone(unwrapped(model))):
        for places in trained_mask(batch)[:, 1:].nonzero().split(PROBE_TOKENS):
            rows, positions = places.T
            logits = _logits_at(model, inputs, rows, positions).float()
            targets = batch["input_ids"][rows, positions + 1].to(logits.device)
            losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            sums.index_add_(0, rows.cpu(), -losses.double().cpu())
    return sums


def _backbone(model: Any) -> torch.nn.Module:
    """Some, such as Llama 4, give themselves as their `base_model`. If none is found, a module that
    is never called stands in, and each call computes everything."""
    if model.base_model is not model:
        return model.base_model
    return getattr(model, "model", torch.nn.Identity())


def _logits_at(
    model: Any, inputs: Batch, rows: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    picked = []

    def pick(_head: Any, given: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        picked.append(True)
        hidden = given[0]
        return (hidden[rows.to(hidden.device), positions.to(hidden.device)][None], *given[1:])

    with unwrapped(model).get_output_embeddings().register_forward_pre_hook(pick):
        logits = model(**inputs, use_cache=False).logits
    # A model may use its head's weight without calling the head.
    return logits[0] if picked else logits[rows.to(logits.device), positions.to(logits.device)]


@contextmanager
def _computed_once(backbone: torch.nn.Module) -> Iterator[None]:
    """For a model that is called again and again with the same inputs."""
    own, forward = vars(backbone).get("forward"), backbone.forward
    outputs: list[Any] = []

    def remembered(*args: Any, **kwargs: Any) -> Any:
        if not outputs:
            outputs.append(forward(*args, **kwargs))
        return outputs[0]

    vars(backbone)["forward"] = remembered
    try:
        yield
    finally:
        del vars(backbone)["forward"]
        if own:  # accelerate's, on a model that is spread over several cards
            vars(backbone)["forward"] = own
