"""A job's peak memory, estimated from a model's shape.

The terms count what autograd keeps, which `tracing` finds for each kind of layer.
`Calibration` holds what can only be measured, which `benchmarks/memory.py` does.
"""

import math
from dataclasses import dataclass
from typing import Literal

from core.engine.head import TILE_LOGITS
from core.engine.sampling.stand_ins import FEWEST_ROWS_TO_PACK, MOST_PACKED_BYTES
from core.models.probe import PROBE_TOKENS
from core.models.quantization import quantizes_experts
from core.sizing.attention import attention_width, count_scores, score_bytes, short_attention_bytes
from core.sizing.shape import Shape
from core.sizing.vision import Tower
from core.spec.job import Optimizer
from core.spec.resources import Strategy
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
# A merged model that needs more than this share of CPU memory is checked from the disk, a layer at
# a time.
SHARE_OF_BOX = 0.5


@dataclass(frozen=True)
class Calibration:
    process_bytes: int  # Python and the libraries, or the CUDA context
    tile_vocabulary: int
    tile_bytes: float  # for each logit in a tile
    margin: float  # a factor for allocator waste, on all but `process_bytes`
    gaps: float  # heap fragmentation once shapes have varied, as a share of the kept activations
    is_measured: bool


CALIBRATIONS = {
    "cpu": Calibration(580 * MIB, 2048, tile_bytes=33, margin=1.04, gaps=0.2, is_measured=True),
    "cuda": Calibration(1300 * MIB, 32_768, tile_bytes=4, margin=1.04, gaps=0, is_measured=False),
}
GAPS_IN_A_KEPT_HEAP = 0.35


@dataclass(frozen=True)
class Adapter:
    parameters: int
    inputs: int  # the widths that the targets read and write, summed over the whole model
    outputs: int
    dropout: bool = False
    dora: bool = False
    trains_head: bool = False
    remade_width: int = 0  # the summed width of the MLPs that the fast path recomputes
    expert_parameters: int = 0  # those of `parameters` that adapt stacked experts
    expert_inputs: int = 0  # like `inputs`, for the stacked experts that one token uses


@dataclass(frozen=True)
class Load:
    """A job's settings, as far as its memory depends on them."""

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
    rows_together: float = 1  # how many times `longest` must share a micro-batch
    offloading: bool = False
    has_flash_kernel: bool = True  # for SDPA on a GPU: 16 bits, on Ampere or newer
    is_fast: bool = False  # on the fast path, `tokens` counts distinct tokens
    shared_prefix: int = 0
    maskable_share: float = 0  # for diffusion, the largest of any sequence
    reference: Literal["adapter", "model"] | None = None  # what the reference policy copies
    reward_model_bytes: int = 0
    sampled_at_once: int = 0
    kept_tokens: int = 0  # what each episode holds in caches besides its slot: see `TurnSampler`
    block: int = 0  # for diffusion, the positions of each completion that one pass predicts
    tower: Tower | None = None  # set if the rows have images
    devices: int = 1
    strategy: Strategy = "data_parallel"

    @property
    def fewest_tokens(self) -> int:
        return round(self.longest * self.rows_together)


def peak_memory(shape: Shape, load: Load) -> int:
    """Returns the most bytes that the job is expected to hold on any one device."""
    calibration = CALIBRATIONS[load.kind]
    peak = max(_training_bytes(shape, load), _loading_bytes(shape, load))
    return int(calibration.process_bytes + calibration.margin * peak)


def frozen_bytes(shape: Shape, dtype: Dtype, quantization: FourBit | EightBit | None) -> int:
    """Returns the bytes of the base's weights when they are frozen, and perhaps quantised."""
    size = DTYPE_BYTES[dtype]
    linear: float = size
    if isinstance(quantization, FourBit):
        linear = 0.516 if quantization.double_quant else 0.5625
    elif quantization:
        linear = 1
    spared = 0 if quantizes_experts(quantization) else shape.expert_parameters
    shrunk = shape.linear_parameters - spared
    return int((shape.parameters - shrunk) * size + shrunk * linear)


