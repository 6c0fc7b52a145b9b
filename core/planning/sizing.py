"""Fitting a job into a device: the micro-batch budget, and activation checkpointing."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from core.errors import TuneryError
from core.planning.memory import Adapter, Load, peak_memory
from core.planning.shape import Shape
from core.spec.hardware import Device
from core.spec.job import JobSpec, TrainingSpec
from core.spec.plan import Start
from core.spec.weights import DTYPE_BYTES, FourBit

# Beyond these, more tokens in a pass add padding and memory but no speed.
ENOUGH_TOKENS = {"cpu": 512, "cuda": 16_384}
# What the service picks by itself leaves room for error in the estimate.
HEADROOM = 0.9


def fit(shape: Shape, load: Load, training: TrainingSpec, device: Device) -> Load:
    """The fastest load that fits."""
    options = list(_options(load, training))
    for share in (HEADROOM, 1.0):
        for option in options:
            if peak_memory(shape, option) <= share * device.memory_bytes:
                return option
    raise _too_large(shape, options[-1], device)


def check_merge_fits(spec: JobSpec, start: Start, shape: Shape, device: Device) -> None:
    """A merge that is larger than the weights on the card is made in the box's own memory."""
    assert spec.dtype != "auto" and spec.export_dtype != "auto"
    size = DTYPE_BYTES[spec.export_dtype]
    is_larger = spec.quantization or start.adapter_quantization or size > DTYPE_BYTES[spec.dtype]
    needed, host = shape.parameters * size, device.host_memory_bytes
    if "merged" in (spec.exports or []) and is_larger and host and needed > HEADROOM * host:
        raise TuneryError(
            f"The merge needs {needed / 2**30:.1f} GiB of the box's own memory, which has "
            f'{host / 2**30:.1f} GiB. Set "exports": ["adapter"], or a smaller export_dtype.',
            code="does_not_fit",
            param="exports",
        )


def _options(load: Load, training: TrainingSpec) -> Iterator[Load]:
    asked = training.activation_checkpointing
    for checkpointing in (False, True) if asked == "auto" else (bool(asked),):
        tokens = min(load.batch_tokens, training.micro_batch_tokens or ENOUGH_TOKENS[load.kind])
        while True:
            yield replace(load, checkpointing=checkpointing, tokens=max(tokens, load.longest))
            if training.micro_batch_tokens or tokens <= load.longest:
                break
            tokens //= 2


def _too_large(shape: Shape, load: Load, device: Device) -> TuneryError:
    problem = (
        f"The job needs about {peak_memory(shape, load) / 2**30:.1f} GiB, and the largest device "
        f"({device.name}) has {device.memory_bytes / 2**30:.1f} GiB."
    )
    mend = "No setting would fit: choose a smaller model."
    for smaller, settings in _savings(shape, load):
        if peak_memory(shape, smaller) <= device.memory_bytes:
            mend = f"It would fit with {json.dumps(settings)}."
            break
    return TuneryError(f"{problem} {mend}", code="does_not_fit", param="model")


def _savings(shape: Shape, load: Load) -> Iterator[tuple[Load, dict[str, Any]]]:
    """Ever smaller loads, with the settings that give them. Those that cost quality come last."""
    training: dict[str, Any] = {}
    if not load.checkpointing or load.tokens > load.longest:
        training = {"activation_checkpointing": True, "micro_batch_tokens": load.longest}
        load = replace(load, checkpointing=True, tokens=load.longest)
    settings: dict[str, Any] = {"training": training} if training else {}
    yield load, settings
    if load.adapter is None:
        settings["lora"] = {"r": 16}
        inputs = shape.layers * (5 * shape.hidden + shape.attention + shape.mlp)
        outputs = shape.layers * (2 * shape.hidden + 3 * shape.attention + 2 * shape.mlp)
        load = replace(load, adapter=Adapter(16 * (inputs + outputs), inputs, outputs))
        yield load, settings
    if not isinstance(load.quantization, FourBit):
        quantized = replace(load, quantization=FourBit(method="nf4"))
        if peak_memory(shape, quantized) < peak_memory(shape, load):
            settings["quantization"] = "nf4"
            yield (load := quantized), settings
    while load.longest > 128:
        load = replace(load, longest=load.longest // 2, tokens=load.longest // 2)
        shorter = {"max_length": load.longest, "micro_batch_tokens": load.longest}
        yield load, settings | {"training": training | shorter}
