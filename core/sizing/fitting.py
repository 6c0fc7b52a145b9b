"""Fits a job into a device by choosing its micro-batch size, checkpointing and offloading."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from core.data.tally import Sharing
from core.errors import TuneryError
from core.sizing.memory import Adapter, Load, offloaded_bytes, peak_memory
from core.sizing.shape import Shape
from core.spec.hardware import Device
from core.spec.job import JobSpec, TrainingSpec
from core.spec.resources import Strategy
from core.spec.weights import DTYPE_BYTES, FourBit

# Beyond these, more tokens in a pass add padding and memory but no speed.
ENOUGH_TOKENS = {"cpu": 512, "cuda": 16_384}
ENOUGH_DISTINCT_TOKENS = {"cpu": 768, "cuda": 16_384}
ENOUGH_ANSWERS = {"cpu": 64, "cuda": 512}
# What the service picks by itself leaves room for error in the estimate.
HEADROOM = 0.9
LEAST_HEADROOM = 0.95


def on_fast_path(load: Load, sharing: Sharing | None) -> Load:
    """Returns the load with its tokens counted as the fast path does: each shared prefix once."""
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
    """Returns the fastest load that fits the device, or refuses the job and says what would fit."""
    modest = replace(load, sampled_at_once=min(load.sampled_at_once, 1))
    options = [o for name in strategies for o in _options(replace(modest, strategy=name), training)]
    if training.activation_offloading == "auto" and (host := device.host_memory_bytes):
        options = [o for o in options if o.devices * offloaded_bytes(shape, o) <= host / 2]
    for room in (HEADROOM * device.memory_bytes, LEAST_HEADROOM * device.memory_bytes):
        for option in options:
            if peak_memory(shape, option) <= room:
                return _sampling_widely(shape, option, load.sampled_at_once, room)
    smallest = min(options[::-1], key=partial(peak_memory, shape))
    if peak_memory(shape, smallest) > device.memory_bytes:
        raise _too_large(shape, smallest, device)
    return _sampling_widely(shape, smallest, load.sampled_at_once, peak_memory(shape, smallest))


def warn_of_estimate(shape: Shape, load: Load, device: Device, note: Callable[[str], None]) -> None:
    """Warns if the job barely fits, or if its estimate is rough."""
    if (share := peak_memory(shape, load) / device.memory_bytes) > LEAST_HEADROOM:
        note(
            f"Even with the settings that need least, the job is estimated to fill {share:.0%} of "
            f"{device.name}, so it may run out of memory. Lower training.max_length if it does."
        )
    if error := shape.activations.trace_error:
        note(
            "The memory estimate is rough: it comes from the widths of the model's layers, since "
            f"they could not be run without weights ({error})."
        )


def _sampling_widely(shape: Shape, load: Load, answers: int, room: float) -> Load:
    """Returns the load that samples as many completions at once as there is room for."""
    load = replace(load, sampled_at_once=min(answers, ENOUGH_ANSWERS[load.kind]))
    while peak_memory(shape, load) > room:
        load = replace(load, sampled_at_once=load.sampled_at_once // 2)
    return load


def check_host_fits(spec: JobSpec, shape: Shape, device: Device) -> None:
    """Refuses to shard a model that does not fit in CPU memory, where it is loaded first."""
    assert spec.dtype != "auto"
    host = device.host_memory_bytes
    loaded = shape.parameters * (DTYPE_BYTES[spec.dtype] if spec.lora else 4)
    if host and spec.resources.strategy == "sharded" and loaded > HEADROOM * host:
        raise TuneryError(
            f"Sharding needs {loaded / 2**30:.1f} GiB of the box's own memory, which has "
            f"{host / 2**30:.1f} GiB. Choose a smaller model.",
            code="does_not_fit",
            param="model",
        )


def _options(load: Load, training: TrainingSpec) -> Iterator[Load]:
    """Yields the loads that the spec allows, from the fastest to the smallest."""
    # Each micro-batch recomputes the shared prefix, so keep that to a quarter of its tokens.
    enough = max(ENOUGH_DISTINCT_TOKENS[load.kind], 4 * load.shared_prefix)
    enough = enough if load.is_fast else ENOUGH_TOKENS[load.kind]
    asked = training.activation_checkpointing, training.activation_offloading
    savings = [(False, False), (True, False)]  # checkpointing, offloading
    if load.kind == "cuda":
        savings.append((True, True))
    for saving in savings:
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
    fix = "No setting would fit: choose a smaller model."
    for smaller, settings in _savings(shape, load):
        if peak_memory(shape, smaller) <= device.memory_bytes:
            fix = f"It would fit with {json.dumps(settings)}."
            break
    return TuneryError(f"{problem} {fix}", code="does_not_fit", param="model")


def _savings(shape: Shape, load: Load) -> Iterator[tuple[Load, dict[str, Any]]]:
    """Yields ever smaller loads, with their settings. Those that cost quality come last."""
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
        quantized = replace(load, quantization=FourBit(method="nf4", experts=True))
        if peak_memory(shape, quantized) < peak_memory(shape, load):
            settings["quantization"] = "nf4"
            yield (load := quantized), settings
    if load.adapter and load.adapter.expert_inputs:
        rest = load.adapter.parameters - load.adapter.expert_parameters
        load = replace(load, adapter=replace(load.adapter, parameters=rest, expert_inputs=0))
        settings["lora"] = {"experts": 0}
        yield load, settings
    while load.longest > 128:
        load = replace(load, longest=load.longest // 2, tokens=load.tokens // 2)
        shorter = {"max_length": load.longest, "micro_batch_tokens": load.tokens}
        yield load, settings | {"training": training | shorter}
