"""Simple preference optimisation (Meng et al., 2024).

reward = beta * the mean log-probability of a completion's tokens
loss   = mean over pairs of -log sigmoid(reward of the chosen - reward of the rejected - gamma)
"""

from collections.abc import Iterator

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
from core.engine.batches import Batch, Examples, trained_mask
from core.learner import Loss, Outputs
from core.spec.preferences import Simpo


def simpo_loss(settings: Simpo, batch: Batch, outputs: Outputs) -> Loss:
    """The batch has `mean_chosen_tokens`."""
    rewards = settings.beta * completion_sums(outputs.log_probs) / trained_mask(batch).sum(dim=1)
    chosen, rejected = rewards.chunk(2)
    excess, smoothing = chosen - rejected - settings.gamma, settings.label_smoothing
    losses = -(1 - smoothing) * logsigmoid(excess) - smoothing * logsigmoid(-excess)
    losses = losses + settings.sft_weight * chosen_nll(batch, outputs.log_probs)
    return Loss(losses.mean(), pair_metrics(chosen, rejected))


class SimpoAlgorithm(Algorithm[Simpo]):
    loss = staticmethod(simpo_loss)

    def batches(self, examples: Examples, step: int) -> Iterator[Batch]:
        yield with_mean_chosen_tokens(self.collate(examples))

    def measure(self, held_out: HeldOut) -> Measures:
        """Leaves out label smoothing and the SFT loss, so that it measures only the preference."""
        scores = held_out.scores
        assert scores
        chosen, rejected = chosen_and_rejected(self.settings.beta * scores.values / scores.tokens)
        return Measures(
            loss=-logsigmoid(chosen - rejected - self.settings.gamma).numpy(),
            means={"accuracy": wins(chosen - rejected).numpy()},
            desired_sequences=is_chosen(scores),
        )


ALGORITHM = SimpoAlgorithm
