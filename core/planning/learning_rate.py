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


# This exponent joins the best rates measured at a width of 576 to the published ones at 4096, and
# is close to tinker-cookbook's for Llama (-0.78). The two measured widths are too near to fit it.
WIDTH = PowerLaw(reference=4096, exponent=-0.75, least=576, most=8192)
# As measured, between an alpha of 4 and of 32.
ALPHA = PowerLaw(reference=32, exponent=-0.4, least=4, most=2048)
# Flatter than was measured between 1 and 4 rows (0.44), to meet tinker-cookbook's rates at 128.
BATCH = PowerLaw(reference=8, exponent=0.25, least=1, most=128)
# A run of this many steps is long. Each algorithm declares its exponent for shorter runs.
LONG_RUN_STEPS, FEWEST_COUNTED_STEPS = 300, 10

# No default goes above these, and the plan warns of a spec's rate that does.
HIGHEST_FOR_LORA, HIGHEST_FOR_WHOLE_WEIGHTS = 5e-3, 5e-4


def default_learning_rate(spec: JobSpec, *, width: int, steps: int) -> float:
    """Returns the rate for a spec that gives none. `width` is the model's hidden size."""
    assert spec.trained_objective
    rate, lora = _fixed_rate(spec), spec.lora
    if not spec.training.adapt_learning_rate:
        return rate
    rate *= WIDTH.factor(width) * BATCH.factor(spec.training.batch_size)
    exponent = spec.trained_objective.short_run_exponent
    rate *= PowerLaw(LONG_RUN_STEPS, exponent, FEWEST_COUNTED_STEPS, LONG_RUN_STEPS).factor(steps)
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
