"""Peak memory and disk, estimated from a model's shape.

The terms count what autograd keeps. `Calibration` holds what can only be measured, which
`benchmarks/memory.py` does.
"""

from dataclasses import dataclass
from typing import Literal

from core.evaluation.probe import PROBE_TOKENS
from core.planning.shape import Shape
from core.spec.job import Optimizer
from core.spec.weights import DTYPE_BYTES, Attention, Dtype, EightBit, FourBit

MIB = 2**20
OPTIMIZER_BYTES: dict[Optimizer, float] = {
    "adamw": 8,
    "adamw_8bit": 2.1,
    "paged_adamw_8bit": 2.1,
    "adafactor": 0.1,
    "sgd": 0,
}
# TRL's loss works on one tile of the logits at a time.
TILE_TOKENS = 4096


@dataclass(frozen=True)
class Calibration:
    process_bytes: int  # Python and the libraries, or the CUDA context
    tile_vocabulary: int
    tile_bytes: float  # for each logit in a tile
    margin: float  # on all but the process: what the allocator loses
    is_measured: bool


CALIBRATIONS = {
    "cpu": Calibration(
        580 * MIB, tile_vocabulary=2048, tile_bytes=33, margin=1.04, is_measured=True
    ),
    "cuda": Calibration(
        1300 * MIB, tile_vocabulary=32_768, tile_bytes=4, margin=1.04, is_measured=False
    ),
}


@dataclass(frozen=True)
class Adapter:
    parameters: int
    inputs: int  # the widths that the targets read and write, summed over the whole model
    outputs: int
    dropout: bool = False
    dora: bool = False
    trains_head: bool = False


@dataclass(frozen=True)
class Load:
    """The settings that memory depends on."""

    kind: Literal["cpu", "cuda"]
    dtype: Dtype
    attention: Attention
    quantization: FourBit | EightBit | None
    adapter: Adapter | None  # None: all weights train
    optimizer: Optimizer
    checkpointing: bool
    tokens: int  # in one micro-batch, with padding
    batch_tokens: int
    longest: int


def peak_memory(shape: Shape, load: Load) -> int:
    calibration = CALIBRATIONS[load.kind]
    peak = max(_training_bytes(shape, load), _loading_bytes(shape, load))
    return int(calibration.process_bytes + calibration.margin * peak)


def disk_bytes(shape: Shape, load: Load, checkpoints: int, merges: int, export: Dtype) -> int:
    checkpoint = _trainable(shape, load) * (4 + OPTIMIZER_BYTES[load.optimizer])
    adapter = 4 * load.adapter.parameters if load.adapter else 0
    return int(checkpoints * checkpoint + merges * shape.parameters * DTYPE_BYTES[export] + adapter)


def _trainable(shape: Shape, load: Load) -> int:
    return load.adapter.parameters if load.adapter else shape.parameters


def _training_bytes(shape: Shape, load: Load) -> float:
    """The backward pass peaks at its start, with every activation, or at its end."""
    size, gradients = DTYPE_BYTES[load.dtype], 4 * _trainable(shape, load)
    held = _weight_bytes(shape, load) + _trainable(shape, load) * OPTIMIZER_BYTES[load.optimizer]
    layer = load.tokens * _layer_bytes(shape, load)
    residual = load.tokens * shape.hidden * (size if load.adapter else 4)
    kept = shape.layers * (residual if load.checkpointing else layer) + 3 * residual
    if size == 2 and not load.checkpointing:  # autocast's 16-bit copies of the trained weights
        kept += 2 * (load.adapter.parameters if load.adapter else shape.linear_parameters)
    in_layer = layer * load.checkpointing + load.tokens * _working_bytes(shape, load)
    if load.quantization:
        in_layer += shape.largest_linear * size

    earlier_gradients = gradients if load.tokens < load.batch_tokens else 0
    at_start = earlier_gradients + kept + max(_head_bytes(shape, load), in_layer)
    at_end = gradients + max(in_layer, 2 * _head_gradient_bytes(shape, load))
    probing = 4 * PROBE_TOKENS * shape.vocabulary * 4 * (load.kind == "cpu")  # four copies
    return held + max(at_start, at_end, probing)


def _weight_bytes(shape: Shape, load: Load) -> float:
    if load.adapter is None:
        return 4 * shape.parameters
    size = DTYPE_BYTES[load.dtype]
    linear: float = size
    if isinstance(load.quantization, FourBit):
        linear = 0.516 if load.quantization.double_quant else 0.5625
    elif load.quantization:
        linear = 1
    others = shape.parameters - shape.linear_parameters
    return others * size + shape.linear_parameters * linear + 4 * load.adapter.parameters


def _layer_bytes(shape: Shape, load: Load) -> float:
    """What one token leaves in one layer for the backward pass."""
    size, adapter = DTYPE_BYTES[load.dtype], load.adapter
    kept: float = 4 * shape.normalized * (1 if adapter else 2)  # norms work in float32
    kept += size * (4 * shape.attention + shape.mlp_tensors * shape.mlp)
    if _holds_scores(shape, load):
        copies = (size == 2) + shape.soft_capped + 2 * shape.attention_dropout
        kept += shape.heads * load.longest * (4 + size * copies)

    # A trained layer keeps its input. In float32 those with one input share it; autocast copies.
    inputs: float = 2 * shape.hidden + shape.mlp
    if size == 2:
        inputs = adapter.inputs / shape.layers if adapter else inputs + 3 * shape.hidden
    elif adapter:
        inputs = min(inputs, adapter.inputs / shape.layers)
    kept += size * inputs
    if adapter and adapter.dropout:
        kept += (1 if size == 2 else 5) * adapter.inputs / shape.layers
    if adapter and adapter.dora:
        kept += 2 * size * adapter.outputs / shape.layers
    return kept


def _working_bytes(shape: Shape, load: Load) -> float:
    """What one token needs for a moment, inside one layer."""
    scores = shape.heads * load.longest * 12 * _holds_scores(shape, load)
    return max(scores, shape.mlp * (3 * DTYPE_BYTES[load.dtype] + 4 * bool(load.adapter)))


def _holds_scores(shape: Shape, load: Load) -> bool:
    """SDPA's fused kernel for CPUs has no dropout."""
    return load.attention == "eager" or (load.kind == "cpu" and shape.attention_dropout)


def _head_bytes(shape: Shape, load: Load) -> float:
    calibration = CALIBRATIONS[load.kind]
    tile = min(load.tokens, TILE_TOKENS) * min(shape.vocabulary, calibration.tile_vocabulary)
    return tile * calibration.tile_bytes + _head_gradient_bytes(shape, load)


def _head_gradient_bytes(shape: Shape, load: Load) -> int:
    trains = load.adapter is None or load.adapter.trains_head
    return 4 * shape.vocabulary * shape.hidden * trains


def _loading_bytes(shape: Shape, load: Load) -> float:
    """On a CPU the merge is made in the same memory, and a file being converted is in it too."""
    size = DTYPE_BYTES[load.dtype] if load.adapter else 4
    if load.kind == "cuda":
        return _weight_bytes(shape, load) + 4 * shape.largest_linear
    in_file = shape.parameters + shape.vocabulary * shape.hidden
    if load.quantization:  # its layers were converted one by one, long before the merge
        in_file = shape.parameters - shape.linear_parameters
    converting = in_file * shape.stored_bytes * (size != shape.stored_bytes)
    adapter = 8 * load.adapter.parameters if load.adapter else 0  # its file, and itself
    return shape.parameters * size + converting + adapter
