"""Odds ratio preference optimisation (Hong et al., 2024).

p    = exp(the mean log-probability of a completion's tokens)
odds = p / (1 - p)
loss = the SFT loss on the chosen completions
       + beta * mean over pairs of -log sigmoid(log odds of the chosen - those of the rejected)
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import logsigmoid

from core.algorithms.base import Algorithm
from core.algorithms.measures import HeldOut, Measures
from core.algorithms.preferences import (
    chosen_and_rejected,
    chosen_nll,
    completion_sums,
    is_chosen,
    pair_metrics,
    wins,
    with_mean_chosen_tokens,
)
from core.engine.batches import Batch, Examples, is_in_image, trained_mask
from core.learner import Loss, Outputs
from core.spec.preferences import Orpo


def log_odds(mean_log_probs: torch.Tensor) -> torch.Tensor:
    # A completion that the model is sure of rounds to p = 1, whose odds would be infinite.
    return mean_log_probs - torch.log(-torch.expm1(mean_log_probs.clamp(max=-1e-7)))


def orpo_loss(settings: Orpo, batch: Batch, outputs: Outputs) -> Loss:
    """The batch marks its `completion` tokens, and has `mean_chosen_tokens`."""
    completion = batch["completion"]
    means = completion_sums(outputs.log_probs * completion) / completion.sum(dim=1)
    chosen, rejected = means.chunk(2)
    sft = chosen_nll(batch, outputs.log_probs)
    odds_ratio = -logsigmoid(log_odds(chosen) - log_odds(rejected))
    metrics = pair_metrics(settings.beta * chosen, settings.beta * rejected)
    metrics |= {"sft_loss": sft, "odds_ratio_loss": odds_ratio}
    return Loss((sft + settings.beta * odds_ratio).mean(), metrics)


class OrpoAlgorithm(Algorithm[Orpo]):
    loss = staticmethod(orpo_loss)

    def batches(self, examples: Examples, step: int) -> Iterator[Batch]:
        batch = self.collate(examples)
        batch["completion"] = trained_mask(batch)
        if self.settings.train_on_prompt:  # every chosen token but the first, which none predicts
            ids, labels = batch["input_ids"][0::2, 1:], batch["labels"][0::2, 1:]
            is_text = batch["attention_mask"].bool() & ~is_in_image(batch)
            labels.copy_(ids.where(is_text[0::2, 1:], labels))
        yield with_mean_chosen_tokens(batch)

    def measure(self, held_out: HeldOut) -> Measures:
        """Uses the odds-ratio loss alone. The SFT loss is far larger and falls as the model learns
        the format, so the sum would call a model better that had learnt the wrong preference. The
        report's perplexity shows the SFT part."""
        scores = held_out.scores
        assert scores
        chosen, rejected = chosen_and_rejected(scores.values / scores.tokens)
        return Measures(
            loss=-logsigmoid(log_odds(chosen) - log_odds(rejected)).numpy(),
            means={"accuracy": wins(chosen - rejected).numpy()},
            desired_sequences=is_chosen(scores),
        )


ALGORITHM = OrpoAlgorithm