def cache_bytes(shape: Shape, dtype: Dtype, tokens: int) -> int:
    """Returns one sequence's cache while it is sampled, plus one layer's worth of working space."""
    keys = 2 * (shape.attending + 1) * shape.keys * DTYPE_BYTES[dtype] * tokens
    return keys + 2 * shape.activations.state_bytes


def expert_copies(shape: Shape, dtype: Dtype, *, is_quantized: bool, is_adapted: bool) -> int:
    """Returns the bytes of one layer's stacked experts, dequantised and with the update added."""
    return (is_quantized + is_adapted) * shape.largest_experts * DTYPE_BYTES[dtype]


def unmasking_bytes(shape: Shape, attention: Attention, tokens: int, block: int) -> int:
    """Returns what a row of diffusion's sampler needs: a layer's work and a block's logits."""
    scores = 12 * shape.heads * tokens if attention == "eager" else 4 * tokens  # or just the mask
    return tokens * (16 * (shape.mlp + shape.hidden) + scores) + 48 * block * shape.outputs


def offloaded_bytes(shape: Shape, load: Load) -> int:
    """Returns the bytes of activations that offloading moves to CPU memory."""
    return shape.layers * _residual_bytes(shape, load) * load.offloading


def _residual_bytes(shape: Shape, load: Load) -> int:
    return load.tokens * shape.hidden * (DTYPE_BYTES[load.dtype] if load.adapter else 4)


def trained_parameters(shape: Shape, load: Load) -> int:
    if load.adapter:
        return load.adapter.parameters
    return shape.text_parameters + (
        load.tower.parameters if load.tower and load.tower.trains else 0
    )


def _training_bytes(shape: Shape, load: Load) -> float:
    """Returns the peak of training, which comes at the start or the end of a backward pass."""
    size = DTYPE_BYTES[load.dtype]
    trainable = trained_parameters(shape, load) * _trained_share(shape, load)
    gradients = 4 * trainable
    # Weights and gradients are gathered for a while. The optimizer's state never is.
    is_sharded = load.strategy == "sharded" and load.adapter is None
    optimized = trained_parameters(shape, load) / load.devices if is_sharded else trainable
    held = _weight_bytes(shape, load) + optimized * OPTIMIZER_BYTES[load.optimizer]
    held += load.reward_model_bytes + 4 * trainable * (load.reference == "adapter")
    if load.reference == "model":
        held += _weight_bytes(shape, load)
    layers = [load.tokens * each for each in _layer_bytes(shape, load)]
    residual = _residual_bytes(shape, load)
    kept = (shape.layers * residual if load.checkpointing else sum(layers)) + 3 * residual
    kept -= offloaded_bytes(shape, load)
    if size == 2 and not load.checkpointing:  # autocast's 16-bit copies of the trained weights
        kept += 2 * (load.adapter.parameters if load.adapter else shape.linear_parameters)
    keeps_heap = load.kind == "cpu" and load.is_fast and load.adapter and not load.checkpointing
    if keeps_heap:  # attention scores are a few large blocks, which leave no gaps
        scores = shape.attending * load.tokens * score_bytes(shape, load)
        kept += GAPS_IN_A_KEPT_HEAP * (kept - scores)
    else:
        kept *= 1 + CALIBRATIONS[load.kind].gaps
    adapts_experts = bool(load.adapter and load.adapter.expert_inputs)
    is_quantized = quantizes_experts(load.quantization)
    if (adapts_experts or is_quantized) and not load.checkpointing:  # each layer keeps its copy
        kept += size * shape.expert_parameters
    if load.strategy == "layers":
        kept *= _layer_share(shape, load)
    in_layer = max(layers, default=0) * load.checkpointing
    in_layer += load.tokens * _working_bytes(shape, load)
    # The gradient of adapted experts is as large as they are.
    copies = expert_copies(shape, load.dtype, is_quantized=is_quantized, is_adapted=adapts_experts)
    in_layer += copies + size * shape.largest_experts * adapts_experts
    if load.quantization:
        in_layer += shape.largest_linear * size
    if tower := load.tower:
        held += _kept_features_bytes(shape, load)
        kept += tower.kept_bytes(size, load.tokens, checkpointing=load.checkpointing)
        # A frozen tower has finished before the language model keeps anything.
        in_layer = max(in_layer, tower.working_bytes(size) - (0 if tower.trains else kept))

    earlier_gradients = gradients if load.tokens < load.batch_tokens else 0
    at_start = earlier_gradients + kept + max(_head_bytes(shape, load), in_layer)
    at_end = gradients + max(in_layer, 2 * _head_gradient_bytes(shape, load))
    probing = 4 * PROBE_TOKENS * shape.outputs * 4 * (load.kind == "cpu")  # four copies
    return held + max(at_start, at_end, probing, _sampling_bytes(shape, load))


