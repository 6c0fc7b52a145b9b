"""Supervised fine-tuning.

    loss = - sum of log p(token | tokens before it) over trained tokens / number of trained tokens

The sum and the count run over the whole batch, so a long completion weighs more than a short one.
"""

from core.algorithms.base import Algorithm
from core.algorithms.measures import HeldOut, Measures
from core.engine.batches import Batch, trained_mask
from core.learner import Loss, Outputs
from core.spec.algorithms import Sft


def sft_loss(settings: Sft, batch: Batch, outputs: Outputs) -> Loss:
    trained = trained_mask(batch)
    metrics = {"entropy": outputs.entropy[trained], "mean_token_accuracy": outputs.is_top1[trained]}
    return Loss(-outputs.log_probs.sum() / trained.sum().clamp(min=1), metrics)


class SftAlgorithm(Algorithm[Sft]):
    mean_over = "tokens"
    loss = staticmethod(sft_loss)

    def measure(self, held_out: HeldOut) -> Measures:
        scores = held_out.scores
        assert scores
        return Measures(
            loss=scores.per_example(-scores.values),
            tokens=scores.per_example(scores.tokens),
            top1_tokens=scores.per_example(scores.hits),
        )


ALGORITHM = SftAlgorithm
