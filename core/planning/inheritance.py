"""Decides which settings a job inherits from the model or the job that it starts from."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from core.errors import TuneryError, unsupported
from core.models.config import IS_CLASSIFIER, IS_DIFFUSION
from core.spec.job import JobSpec
from core.spec.objective import scores_sequences
from core.spec.plan import Head, Start
from core.spec.weights import EightBit, FourBit, LoraSpec


@dataclass(frozen=True)
class StartingWeights:
    """The weights that a job starts from, with the adapter and quantisation that it will use."""

    start: Start
    lora: LoraSpec | None
    quantization: FourBit | EightBit | None
    is_classifier: bool = False  # whether the model that the spec names is one already


@dataclass(frozen=True)
class AfterAdapter:
    """How a job continues from an existing adapter."""

    trains_on: bool  # If false, the job starts from the adapter's merge.
    lora: LoraSpec | None
    quantization: FourBit | EightBit | None


def head_after(spec: JobSpec, earlier: Head) -> Head:
    """Returns the head of the job's model. Refuses a starting model that cannot be given it."""
    if spec.trained_objective is None:
        return earlier
    head = spec.trained_objective.head
    if earlier == "masks" and head != "masks":
        raise TuneryError(
            f"'{spec.model}' " + IS_DIFFUSION + ".", code="unsupported_model", param="model"
        )
    if earlier == "labels" and not scores_sequences(head):
        raise unsupported("model", f"'{spec.model}' {IS_CLASSIFIER}.")
    if earlier == "score" and not scores_sequences(head):
        raise unsupported(
            "model",
            f"'{spec.model}' is a reward model, which writes no text. Name it in a "
            '"reward_model" grader, and give a language model here.',
        )
    return head


def lora_after_whole_model(spec: JobSpec, *, trained_whole: bool) -> LoraSpec | None:
    """Returns the job's adapter. If its parent trained all weights, so does it by default."""
    return None if trained_whole and "lora" not in spec.model_fields_set else spec.lora


def after_adapter(
    spec: JobSpec,
    own_lora: LoraSpec,
    quantized: FourBit | EightBit | None,
    own_head: Head,
    note: Callable[[str], None],
    *,
    changes_labels: bool = False,
) -> AfterAdapter:
    """Decides whether the job trains an existing adapter further, or starts from its merge."""
    asked = spec.quantization if "quantization" in spec.model_fields_set else quantized
    asked = quantized if is_same_quantization(asked, quantized) else asked
    head = head_after(spec, own_head)
    keeps_head = head == own_head and not changes_labels
    inherited = own_lora if keeps_head else _under_a_new_head(own_lora)
    lora = spec.lora if "lora" in spec.model_fields_set else inherited
    if keeps_head and lora == own_lora and quantized in (None, asked):
        if asked != quantized:
            note("The adapter was trained on an unquantised base, so it starts a little changed.")
        return AfterAdapter(True, lora, asked)

    new = {"score": "A reward head", "masks": "Masked diffusion"}.get(head, "A head for new labels")
    why = "The settings differ from those of" if keeps_head else f"{new} cannot join"
    note(
        f"{why} the adapter in `model`, so the job starts from that adapter's merge, which becomes "
        "its base."
        + (" That merge is not quantised." if quantized and not spec.quantization else "")
    )
    if spec.quantization and not quantized:
        note("Quantising a merged adapter rounds away some of what it learnt.")
    return AfterAdapter(False, lora, spec.quantization)


def is_same_quantization(
    asked: FourBit | EightBit | None, recorded: FourBit | EightBit | None
) -> bool:
    """Whether a spec asks for the recorded quantisation. `"experts": "auto"` matches any record."""
    if isinstance(asked, FourBit) and isinstance(recorded, FourBit) and asked.experts == "auto":
        asked = asked.model_copy(update={"experts": recorded.experts})
    return asked == recorded


def _under_a_new_head(lora: LoraSpec) -> LoraSpec:
    """Returns an adapter's settings for a new adapter on a model with another head.

    An adapter made elsewhere may give its targets as a pattern, which a spec cannot hold.
    """
    are_names = all(re.fullmatch(r"[\w.]+", target) for target in lora.targets)
    targets = lora.targets if are_names else "all-linear"
    return lora.model_copy(update={"modules_to_save": [], "targets": targets})


def settled(
    start: Start, lora: LoraSpec | None, quantization: FourBit | EightBit | None
) -> StartingWeights:
    """Returns the lineage, or refuses to train quantised weights without an adapter."""
    if quantization and lora is None:
        raise unsupported(
            "lora", "Quantised weights cannot train. Set `lora`, or use the original."
        )
    return StartingWeights(start, lora, quantization)
