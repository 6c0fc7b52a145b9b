"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), through TRL.

    ratio = log p(reply | prompt) - log p_reference(reply | prompt)
    loss  = weight * (1 - sigmoid(beta * (ratio - KL)))     for a good reply
            weight * (1 - sigmoid(beta * (KL - ratio)))     for a bad one

KL is the mean ratio, over the whole batch, of each prompt with the reply of the row before it, and
at least 0. A last batch of one row has no other reply, and takes 0.
"""

import json
from collections.abc import Iterator
from typing import Any

import torch
from trl import KTOConfig, KTOTrainer

from core.engine.batches import Batch, Examples, trained_mask
from core.engine.fused_head import OwnReference
from core.spec.preferences import Kto
from core.training.arguments import training_arguments
from core.training.judged import ROUNDING, RatioTrainer, reply_sums, wins
from core.training.trainer import Measures
from core.workspace.job import Job


class KtoTrainer(RatioTrainer, OwnReference, KTOTrainer):
    def __init__(self, job: Job, model: Any, examples: Any) -> None:
        kto = job.spec.algorithm
        assert isinstance(kto, Kto)
        settings = kto.model_dump(exclude={"name", "reference"})
        super().__init__(job, model, examples, KTOConfig(**training_arguments(job), **settings))
        # TRL fixes the order, to mismatch rows ahead of time. Here that is done for each batch.
        self.args.train_sampling_strategy = "random"

    def updates(self, examples: Examples) -> Iterator[Batch]:
        batch, kl = self._labelled(examples), torch.zeros(())
        if self.loss_type == "kto" and len(examples) > 1:
            mismatched = self.collate(mismatch(examples, self.job.spec.training.max_length))
            kl = (reply_sums(self.log_probs(mismatched)) - self.reference_sums(mismatched)).mean()
            self.tallies.add("kl", kl.clamp(min=0))
        yield batch | {"reference": self.remembered_sums(examples), "kl": kl.repeat(len(examples))}

    def mean_loss(self, batch: Batch, outputs: Any) -> torch.Tensor:
        is_good = batch["is_good"]
        rewards = self.beta * (reply_sums(outputs.log_probs) - batch["reference"])
        self.tallies.add(
            "accuracy", wins(torch.where(is_good, rewards, -rewards), self.beta * ROUNDING)
        )
        self.tallies.add("good_reward", rewards[is_good])
        self.tallies.add("bad_reward", rewards[~is_good])
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "kl")}
        inputs |= {
            "completion_mask": trained_mask(batch).long(),
            "label": is_good,
            "ref_logps": batch["reference"],
            "ref_KL_logps": torch.zeros_like(batch["kl"]),
        }
        return self.trl_loss(inputs, outputs)

    def judge(self, examples: Examples) -> Measures:
        """With a KL of 0, so that no row's loss depends on another's."""
        batch = self._labelled(examples)
        is_good, ratios = batch["is_good"], self.held_out_ratios(batch)
        margins = self.beta * torch.where(is_good, ratios, -ratios)
        weights = torch.where(is_good, self.desirable_weight, self.undesirable_weight)
        return {"loss": weights * (1 - margins.sigmoid()), "accuracy": wins(margins)}

    def _labelled(self, examples: Examples) -> Batch:
        is_good = [json.loads(example["about"])["side"] == "good" for example in examples]
        return self.collate(examples) | {"is_good": torch.tensor(is_good)}


def mismatch(examples: Examples, max_length: int) -> Examples:
    parts = []
    for example in examples:
        [ids], [trained] = example["input_ids"], example["trained"]
        start = trained.index(True)
        parts.append((ids[:start], ids[start:], trained[start:]))
    return [
        {
            "input_ids": [(prompt + reply)[:max_length]],
            "trained": [([False] * len(prompt) + trained)[:max_length]],
        }
        for (prompt, _, _), (_, reply, trained) in zip(parts, parts[-1:] + parts, strict=False)
    ]