def _kept_features_bytes(shape: Shape, load: Load) -> int:
    """Returns the bytes of the image features kept for reuse. A GPU job keeps them on the host."""
    if load.tower is None or load.kind != "cpu":
        return 0
    return load.tower.host_bytes(DTYPE_BYTES[load.dtype], shape.hidden)


def _weight_bytes(shape: Shape, load: Load) -> float:
    if load.adapter is None and load.strategy == "sharded":  # it gathers in the job's precision
        gathered = _weight_share(shape, load) - 1 / load.devices
        return shape.parameters * (4 / load.devices + DTYPE_BYTES[load.dtype] * gathered)
    if load.adapter is None:
        return 4 * shape.parameters * _weight_share(shape, load)
    frozen = frozen_bytes(shape, load.dtype, load.quantization)
    return frozen * _weight_share(shape, load) + 4 * load.adapter.parameters


def _weight_share(shape: Shape, load: Load) -> float:
    """Returns the share of the model's weights that the fullest device holds."""
    if load.strategy == "data_parallel":
        return 1.0
    in_layers = shape.linear_parameters / shape.parameters
    if load.strategy == "layers":  # one device may get both the embedding and the head
        return 1 - in_layers + in_layers * _layer_share(shape, load)
    # The device's own shard, plus what is gathered: the weights outside the layers, the current
    # layer and the next.
    return 1 / load.devices + 1 - in_layers + 2 * in_layers / shape.layers


def _trained_share(shape: Shape, load: Load) -> float:
    return 1.0 if load.adapter else _weight_share(shape, load)


def _layer_share(shape: Shape, load: Load) -> float:
    return min((math.ceil(shape.layers / load.devices) + 1) / shape.layers, 1.0)


def _sampling_bytes(shape: Shape, load: Load) -> float:
    """Returns the cache of every completion at its longest, and the sampler's working memory."""
    if load.block:
        each = unmasking_bytes(shape, load.attention, load.longest, load.block)
        return load.sampled_at_once * each
    if not load.sampled_at_once:
        return 0
    working = load.tokens * _working_bytes(shape, load)
    if load.tower:
        working = max(working, load.tower.working_bytes(DTYPE_BYTES[load.dtype]))
    working += expert_copies(
        shape,
        load.dtype,
        is_quantized=quantizes_experts(load.quantization),
        is_adapted=bool(load.adapter and load.adapter.expert_inputs),
    )
    each = cache_bytes(shape, load.dtype, load.longest) + 32 * shape.outputs
    # Prompts that have been read wait for a slot in the model's own cache. On a GPU, the probe of
    # a graph also copies the recurrent states.
    read_ahead = min(max(load.tokens, load.longest), load.sampled_at_once * load.longest)
    working += cache_bytes(shape, load.dtype, read_ahead)
    each += shape.activations.state_bytes
    if load.kept_tokens:
        each += cache_bytes(shape, load.dtype, load.kept_tokens)
    if load.kind == "cpu" and load.sampled_at_once >= FEWEST_ROWS_TO_PACK and not load.quantization:
        dense = shape.linear_parameters - shape.expert_parameters + shape.outputs * shape.hidden
        working += min(dense * DTYPE_BYTES[load.dtype], MOST_PACKED_BYTES)
    return load.sampled_at_once * each + working


def _layer_bytes(shape: Shape, load: Load) -> list[float]:
    """Returns the bytes that each layer keeps for one token until the backward pass."""
    size, adapter = DTYPE_BYTES[load.dtype], load.adapter
    attention = size * attention_width(shape, load) + score_bytes(shape, load)
    attention = max(attention, short_attention_bytes(shape, load))
    if adapter:
        added = _adapter_bytes(shape, load, adapter)
    else:
        # Under autocast the norms stay in float32, and each linear layer copies its input.
        added = 10 * shape.hidden * (size == 2)
        size = 4 if shape.expert_parameters else size  # autocast leaves stacked experts alone
    layers = shape.activations.layers(trains_weights=not adapter, is_fast=load.is_fast)
    is_everywhere = shape.attending == shape.layers
    return [
        layer.kept.bytes(size) + added + attention * bool(layer.heads or is_everywhere)
        for layer in layers
    ]


