"""A Bradley-Terry reward model (Ouyang et al., 2022).

    loss = mean over pairs of -log sigmoid(score of the chosen - score of the rejected)
           + center_coefficient * (score of the chosen + score of the rejected) ** 2

A decoder's score is read at its last token. An encoder's is pooled as its own classifier pools.
"""

import torch
from torch.nn.functional import logsigmoid

from core.algorithms.base import Algorithm
from core.algorithms.measures import HeldOut, Measures
from core.algorithms.preferences import chosen_and_rejected, wins
from core.engine.batches import Batch
from core.learner import Loss, Outputs
from core.spec.preferences import Reward


def reward_loss(settings: Reward, batch: Batch, outputs: Outputs) -> Loss:
    chosen, rejected = outputs.scores.chunk(2)
    margins = chosen - rejected
    losses = -logsigmoid(margins) + settings.center_coefficient * (chosen + rejected) ** 2
    metrics = {"accuracy": wins(margins), "margin": margins, "score": outputs.scores}
    return Loss(losses.mean(), metrics)


class RewardAlgorithm(Algorithm[Reward]):
    loss = staticmethod(reward_loss)

    def measure(self, held_out: HeldOut) -> Measures:
        """Leaves out the centring term, so that jobs can be compared."""
        assert held_out.scores
        margins = torch.sub(*chosen_and_rejected(held_out.scores.values))
        return Measures(-logsigmoid(margins).numpy(), means={"accuracy": wins(margins).numpy()})


ALGORITHM = RewardAlgorithm
