"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024).

    ratio = log p(completion | prompt) - log p_reference(completion | prompt)
    loss  = weight * (1 - sigmoid(beta * (ratio - KL)))     for a good completion
            weight * (1 - sigmoid(beta * (KL - ratio)))     for a bad one

KL is the mean ratio, over the whole batch, of each prompt with the completion of the row before it,
and is at least 0. It is 0 for `apo_zero_unpaired`, and for a last batch that has only one row.
"""

import json
from collections.abc import Iterator
from typing import Any

import torch

from core.algorithms.measures import HeldOut, Measures
from core.algorithms.preferences import ROUNDING, ReferenceAlgorithm, completion_sums, wins
from core.engine.batches import Batch, Examples
from core.learner import Loss, Outputs
from core.spec.preferences import Kto


def kto_loss(settings: Kto, batch: Batch, outputs: Outputs) -> Loss:
    """The batch has each sequence's `reference` log-probability, `is_good` and the batch's `kl`."""
    is_good = batch["is_good"]
    rewards = settings.beta * (completion_sums(outputs.log_probs) - batch["reference"])
    metrics = {
        "accuracy": wins(torch.where(is_good, rewards, -rewards), settings.beta * ROUNDING),
        "good_reward": rewards[is_good],
        "bad_reward": rewards[~is_good],
    }
    return Loss(_losses(settings, rewards - settings.beta * batch["kl"], is_good).mean(), metrics)


def _losses(settings: Kto, gains: torch.Tensor, is_good: torch.Tensor) -> torch.Tensor:
    good = settings.desirable_weight * torch.sigmoid(-gains)
    return torch.where(is_good, good, settings.undesirable_weight * torch.sigmoid(gains))


class KtoAlgorithm(ReferenceAlgorithm[Kto]):
    loss = staticmethod(kto_loss)

    def batches(self, examples: Examples, step: int) -> Iterator[Batch]:
        kl = torch.zeros(())
        if self.settings.loss_type == "kto" and len(examples) > 1:
            mismatched = self.collate(_mismatched(examples, self.job.spec.training.max_length))
            policy = completion_sums(self.learner.log_probs(mismatched))
            reference = completion_sums(self.reference.log_probs(mismatched))
            kl = (policy - reference).mean().clamp(min=0)
            self.learner.metrics.add("kl", kl)
        yield self.collate(examples) | {
            "is_good": _labels(examples),
            "reference": self.reference_sums(examples),
            "kl": kl.repeat(len(examples)),
        }

    def measure(self, held_out: HeldOut) -> Measures:
        """Takes KL to be 0, so that no example's loss depends on another's."""
        scores, reference, is_good = held_out.scores, held_out.reference, _labels(held_out.examples)
        assert scores and reference
        rewards = torch.from_numpy(self.settings.beta * (scores.values - reference.values))
        return Measures(
            loss=_losses(self.settings, rewards, is_good).numpy(),
            means={"accuracy": wins(torch.where(is_good, rewards, -rewards)).numpy()},
            desired_sequences=is_good.numpy(),
        )


def _labels(examples: Any) -> torch.Tensor:
    return torch.tensor([json.loads(example["about"])["side"] == "good" for example in examples])


def _mismatched(examples: Examples, max_length: int) -> Examples:
    """Returns each example's prompt with the completion of the example before it."""
    before = examples[-1:] + examples[:-1]
    return [_crossed(*pair, max_length) for pair in zip(examples, before, strict=True)]


def _crossed(asking: dict[str, Any], answering: dict[str, Any], max_length: int) -> dict[str, Any]:
    """Joins one example's prompt to another's completion, each with the images in it."""
    end, start = (example["trained"][0].index(True) for example in (asking, answering))
    [own], [others] = (example.get("images") or [[]] for example in (asking, answering))
    images = [span for span in own if span["end"] <= end] + [
        span | {"start": span["start"] + end - start, "end": span["end"] + end - start}
        for span in others
        if span["start"] >= start
    ]
    length = min([max_length, *(span["start"] for span in images if span["end"] > max_length)])
    return {
        "input_ids": [(asking["input_ids"][0][:end] + answering["input_ids"][0][start:])[:length]],
        "trained": [([False] * end + answering["trained"][0][start:])[:length]],
        "images": [[span for span in images if span["end"] <= length]],
    }


ALGORITHM = KtoAlgorithm
