"""A job's learning rate, and the default for a spec that gives none.

Each algorithm declares a fixed rate for a long run of an 8B model, where published values exist.
This module scales that rate to the job at hand, by one power law for each thing that moves the best
rate. `python -m benchmarks.defaults` measures the best rates and fits the exponents.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from core.fixes import propose
from core.spec.job import JobSpec
from core.spec.weights import LoraSpec


@dataclass(frozen=True)
class PowerLaw:
    """How the best rate changes with one quantity, which counts only within its bounds."""

    reference: float  # the value at which the algorithm's fixed rate holds
    exponent: float
    least: float
    most: float

    def factor(self, value: float) -> float:
        return (min(max(value, self.least), self.most) / self.reference) ** self.exponent


WIDTH = PowerLaw(reference=4096, exponent=-0.8, least=576, most=8192)
ALPHA = PowerLaw(reference=32, exponent=-0.5, least=4, most=2048)
BATCH = PowerLaw(reference=8, exponent=0.2, least=1, most=128)
STEPS = PowerLaw(reference=1000, exponent=-0.22, least=10, most=1000)

# No default goes above these, and the plan warns of a spec's rate that does.
HIGHEST_FOR_LORA, HIGHEST_FOR_WHOLE_WEIGHTS = 5e-3, 5e-4


def default_learning_rate(spec: JobSpec, *, width: int, steps: int) -> float:
    """Returns the rate for a spec that gives none. `width` is the model's hidden size."""
    rate, lora = _fixed_rate(spec), spec.lora
    if not spec.training.adapt_learning_rate:
        return rate
    rate *= WIDTH.factor(width) * BATCH.factor(spec.training.batch_size) * STEPS.factor(steps)
    if lora:
        rate *= ALPHA.factor(_plain_alpha(lora))
    trains_whole_weights = lora is None or bool(lora.modules_to_save)
    highest = HIGHEST_FOR_WHOLE_WEIGHTS if trains_whole_weights else HIGHEST_FOR_LORA
    return float(f"{min(rate, highest):.2g}")


def peak_learning_rate(spec: JobSpec, default: float, note: Callable[[str], None]) -> float:
    """Returns the spec's rate or the default, times the multiplier. Warns if that is too high."""
    training, multiplier = spec.training, spec.training.learning_rate_multiplier
    highest = HIGHEST_FOR_LORA if spec.lora else HIGHEST_FOR_WHOLE_WEIGHTS
    unscaled = training.learning_rate or default
    rate = unscaled * multiplier
    if rate <= highest or training.optimizer == "sgd":
        return rate
    setting = propose("training.learning_rate", None, '"training.learning_rate": null')
    if unscaled <= highest:
        field = "training.learning_rate_multiplier"
        setting = propose(field, 1, f'"{field}": 1')
    fix = f"The default for this job is {default:g}. For that, set " + setting + "."
    # A spec from an earlier release may hold a large multiplier that was meant for the fixed rate.
    limit = max(2 * highest, multiplier * _fixed_rate(spec))
    if training.learning_rate is None and rate > limit:
        note(
            f"The multiplier would give a learning rate of {rate:g}, so the rate is held at "
            f"{limit:g}, which is still very high. " + fix
        )
        return limit
    note(f"A learning rate of {rate:g} is high enough to wreck most models. " + fix)
    return rate


def _fixed_rate(spec: JobSpec) -> float:
    assert spec.trained_objective
    return spec.trained_objective.fixed_learning_rate(is_lora=spec.lora is not None)


def _plain_alpha(lora: LoraSpec) -> float:
    """Returns the alpha with which plain LoRA would have this adapter's scale.

    Dividing alpha by the rank makes the best rate nearly the same at every rank, so only alpha
    counts. Rank-stabilised LoRA divides by the rank's square root instead.
    """
    return lora.alpha * math.sqrt(lora.r) if lora.rslora else lora.alpha
