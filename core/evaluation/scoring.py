"""Scoring sequences with a freshly loaded model, through its own forward pass.

Nothing here uses the fast path or the fused head, so the report is an independent check of them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from core.algorithms import algorithm_of
from core.algorithms.measures import ScoreBatch, SequenceScores, label_scores
from core.engine.batches import Batch, images_in, split, trained_mask
from core.engine.divergence import CHUNK_LOGITS, Divergence
from core.engine.vision import showing_rows
from core.learner.passes import fill_masks
from core.models.heads import unwrapped
from core.models.probe import PROBE_TOKENS
from core.protocol.tasks import Reporter
from core.sizing.peak import release_heap
from core.workspace.job import Job
from core.workspace.teacher import completed_by, load_teacher


def score_held_out(
    model: Any, job: Job, examples: Any, token_budget: int, say: Reporter
) -> SequenceScores:
    """Scores the examples as the job's algorithm does in training, against its teacher if any."""
    algorithm = algorithm_of(job)
    if algorithm.settings.sampled_tokens:
        examples = completed_by(model, job, list(examples), token_budget, say)
    return algorithm.score(examples, scorer(model, job, token_budget, load_teacher(job)))


def scorer(model: Any, job: Job, token_budget: int, teacher: Any = None) -> ScoreBatch:
    """Returns a function that scores a batch with the model, `token_budget` tokens at a time."""

    @torch.no_grad()
    def score_batch(batch: Batch) -> tuple[np.ndarray, ...]:
        found = torch.zeros(
            2 if teacher is None else 3, len(batch["input_ids"]), dtype=torch.float64
        )
        for part in split(batch | {"row": torch.arange(found.shape[1])}, token_budget):
            release_heap(job.device)
            on_device = {name: tensor.to(model.device) for name, tensor in part.items()}
            if teacher is None:
                found[:, part["row"]] = _values_and_hits(model, on_device, job).double().cpu()
            else:
                found[:, part["row"]] = _against_teacher(model, teacher, on_device)
        return tuple(found.numpy())

    return score_batch


def _values_and_hits(model: Any, batch: Batch, job: Job) -> torch.Tensor:
    if job.plan.start.head == "score":
        outputs = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
        return torch.stack([outputs.logits[:, 0], torch.zeros_like(outputs.logits[:, 0])])
    if job.plan.start.head == "labels":
        outputs = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
        return label_scores(outputs.logits, batch["label"])
    if job.plan.start.head == "masks":
        assert job.plan.diffusion
        filled = fill_masks(model, batch, job.plan.diffusion)
        return torch.stack([filled.log_probs, filled.is_top1]).double().sum(dim=2)
    return _log_probs_and_hits(model, batch)


def _log_probs_and_hits(model: Any, batch: Batch) -> torch.Tensor:
    """Returns each sequence's log-probability, and how many of its tokens the model ranks first.

    The model makes the logits itself, so an adapter on its head counts, as does any scaling or
    capping. To save memory, it makes them for a few trained positions at a time.
    """
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    sums = torch.zeros(2, len(batch["input_ids"]), dtype=torch.float64)
    with (
        _computed_once(_backbone(unwrapped(model))),
        showing_rows(model, batch["input_ids"], images_in(batch)),
    ):
        for places in trained_mask(batch)[:, 1:].nonzero().split(PROBE_TOKENS):
            rows, positions = places.T
            logits = _logits_at(model, inputs, rows, positions).float()
            targets = batch["input_ids"][rows, positions + 1].to(logits.device)
            losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            found = torch.stack([-losses, logits.argmax(dim=-1) == targets])
            sums.index_add_(1, rows.cpu(), found.double().cpu())
    return sums


def _against_teacher(model: Any, teacher: Any, batch: Batch) -> torch.Tensor:
    """Returns each sequence's log-probability, at how many of its tokens both models rank the same
    token first, and the sum of its KL divergences from the teacher."""
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    for_teacher = {name: tensor.to(teacher.device) for name, tensor in inputs.items()}
    sums = torch.zeros(3, len(batch["input_ids"]), dtype=torch.float64)
    at_once = max(
        CHUNK_LOGITS[teacher.device.type] // teacher.config.get_text_config().vocab_size, 1
    )
    with _computed_once(_backbone(unwrapped(model))), _computed_once(_backbone(unwrapped(teacher))):
        for places in trained_mask(batch)[:, 1:].nonzero().split(at_once):
            rows, positions = places.T
            logits = _logits_at(model, inputs, rows, positions).float()
            taught = _logits_at(teacher, for_teacher, rows, positions).to(logits)
            targets = batch["input_ids"][rows, positions + 1].to(logits.device)
            log_probs, divergence, agreement = Divergence().of_logits(logits, taught, targets)
            found = torch.stack([log_probs, agreement, divergence])
            sums.index_add_(1, rows.cpu(), found.double().cpu())
    return sums


def _backbone(model: Any) -> torch.nn.Module:
    """Returns the part of the model below its head. Some models, such as Llama 4, give themselves
    as their `base_model`. If no part is found, an unused module stands in, which caches nothing."""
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
    """Makes the backbone reuse its first output, while a model is called with the same inputs."""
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
        if own:  # accelerate sets one on a model that is spread over several GPUs
            vars(backbone)["forward"] = own