def _adapter_bytes(shape: Shape, load: Load, adapter: Adapter) -> float:
    """Returns the extra bytes that an adapter keeps for one token, averaged over the layers."""
    size = DTYPE_BYTES[load.dtype]
    # An adapted layer keeps its input. In float32, layers with the same input share it, while
    # autocast makes a copy for each.
    inputs = adapter.inputs / shape.layers
    if size == 4 or (load.is_fast and not adapter.dora):
        distinct = sum(layer.linear_inputs for layer in shape.activations.frozen) / shape.layers
        inputs = min(inputs, distinct or inputs)
    kept = size * (inputs + adapter.expert_inputs / shape.layers)
    if load.is_fast and load.strategy != "layers":
        kept -= 2 * size * adapter.remade_width / shape.layers
    if load.is_fast and load.kind == "cpu" and adapter.remade_width:
        # Families with that kind of MLP have RMS norms, which then keep no float32 input.
        kept -= 2 * 4 * shape.hidden
    if adapter.dropout:
        kept += (1 if size == 2 else 5) * adapter.inputs / shape.layers
    if adapter.dora:
        kept += 2 * size * adapter.outputs / shape.layers
    return kept


def _working_bytes(shape: Shape, load: Load) -> float:
    """Returns what one token needs for a moment, inside one layer."""
    size, scores = DTYPE_BYTES[load.dtype], 12 * count_scores(shape, load)
    scan = shape.activations.recomputed_bytes(size) if load.is_fast else 0
    return max(scores, scan, shape.mlp * (3 * size + 4 * bool(load.adapter)))


def _head_bytes(shape: Shape, load: Load) -> float:
    if load.maskable_share:  # log-probabilities and two gradients, of each masked position
        return 12 * _most_masked(load) * shape.outputs + _head_gradient_bytes(shape, load)
    calibration = CALIBRATIONS[load.kind]
    if load.is_fast and load.kind == "cpu":
        working = 16 * TILE_LOGITS + 24 * load.tokens * shape.hidden
        return working + _head_gradient_bytes(shape, load)
    tile = min(load.tokens, TILE_TOKENS) * min(shape.outputs, calibration.tile_vocabulary)
    return tile * calibration.tile_bytes + _head_gradient_bytes(shape, load)


def _most_masked(load: Load) -> float:
    """Returns the most positions that diffusion is likely to mask in one pass.

    A sequence masks 64% on average at most, give or take 31%. This allows for 4.5 times that
    spread, which shrinks as more sequences share a pass.
    """
    share = 0.64 + 1.4 / math.sqrt(max(load.tokens // load.longest, 1))
    return load.tokens * load.maskable_share * min(share, 1.0)


def _head_gradient_bytes(shape: Shape, load: Load) -> int:
    trains = load.adapter is None or load.adapter.trains_head
    return 4 * shape.outputs * shape.hidden * trains


def _loading_bytes(shape: Shape, load: Load) -> float:
    """Returns the peak of loading a model. On a CPU that includes the check of an export."""
    size = DTYPE_BYTES[load.dtype] if load.adapter else 4
    if load.kind == "cuda":
        # Experts that are stored one by one are stacked and then joined, before they are quantised.
        return (
            _weight_bytes(shape, load) + 4 * shape.largest_linear + 2 * size * shape.largest_experts
        )
    in_file = shape.parameters + shape.vocabulary * shape.hidden
    is_converted = (
        size != shape.stored_bytes and not load.quantization
    )  # quantisation happens long before the check
    converting = in_file * shape.stored_bytes * is_converted
    converting = converting or size * shape.expert_parameters  # they are stacked into a copy
    adapter = 8 * load.adapter.parameters if load.adapter else 0  # its file, and itself
    return shape.parameters * size + converting + adapter
