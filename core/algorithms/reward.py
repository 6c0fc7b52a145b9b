"""A Bradley-Terry reward model (Ouyang et al., 2022), through TRL.

    loss = mean over pairs of -log sigmoid(score of the chosen - score of the rejected)

A decoder's score is read at its last token, an encoder's as its own classifier pools.
"""

from typing import Any

import torch
from torch.nn.functional import logsigmoid
from trl import RewardConfig, RewardTrainer

from core.engine.batches import Batch, Examples
from core.models.probe import Probe
from core.spec.preferences import Reward
from core.training.arguments import training_arguments
from core.training.judged import wins
from core.training.trainer import ManagedTrainer, Measures
from core.workspace.job import Job


class RewardModelTrainer(ManagedTrainer, RewardTrainer):
    def __init__(self, job: Job, model: Any, examples: Any) -> None:
        assert isinstance(job.spec.algorithm, Reward)
        centering = job.spec.algorithm.center_coefficient or None
        args = RewardConfig(**training_arguments(job), center_rewards_coefficient=centering)
        super().__init__(job, model, examples, args)

    def forward(self, batch: Batch, model: Any = None) -> Any:
        with self.accelerator.autocast():
            return self.passes.path.score(self.model, batch)

    def mean_loss(self, batch: Batch, outputs: Any) -> torch.Tensor:
        chosen, rejected = outputs.logits[:, 0].chunk(2)
        self.tallies.add("accuracy", wins(chosen - rejected))
        self.tallies.add("margin", chosen - rejected)
        self.tallies.add("score", outputs.logits)
        return self.trl_loss({"attention_mask": batch["attention_mask"]}, outputs)

    def judge(self, examples: Examples) -> Measures:
        found = self.passes.measure(self.collate(examples), lambda b: [self.forward(b).logits])
        margins = found[0, 0::2, 0] - found[0, 1::2, 0]
        return {"loss": -logsigmoid(margins), "accuracy": wins(margins)}

    def check_against(self, probe: Probe, log_probs: torch.Tensor) -> None:
        """The model's own head gives the scores, so there is nothing to differ."""
