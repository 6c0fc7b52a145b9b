"""Peak memory and disk, estimated from a model's shapes. `benchmarks/memory.py` measures both."""

from dataclasses import dataclass
from typing import Literal

from transformers import PreTrainedModel

from core.models.modules import weighted_modules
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


@dataclass(frozen=True)
class Shape:
    """The sizes that memory depends on."""

    parameters: int
    linear_parameters: int  # what quantisation shrinks
    largest_linear: int
    layers: int
    hidden: int
    heads: int
    head_size: int
    mlp: int  # the width that a token passes through
    vocabulary: int

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Shape":
        config = model.config.get_text_config()
        linear = [
            model.get_submodule(name).weight.numel()
            for name, kind in weighted_modules(model).items()
            if kind == "linear"
        ]
        vocabulary, hidden = model.get_output_embeddings().weight.shape
        heads = getattr(config, "num_attention_heads", None) or 1
        mlp = getattr(config, "moe_intermediate_size", None)
        mlp = mlp or getattr(config, "intermediate_size", None) or 4 * hidden
        return cls(
            parameters=model.num_parameters(),
            linear_parameters=sum(linear),
            largest_linear=max(linear, default=0),
            layers=config.num_hidden_layers,
            hidden=hidden,
            heads=heads,
            head_size=getattr(config, "head_dim", None) or hidden // heads,
            mlp=(max(mlp) if isinstance(mlp, list) else mlp)
            * (getattr(config, "num_experts_per_tok", None) or 1),
            vocabulary=vocabulary,
        )


@dataclass(frozen=True)
class Load:
    """The settings that memory depends on."""

    kind: Literal["cpu", "cuda"]
    dtype: Dtype
    attention: Attention
    quantization: FourBit | EightBit | None
    adapter_parameters: int | None  # None: all weights train
    optimizer: Optimizer
    checkpointing: bool
    tokens: int  # in one micro-batch, with padding
    longest: int


def peak_memory(shape: Shape, load: Load) -> int:
    size = DTYPE_BYTES[load.dtype]
    layer = load.tokens * size * (10 * shape.hidden + 4 * shape.mlp)
    kept = layer * (1 if load.checkpointing else shape.layers)
    return int(600 * MIB + weight_bytes(shape, load) + state_bytes(shape, load) + kept)


def weight_bytes(shape: Shape, load: Load) -> float:
    if load.adapter_parameters is None:
        return 4 * shape.parameters
    size = DTYPE_BYTES[load.dtype]
    linear: float = size
    if isinstance(load.quantization, FourBit):
        linear = 0.516 if load.quantization.double_quant else 0.5625
    elif load.quantization:
        linear = 1
    others = shape.parameters - shape.linear_parameters
    return others * size + shape.linear_parameters * linear + 4 * load.adapter_parameters


def state_bytes(shape: Shape, load: Load) -> float:
    """Gradients and the optimizer's moments."""
    trainable = shape.parameters if load.adapter_parameters is None else load.adapter_parameters
    return trainable * (4 + OPTIMIZER_BYTES[load.optimizer])


def disk_bytes(shape: Shape, load: Load, checkpoints: int, merges: int, export: Dtype) -> int:
    trainable = shape.parameters if load.adapter_parameters is None else load.adapter_parameters
    checkpoint = trainable * (4 + OPTIMIZER_BYTES[load.optimizer])
    exports = merges * shape.parameters * DTYPE_BYTES[export] + 4 * (load.adapter_parameters or 0)
    return int(checkpoints * checkpoint + exports)
