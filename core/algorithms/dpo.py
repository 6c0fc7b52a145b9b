"""Direct preference optimisation (Rafailov et al., 2023), and its variants under TRL's names.

    reward = beta * (log p(completion | prompt) - log p_reference(completion | prompt))
    loss   = mean over pairs of -log sigmoid(reward of the chosen - reward of the rejected)

That loss starts at ln 2. Three variants (`sft`, `aot` and `aot_unpaired`) depend on other rows, and
are computed over the whole batch however it is cut.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from core.algorithms.measures import HeldOut, Measures
from core.algorithms.preferences import (
    ROUNDING,
    ReferenceAlgorithm,
    chosen_and_rejected,
    chosen_nll,
    completion_sums,
    is_chosen,
    pair_metrics,
    wins,
    with_mean_chosen_tokens,
)
from core.engine.batches import Batch, Examples, take, trained_mask
from core.learner import Loss, Outputs
from core.spec.preferences import SORTING_LOSSES, Dpo, DpoLoss

DISCOPOP_TEMPERATURE = 0.05


@dataclass(frozen=True)
class Pairs:
    """What the variants are computed from. Each tensor has one value for each pair."""

    chosen: Tensor  # the reward of the chosen completion
    rejected: Tensor
    margin: Tensor  # chosen - rejected
    margin_per_token: Tensor  # the same, with each reward divided by its completion's length
    chosen_nll: Tensor  # its part of the SFT loss on the batch's chosen completions
    beta: float
    smoothing: float  # the probability that a pair is labelled the wrong way round


def _smoothed_sigmoid(p: Pairs) -> Tensor:
    return -(1 - p.smoothing) * logsigmoid(p.margin) - p.smoothing * logsigmoid(-p.margin)


def _robust(p: Pairs) -> Tensor:
    """An unbiased estimate of the sigmoid loss under flipped labels (Chowdhury et al., 2024)."""
    unbiased = -(1 - p.smoothing) * logsigmoid(p.margin) + p.smoothing * logsigmoid(-p.margin)
    return unbiased / (1 - 2 * p.smoothing)


def _exo_pair(p: Pairs) -> Tensor:
    """The KL divergence from the model's preference to the smoothed label (Ji et al., 2024)."""
    right = sigmoid(p.margin) * (logsigmoid(p.margin) - math.log1p(-p.smoothing))
    return right + sigmoid(-p.margin) * (logsigmoid(-p.margin) - math.log(p.smoothing))


def _nca_pair(p: Pairs) -> Tensor:
    """Noise contrastive alignment (Chen et al., 2024)."""
    return -logsigmoid(p.chosen) - (logsigmoid(-p.chosen) + logsigmoid(-p.rejected)) / 2


def _discopop(p: Pairs) -> Tensor:
    """A blend of the sigmoid and the exponential loss (Lu et al., 2024)."""
    blend = sigmoid(p.margin / DISCOPOP_TEMPERATURE)
    return -(1 - blend) * logsigmoid(p.margin) + blend * (-p.margin).exp()


def _udpo(p: Pairs) -> Tensor:
    """The likelihood of a label that may be flipped, scaled so that its steepest slope is 1."""
    odds = p.smoothing / (1 - p.smoothing)
    flipped = logsigmoid(-p.margin) + (math.log(odds) if odds else -math.inf)
    scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
    return -scale * torch.logaddexp(logsigmoid(p.margin), flipped)


