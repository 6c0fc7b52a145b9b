"""Running a model on a batch: cutting it into micro-batches, and the forward pass of each head."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from core.engine.batches import Batch, at_own_position, trained_mask
from core.engine.paths import StockPath, ValueHead
from core.engine.spreading import on_device_of_head
from core.learner.losses import Outputs
from core.learner.settings import LearnerSettings
from core.models.unmasking import logits_at
from core.sizing.peak import keep_heap, release_heap
from core.spec.diffusion import Denoiser
from core.spec.objective import scores_sequences


class Passes:
    """The forward passes of one rank. `path` is the stock or the fast way to run a model."""

    def __init__(self, settings: LearnerSettings, *, trains_adapter: bool) -> None:
        self.path = StockPath()
        self._settings = settings
        # Gradients of full weights, and recomputed layers, would leave a kept heap full of gaps.
        self._can_keep_heap = trains_adapter and not settings.activation_checkpointing

    def micro_batches(self, batch: Batch) -> Iterator[tuple[Batch, bool]]:
        """Yields this rank's micro-batches on its device, each with whether it counts.

        The ranks of a sharded model gather each layer together, so a rank that has run out of work
        repeats a micro-batch that does not count.
        """
        settings, ranks = self._settings, self._settings.ranks
        numbered = batch | {"row": torch.arange(len(batch["input_ids"]))}
        shares = self.path.deal(
            numbered, ranks.count, settings.micro_batch_tokens, settings.rows_together
        )
        own, most = shares[ranks.rank], max(shares, key=len)
        repeated = [most[-1]] * (len(most) - len(own)) if settings.is_sharded else []
        manage_heap = keep_heap if self.path.is_fast and self._can_keep_heap else release_heap
        for number, micro_batch in enumerate(own + repeated):
            manage_heap(settings.device.type)
            yield self.to_device(micro_batch), number < len(own)

    def forward(
        self, model: Any, batch: Batch, *, routed: bool = False, value_head: ValueHead | None = None
    ) -> Outputs:
        """Runs one micro-batch. With `routed`, the outputs also hold the routers' `aux_loss`."""
        settings = self._settings
        with self.autocast():
            if scores_sequences(settings.head):
                tensors = {"scores": self.path.score(model, batch).logits.squeeze(1).float()}
            elif settings.head == "masks":
                assert settings.denoiser
                tensors = fill_masks(model, batch, settings.denoiser).tensors
            else:
                tensors = self._predict_tokens(model, batch, routed, value_head)
        return Outputs(self.to_device(tensors))  # the head may be on another GPU

    @torch.no_grad()
    def collect(
        self, batch: Batch, forward: Callable[[Batch], Outputs], names: tuple[str, ...]
    ) -> Outputs:
        """Returns the named outputs of the whole batch on the CPU, the same on every rank."""
        is_per_token = not scores_sequences(self._settings.head)
        sequences, positions = batch["input_ids"].shape
        found = torch.zeros(len(names), sequences, positions if is_per_token else 1)
        for micro_batch, counts in self.micro_batches(batch):
            tensors, rows = forward(micro_batch).tensors, micro_batch["row"].cpu()
            values = torch.stack([tensors[name].cpu().view(len(rows), -1) for name in names])
            if counts:
                found[:, rows, : values.shape[2]] = values
        found = self._settings.ranks.sum(found)
        return Outputs(dict(zip(names, found if is_per_token else found[..., 0], strict=True)))

    def autocast(self) -> torch.autocast:
        """Returns the context in which the model computes in the learner's precision."""
        dtype = getattr(torch, self._settings.dtype)
        return torch.autocast(self._settings.device.type, dtype, enabled=dtype != torch.float32)

    def to_device(self, tensors: Batch) -> Batch:
        return {name: tensor.to(self._settings.device) for name, tensor in tensors.items()}

    def _predict_tokens(
        self, model: Any, batch: Batch, routed: bool, value_head: ValueHead | None
    ) -> dict[str, torch.Tensor]:
        with on_device_of_head(model):
            predicted = self.path.predict(model, batch, routed=routed, value_head=value_head)
        tensors = {
            name: at_own_position(predicted[name]) for name in ("log_probs", "entropy", "is_top1")
        }
        if value_head:
            tensors["values"] = at_own_position(predicted["state_values"])
        if routed:
            tensors["aux_loss"] = predicted["aux_loss"].float()
        return tensors


def fill_masks(model: Any, batch: Batch, denoiser: Denoiser) -> Outputs:
    """Hides the tokens in `batch["masked"]`, and scores the trained ones among them."""
    ids, asked = batch["input_ids"], batch["masked"] & trained_mask(batch)
    noised = ids.masked_fill(batch["masked"], denoiser.mask_id)
    logits = logits_at(model, noised, batch["attention_mask"], asked, denoiser.shift_logits).float()
    targets = ids[asked].to(logits.device)
    found = {
        "log_probs": -cross_entropy(logits, targets, reduction="none"),
        "is_top1": logits.argmax(dim=-1) == targets,
    }
    blank = torch.zeros(ids.shape, device=ids.device)
    return Outputs({name: blank.masked_scatter(asked, t.to(blank)) for name, t in found.items()})
