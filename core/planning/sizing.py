"""Fitting a job into a device: the micro-batch budget, activation checkpointing and offloading."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from core.data.tally import Sharing
from core.errors import TuneryError
from core.planning.memory import Adapter, Load, offloaded_bytes, peak_memory
from core.planning.shape import Shape
from core.spec.hardware import Device
from core.spec.job import JobSpec, TrainingSpec
from core.spec.plan import Start
from core.spec.resources import Strategy
from core.spec.weights import DTYPE_BYTES, FourBit

# Beyond these, more tokens in a pass add padding and memory but no speed.
ENOUGH_TOKENS = {"cpu": 512, "cuda": 16_384}
ENOUGH_DISTINCT_TOKENS = {"cpu": 1024, "cuda": 16_384}
ENOUGH_ANSWERS = {"cpu": 64, "cuda": 512}
# What the service picks by itself leaves room for error in the estimate.
HEADROOM = 0.9


def on_fast_path(load: Load, sharing: Sharing | None) -> Load:
    assert sharing
    together = 1 if load.rows_together == 1 else sharing.example / load.longest
    return replace(
        load,
        is_fast=True,
        batch_tokens=sharing.batch,
        rows_together=together,
        shared_prefix=sharing.prefix,
    )


def fit(
    shape: Shape, load: Load, training: TrainingSpec, device: Device, strategies: list[Strategy]
) -> Load:
    """The fastest load that fits."""
    modest = replace(load, sampled_at_once=min(load.sampled_at_once, 1))
    options = [o for name in strategies for o in _options(replace(modest, strategy=name), training)]
    if training.activation_offloading == "auto" and (host := device.host_memory_bytes):
        options = [o for o in options if o.devices * offloaded_bytes(shape, o) <= host / 2]
    for room in (HEADROOM * device.memory_bytes, device.memory_bytes):
        for option in options:
            if peak_memory(shape, option) <= room:
                return _sampling_widely(shape, option, load.sampled_at_once, room)
    raise _too_large(shape, min(options[::-1], key=partial(peak_memory, shape)), device)


def _sampling_widely(shape: Shape, load: Load, answers: int, room: float) -> Load:
    load = replace(load, sampled_at_once=min(answers, ENOUGH_ANSWERS[load.kind]))
    while peak_memory(shape, load) > room:
        load = replace(load, sampled_at_once=load.sampled_at_once // 2)
    return load


def check_host_fits(spec: JobSpec, start: Start, shape: Shape, device: Device) -> None:
    """The box's own memory holds a model before it is sharded, and a merge that no card holds."""
    assert spec.dtype != "auto" and spec.export_dtype != "auto"
    host, strategy = device.host_memory_bytes, spec.resources.strategy
    loaded = shape.parameters * (DTYPE_BYTES[spec.dtype] if spec.lora else 4)
    if host and strategy == "sharded" and loaded > HEADROOM * host:
        raise _too_large_for_host("Sharding", loaded, host, "Choose a smaller model", "model")
    size = DTYPE_BYTES[spec.export_dtype]
    is_larger = spec.quantization or start.adapter_quantization or size > DTYPE_BYTES[spec.dtype]
    on_host = "merged" in (spec.exports or []) and (is_larger or strategy != "data_parallel")
    if host and on_host and shape.parameters * size > HEADROOM * host:
        mend = 'Set "exports": ["adapter"], or a smaller export_dtype'
        raise _too_large_for_host("The merge", shape.parameters * size, host, mend, "exports")


def _too_large_for_host(what: str, needed: int, host: int, mend: str, param: str) -> TuneryError:
    return TuneryError(
        f"{what} needs {needed / 2**30:.1f} GiB of the box's own memory, which has "
        f"{host / 2**30:.1f} GiB. {mend}.",
        code="does_not_fit",
        param=param,
    )


def _options(load: Load, training: TrainingSpec) -> Iterator[Load]:
    # Each micro-batch computes a shared prefix again, which is held to a quarter of the work.
    enough = max(ENOUGH_DISTINCT_TOKENS[load.kind], 4 * load.shared_prefix)
    enough = enough if load.is_fast else ENOUGH_TOKENS[load.kind]
    asked = training.activation_checkpointing, training.activation_offloading
    for saving in [(False, False), (True, False), *[(True, True)] * (load.kind == "cuda")]:
        if any(wish not in ("auto", way) for wish, way in zip(asked, saving, strict=True)):
            continue
        load = replace(load, checkpointing=saving[0], offloading=saving[1])
        tokens = min(load.batch_tokens, training.micro_batch_tokens or enough)
        while True:
            yield replace(load, tokens=max(tokens, load.fewest_tokens))
            if training.micro_batch_tokens or tokens <= load.fewest_tokens:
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
    if not load.checkpointing or load.tokens > load.fewest_tokens:
        training = {"activation_checkpointing": True, "micro_batch_tokens": load.fewest_tokens}
        load = replace(load, checkpointing=True, tokens=load.fewest_tokens)
    settings: dict[str, Any] = {"training": training} if training else {}
    yield load, settings
    if load.adapter is None:
        settings["lora"] = {"r": 16}
        inputs = shape.layers * (5 * shape.hidden + shape.attention + shape.mlp)
        outputs = shape.layers * (2 * shape.hidden + 3 * shape.attention + 2 * shape.mlp)
        adapter = Adapter(16 * (inputs + outputs), inputs, outputs)
        load = replace(load, adapter=adapter, reference=load.reference and "adapter")
        yield load, settings
    if not isinstance(load.quantization, FourBit) and load.strategy != "sharded":
        quantized = replace(load, quantization=FourBit(method="nf4"))
        if peak_memory(shape, quantized) < peak_memory(shape, load):
            settings["quantization"] = "nf4"
            yield (load := quantized), settings
    while load.longest > 128:
        load = replace(load, longest=load.longest // 2, tokens=load.tokens // 2)
        shorter = {"max_length": load.longest, "micro_batch_tokens": load.tokens}
        yield load, settings | {"training": training | shorter}