VARIANTS: dict[DpoLoss, Callable[[Pairs], Tensor]] = {
    "sigmoid": lambda p: -logsigmoid(p.margin),
    "sigmoid_norm": lambda p: -logsigmoid(p.margin_per_token),
    "hinge": lambda p: torch.relu(1 - p.margin),
    "ipo": lambda p: ((p.margin_per_token - 0.5) / p.beta) ** 2,
    "exo_pair": _exo_pair,
    "nca_pair": _nca_pair,
    "robust": _robust,
    "bco_pair": lambda p: -logsigmoid(p.chosen) - logsigmoid(-p.rejected),
    "sppo_hard": lambda p: ((p.chosen - 0.5) ** 2 + (p.rejected + 0.5) ** 2) / p.beta**2,
    # These two compare sorted lists. `_matched_by_rank` has lined those up in the batch.
    "aot": _smoothed_sigmoid,
    "aot_unpaired": _smoothed_sigmoid,
    "apo_zero": lambda p: sigmoid(-p.chosen) + sigmoid(p.rejected),
    "apo_down": lambda p: sigmoid(p.chosen) + sigmoid(-p.margin),
    "discopop": _discopop,
    "udpo": _udpo,
    "sft": lambda p: p.chosen_nll,
}


def dpo_loss(settings: Dpo, batch: Batch, outputs: Outputs) -> Loss:
    """The batch has each sequence's `reference` log-probability, and `mean_chosen_tokens`."""
    rewards = settings.beta * (completion_sums(outputs.log_probs) - batch["reference"])
    chosen, rejected = rewards.chunk(2)
    per_token = (rewards / trained_mask(batch).sum(dim=1).clamp(min=1)).chunk(2)
    pairs = Pairs(
        chosen=chosen,
        rejected=rejected,
        margin=chosen - rejected,
        margin_per_token=per_token[0] - per_token[1],
        chosen_nll=chosen_nll(batch, outputs.log_probs),
        beta=settings.beta,
        smoothing=settings.label_smoothing,
    )
    terms = [weight * VARIANTS[name](pairs) for name, weight in settings.loss_weights.items()]
    loss = torch.stack(terms).sum(dim=0).mean()
    if _sorts(settings):  # these are no longer the data's pairs, which are measured beforehand
        return Loss(loss)
    return Loss(loss, pair_metrics(chosen, rejected, settings.beta * ROUNDING))


class DpoAlgorithm(ReferenceAlgorithm[Dpo]):
    loss = staticmethod(dpo_loss)

    def batches(self, examples: Examples, step: int) -> Iterator[Batch]:
        batch = with_mean_chosen_tokens(self.collate(examples))
        batch["reference"] = self.reference_sums(examples)
        yield self._matched_by_rank(batch) if _sorts(self.settings) else batch

    def measure(self, held_out: HeldOut) -> Measures:
        """Uses the sigmoid loss whichever variant trains, so that jobs can be compared."""
        scores, reference = held_out.scores, held_out.reference
        assert scores and reference
        rewards = self.settings.beta * (scores.values - reference.values)
        margins = torch.sub(*chosen_and_rejected(rewards))
        likelihood_margins = torch.sub(*chosen_and_rejected(scores.values / scores.tokens))
        return Measures(
            loss=-logsigmoid(margins).numpy(),
            means={
                "accuracy": wins(margins).numpy(),
                "likelihood_accuracy": wins(likelihood_margins).numpy(),
            },
            desired_sequences=is_chosen(scores),
        )

    def _matched_by_rank(self, batch: Batch) -> Batch:
        """Puts the items of equal rank in the two sorted lists of an AOT loss into one pair."""
        policy = completion_sums(self.learner.log_probs(batch)).view(-1, 2)
        reference, beta = batch["reference"].view(-1, 2), self.settings.beta
        ratios = policy - reference
        chosen, rejected = beta * ratios.T
        self.learner.metrics.update(pair_metrics(chosen, rejected, beta * ROUNDING))
        if "aot_unpaired" in self.settings.loss_weights:
            return take(batch, (2 * ratios.argsort(dim=0) + torch.tensor([0, 1])).flatten())
        ranks = (policy[:, 0] - policy[:, 1]).argsort().argsort()
        matched = reference[(reference[:, 0] - reference[:, 1]).argsort()][ranks]
        return batch | {"reference": matched.flatten()}


def _sorts(settings: Dpo) -> bool:
    return bool(SORTING_LOSSES & set(settings.loss_weights))


ALGORITHM = DpoAlgorithm
