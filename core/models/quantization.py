"""Quantised base weights through bitsandbytes: which ones, how, and the values that they take."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from core.errors import TuneryError
from core.fixes import propose
from core.models import hub_kernels  # noqa: F401
from core.models.heads import head_of, unquantized_modules
from core.models.parts import fused_experts, towers
from core.spec.weights import Dtype, EightBit, FourBit


def stored_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """Returns the config's record of how its files are quantised. It is empty if they are not."""
    holders = (config, config.get_text_config())
    found = (vars(each).get("quantization_config") for each in holders)
    stored: dict[str, Any] = next(filter(None, found), {})
    is_bitsandbytes = stored.get("load_in_4bit") or stored.get("load_in_8bit")
    return stored | {"quant_method": "bitsandbytes"} if is_bitsandbytes else stored


def forget_stored_settings(config: PreTrainedConfig) -> None:
    for holder in (config, config.get_text_config()):
        vars(holder).pop("quantization_config", None)


def stored_quantization(config: PreTrainedConfig) -> FourBit | EightBit | None:
    """Returns how a checkpoint stays quantised in training. MXFP4 and FP8 are dequantised."""
    stored = stored_settings(config)
    if not stored or stored.get("quant_method") in ("mxfp4", "fp8"):
        return None
    skipped = stored.get("llm_int8_skip_modules") or []
    if stored.get("load_in_4bit"):
        return FourBit(
            method=stored.get("bnb_4bit_quant_type", "fp4"),
            double_quant=stored.get("bnb_4bit_use_double_quant", False),
            skip_modules=skipped,
        )
    if stored.get("load_in_8bit"):
        threshold = stored.get("llm_int8_threshold", 6.0)
        return EightBit(method="int8", outlier_threshold=threshold, skip_modules=skipped)
    raise TuneryError(
        (
            f"The model is quantised with {stored.get('quant_method')}; of quantised "
            "checkpoints, only those in MXFP4, in FP8 and of bitsandbytes can be trained "
            "and merged. Name the original, with " + propose("quantization", "nf4") + "."
        ),
        code="unsupported_model",
        param="model",
    )


def bnb_config(
    quantization: FourBit | EightBit, dtype: Dtype, model: PreTrainedModel
) -> BitsAndBytesConfig:
    """Returns the bitsandbytes settings for loading the model. `model` may be a skeleton."""
    options = {"llm_int8_skip_modules": _skipped(model, quantization)}
    if isinstance(quantization, EightBit):
        threshold = quantization.outlier_threshold
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=threshold, **options)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quantization.method,
        bnb_4bit_use_double_quant=quantization.double_quant,
        bnb_4bit_compute_dtype=dtype,
        **options,
    )


def _skipped(model: PreTrainedModel, quantization: FourBit | EightBit) -> list[str]:
    """Returns the modules to leave unquantised.

    Passing a list replaces transformers' default, so this one has to include the output head.
    """
    named = list(quantization.skip_modules)
    named += unquantized_modules(model) if head_of(model) != "tokens" else []
    usual = ["lm_head", "embed_out"] if named else sorted(get_keys_to_not_convert(model))
    return [*named, *usual, *towers(model)]


def quantizes_experts(quantization: FourBit | EightBit | None) -> bool:
    """Whether stacked experts are quantised too.

    A plan resolves `auto`. One that still says `auto` is from a release that never quantised
    experts.
    """
    return isinstance(quantization, FourBit) and quantization.experts is True


def quantized_parameters(model: PreTrainedModel, quantization: FourBit | EightBit) -> list[str]:
    """Returns the names of the skeleton's parameters that loading would quantise."""
    skipped = [*_skipped(model, quantization), *(model._keep_in_fp32_modules or [])]
    linear = [
        f"{name}.weight"
        for name, layer in model.named_modules()
        if (isinstance(layer, Conv1D) or type(layer) is torch.nn.Linear)
        and should_convert_module(name, skipped)
    ]
    return linear + (list(fused_experts(model)) if quantizes_experts(quantization) else [])


def as_quantized(weight: torch.Tensor, quantization: FourBit | EightBit) -> torch.Tensor:
    """Returns the values that a weight has in training, once bitsandbytes has rounded it."""
    from bitsandbytes import functional  # imported late, as it starts CUDA on a GPU box

    if isinstance(quantization, EightBit):
        codes, scales, _ = functional.int8_vectorwise_quant(weight.contiguous().half())
        return functional.int8_vectorwise_dequant(codes, scales)
    packed, state = functional.quantize_4bit(
        weight.contiguous(),
        compress_statistics=quantization.double_quant,
        quant_type=quantization.method,
    )
    return functional.dequantize_4bit(packed, state)


def keep_trainable_layout(model: PreTrainedModel) -> None:
    """Stops bitsandbytes from repacking 4-bit layers for its CPU inference kernel.

    On a CPU with bfloat16 instructions, a layer's first evaluation would repack it for a kernel
    that rounds to 16 bits and is meant for inference only.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
