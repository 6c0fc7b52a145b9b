"""Chooses the precision in which a device serves a request, and estimates the memory."""

from core.models.quantization import quantizes_experts
from core.serving.finding import Model
from core.sizing.memory import (
    CALIBRATIONS,
    cache_bytes,
    expert_copies,
    frozen_bytes,
    unmasking_bytes,
)
from core.sizing.precision import AMPERE, VOLTA
from core.sizing.vision import Tower
from core.spec.hardware import Device
from core.spec.weights import DTYPE_BYTES, Dtype

PREFILL_TOKENS = 512  # of a prompt, in one forward pass


def dtype_on(device: Device, model: Model) -> Dtype:
    """Returns the dtype to serve in: the job's own if the device is fast in it, else float32.
    float32 loses nothing.

    A model that no job trained gets the device's fastest dtype.
    """
    if model.trained_dtype is None:
        is_ampere, is_volta = device.capability >= AMPERE, device.capability >= VOLTA
        return "bfloat16" if is_ampere else "float16" if is_volta else "float32"
    is_fast = {"bfloat16": device.fast_bfloat16, "float16": device.capability >= VOLTA}
    return model.trained_dtype if is_fast.get(model.trained_dtype) else "float32"


def peak_bytes(
    device: Device, model: Model, tokens: int, rows: int, block: int = 0, tower: Tower | None = None
) -> int:
    """Estimates the peak memory for serving `rows` sequences of `tokens` tokens each.

    For diffusion, `block` is how many positions of each row one pass predicts. A prompt with
    images has a `tower`.
    """
    shape, dtype = model.shape, dtype_on(device, model)
    size, calibration = DTYPE_BYTES[dtype], CALIBRATIONS[device.kind]
    held = frozen_bytes(shape, dtype, model.quantization) + own_bytes(model, dtype)
    held += spare_bytes(model)

    converted = shape.parameters if device.kind == "cpu" and size != shape.stored_bytes else 0
    loading = converted * shape.stored_bytes + 4 * shape.largest_linear + model.adapter_bytes
    loading += 2 * size * shape.largest_experts

    piece = PREFILL_TOKENS + (tower.slots if tower else 0)  # A piece never ends inside an image.
    at_once = tokens if model.start.head == "score" else min(tokens, piece)
    # A prompt that is read in chunks needs a mask, and attention may then hold all its scores.
    holds_scores = model.attention == "eager" or at_once < tokens
    # A recurrent layer briefly needs about as much as it would keep in training.
    recurrent = max((each.kept.bytes(size) for each in shape.activations.frozen), default=0)
    in_layer = max(16 * shape.mlp, recurrent if shape.activations.state_bytes else 0)
    working = at_once * (in_layer + 12 * shape.heads * tokens * holds_scores)
    is_quantized, is_adapted = quantizes_experts(model.quantization), bool(model.start.adapter)
    working += expert_copies(shape, dtype, is_quantized=is_quantized, is_adapted=is_adapted)
    # One layer's keys and values are also spread over all the heads.
    cached = cache_bytes(shape, dtype, tokens) + 2 * size * tokens * shape.attention
    answering = working + rows * (cached + 32 * shape.outputs) + size * shape.largest_linear
    if block:  # no cache: each pass reads every row whole
        answering = rows * unmasking_bytes(shape, model.attention, tokens, block)
        answering += size * shape.largest_linear
    if tower:
        answering += tower.working_bytes(size) + size * tower.all_slots * shape.hidden
    if model.start.adapter:  # trained token rows are written into a copy of the head
        answering += size * shape.outputs * shape.hidden
    return int(calibration.process_bytes + calibration.margin * (held + max(loading, answering)))


def own_bytes(model: Model, dtype: Dtype) -> int:
    """Returns what a model holds besides its base: an adapter, and any grown embedding and head."""
    grown = 2 * model.embedding_rows * (model.embedding_rows > model.shape.vocabulary)
    return model.adapter_bytes + grown * model.shape.hidden * DTYPE_BYTES[dtype]


def spare_bytes(model: Model) -> int:
    """Returns the memory allowed for recently used adapters, so that switching back is quick."""
    return min(model.shape.parameters // 2, 256 * 2**20)
