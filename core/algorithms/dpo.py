"""Direct preference optimisation (Rafailov et al., 2023), through TRL.

    ratio = log p(reply | prompt) - log p_reference(reply | prompt)
    loss  = mean over pairs of -log sigmoid(beta * (ratio of the chosen - ratio of the rejected))

It starts at ln 2. Of TRL's other losses three span rows, and are made to span the whole batch.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import logsigmoid
from trl import DPOConfig, DPOTrainer

from core.engine.batches import Batch, Examples, take, trained_mask
from core.engine.fused_head import OwnReference
from core.spec.preferences import SORTING_LOSSES, Dpo
from core.training.arguments import training_arguments
from core.training.judged import ROUNDING, RatioTrainer, reply_sums, wins
from core.training.trainer import Measures
from core.workspace.job import Job


class DpoTrainer(RatioTrainer, OwnReference, DPOTrainer):
    def __init__(self, job: Job, model: Any, examples: Any) -> None:
        dpo = job.spec.algorithm
        assert isinstance(dpo, Dpo)
        self._weights = dpo.loss_weights
        self._sorts = bool(SORTING_LOSSES & set(self._weights))
        settings = {"loss_type": list(self._weights), "label_smoothing": dpo.label_smoothing}
        args = DPOConfig(**training_arguments(job), beta=dpo.beta, **settings)
        super().__init__(job, model, examples, args)

    def updates(self, examples: Examples) -> Iterator[Batch]:
        batch = self.collate(examples)
        batch["reference"] = self.remembered_sums(examples)
        self._mean_chosen_tokens = trained_mask(batch)[0::2].sum() / len(examples)
        yield self._matched_by_rank(batch) if self._sorts else batch

    def mean_loss(self, batch: Batch, outputs: Any) -> torch.Tensor:
        reference, trained = batch["reference"], trained_mask(batch)
        if not self._sorts:
            self._tally(*(reply_sums(outputs.log_probs) - reference).chunk(2))
        # `sft` is a mean over tokens, and a micro-batch counts by its pairs.
        length = float(trained.chunk(2)[0].sum(dim=1).float().mean() / self._mean_chosen_tokens)
        self.loss_weights = [
            w * (length if name == "sft" else 1) for name, w in self._weights.items()
        ]
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = reference.chunk(2)
        return self.trl_loss(inputs | {"completion_mask": trained.long()}, outputs)

    def judge(self, examples: Examples) -> Measures:
        """By the sigmoid loss whatever trains, so that jobs can be compared."""
        ratios = self.held_out_ratios(self.collate(examples))
        margins = self.beta * (ratios[0::2] - ratios[1::2])
        return {"loss": -logsigmoid(margins), "accuracy": wins(margins)}

    def _matched_by_rank(self, batch: Batch) -> Batch:
        """The aot losses pair two sorted lists. Paired here, any part sorts as it stands."""
        policy = reply_sums(self.log_probs(batch)).view(-1, 2)
        reference = batch["reference"].view(-1, 2)
        ratios = policy - reference
        self._tally(*ratios.T)
        if "aot_unpaired" in self._weights:
            return take(batch, (2 * ratios.argsort(dim=0) + torch.tensor([0, 1])).flatten())
        ranks = (policy[:, 0] - policy[:, 1]).argsort().argsort()
        matched = reference[(reference[:, 0] - reference[:, 1]).argsort()][ranks]
        return batch | {"reference": matched.flatten()}

    def _tally(self, chosen: torch.Tensor, rejected: torch.Tensor) -> None:
        self.tallies.add("accuracy", wins(chosen - rejected, ROUNDING))
        self.tallies.add("margin", self.beta * (chosen - rejected))
        self.tallies.add("chosen_reward", self.beta * chosen)
        self.tallies.add("rejected_reward", self.beta * rejected)
