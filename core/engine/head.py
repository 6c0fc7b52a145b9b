"""Computes the output head in tiles of the vocabulary, with its gradient in the forward pass.

d log p(target) / d hidden = weight[target] - sum over tokens of p(token) * weight[token]

That needs only one factor for each position from the loss, so no tile is kept or recomputed. It
takes two products with the head's weight, where TRL's head takes three. A head that is itself
trained recomputes each tile in the backward pass, for its own gradient.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from core.engine.products import product

TILE_LOGITS = 2**19  # few enough to stay in a CPU's cache


@dataclass(frozen=True)
class Head:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap) / temperature"""

    weight: torch.Tensor
    bias: torch.Tensor | None
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def logits(self, hidden: torch.Tensor, tile: slice) -> torch.Tensor:
        bias = None if self.bias is None else self.bias[tile].to(hidden.dtype)
        logits = product(hidden, self.weight[tile].to(hidden.dtype), bias).float()
        if self.softcap:
            logits.mul_(self.scale / self.softcap).tanh_()
        factor = (self.softcap or self.scale) / self.temperature
        return logits if factor == 1 else logits.mul_(factor)

    def tiles(self, rows: int) -> Iterator[slice]:
        width = max(TILE_LOGITS // max(rows, 1) // 128, 2) * 128
        return (slice(start, start + width) for start in range(0, len(self.weight), width))

    def cap_slope(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns the derivative of the soft cap where it gave these logits."""
        assert self.softcap
        return 1 - (logits * (self.temperature / self.softcap)).square_()


def score_targets(
    hidden: torch.Tensor, head: Head, targets: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Returns each target's log-probability, the entropy, the mean logit, and whether the target
    is the likeliest token.

    Only the first has a gradient. Of tied tokens the first is likeliest, as in greedy decoding.
    """
    device = hidden.device.type
    if torch.is_autocast_enabled(device):
        hidden = hidden.to(torch.get_autocast_dtype(device))
    learns = torch.is_grad_enabled() and hidden.requires_grad
    with torch.autocast(device, enabled=False):
        return _Targets.apply(hidden, head.weight, head.bias, head, targets, learns)


def _largest_before(logits: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    is_later = torch.arange(logits.shape[1], device=logits.device) >= columns[:, None]
    return logits.masked_fill(is_later, -torch.inf).amax(dim=1)


class _Targets(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        hidden, weight, bias, head, targets, learns = inputs
        # Sums of exponentials are held relative to `top`, the largest logit so far.
        chosen, mass, moment, total = hidden.new_zeros(4, len(hidden), dtype=torch.float32)
        top = torch.full_like(mass, -torch.inf)
        earlier = top.clone()  # the largest logit before the target's
        expected = torch.zeros_like(hidden, dtype=torch.float32)
        for tile in head.tiles(len(hidden)):
            logits, start = head.logits(hidden, tile), tile.start
            column = (targets - start).clamp(0, logits.shape[1] - 1)
            chosen = torch.where(targets >= start, logits.gather(1, column[:, None])[:, 0], chosen)
            total += logits.sum(dim=1)
            rows = (targets - start == column).nonzero()[:, 0]
            earlier[rows] = torch.maximum(top[rows], _largest_before(logits[rows], column[rows]))
            top, last_top = torch.maximum(top, logits.amax(dim=1)), top
            decay, odds = (last_top - top).exp_(), (logits - top[:, None]).exp_()
            mass = mass * decay + odds.sum(dim=1)
            pull = odds * head.cap_slope(logits) if learns and head.softcap else odds
            moment = moment * decay + logits.mul_(odds).sum(dim=1)
            if learns:
                expected.mul_(decay[:, None])
                expected += product(pull.to(hidden.dtype), head.weight[tile].to(hidden.dtype).T)
        log_total, slope = top + mass.log(), None
        if learns:
            own = head.weight[targets].float()
            own = own * head.cap_slope(chosen)[:, None] if head.softcap else own
            slope = (own - expected / mass[:, None]) * head.scale / head.temperature
        ctx.head, trains_head = head, any(ctx.needs_input_grad[1:3])
        ctx.save_for_backward(slope, *(hidden, weight, bias, targets, log_total) * trains_head)
        is_likeliest = (chosen >= top) & (chosen > earlier)
        others = log_total - moment / mass, total / len(head.weight), is_likeliest
        ctx.mark_non_differentiable(*others)
        return chosen - top - mass.log(), *others

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, *_: Any) -> tuple[torch.Tensor | None, ...]:
        slope, *kept = ctx.saved_tensors
        of_hidden = None if slope is None else gradient[:, None] * slope
        if not kept:
            return of_hidden, None, None, None, None, None
        hidden, weight, bias, targets, log_total = kept
        head = replace(ctx.head, weight=weight, bias=bias)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for tile in head.tiles(len(hidden)):
            of_logits = _tile_gradient(head, hidden, tile, targets, log_total, gradient)
            if of_weight is not None:
                of_weight[tile] = product(of_logits.to(hidden.dtype).T, hidden.T)
            if of_bias is not None:
                of_bias[tile] = of_logits.sum(dim=0)
        return of_hidden, of_weight, of_bias, None, None, None


def _tile_gradient(
    head: Head,
    hidden: torch.Tensor,
    tile: slice,
    targets: torch.Tensor,
    log_total: torch.Tensor,
    gradient: torch.Tensor,
) -> torch.Tensor:
    """Returns the gradient of one tile of `hidden @ weight.T + bias`."""
    logits = head.logits(hidden, tile)
    errors = (logits - log_total[:, None]).exp_()
    rows = ((targets >= tile.start) & (targets < tile.stop)).nonzero()[:, 0]
    errors[rows, targets[rows] - tile.start] -= 1
    if head.softcap:
        errors.mul_(head.cap_slope(logits))
    return errors.mul_(gradient[:, None] * (-head.scale / head.temperature))
