"""4-bit weights for stacked experts, which transformers leaves in 16 bits.

Each stack is quantised as it is loaded, so the whole model is never held unquantised. It is
dequantised again only while the experts run, and is an ordinary frozen parameter then.

bitsandbytes' own `replace_parameter_4bit` does this with a torch parametrization. peft adapts
experts with a parametrization too, and on top of another it never takes its own off again, and
stores the adapter under other names.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils import parametrize
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from core.models.parts import fused_experts


@dataclass(frozen=True)
class PackedExperts:
    codes: torch.Tensor
    state: Any

    def __deepcopy__(self, memo: Any) -> "PackedExperts":
        return self  # never written to, so copies of a model share it

    def dequantize(self) -> torch.Tensor:
        from bitsandbytes import functional

        return functional.dequantize_4bit(self.codes, self.state)


def with_experts(config: BitsAndBytesConfig) -> BitsAndBytesConfig:
    """Marks a 4-bit config, so that `from_pretrained` also quantises the model's experts."""
    AUTO_QUANTIZER_MAPPING["bitsandbytes_4bit"] = _Quantizer
    config._quantizes_experts = True
    return config


def placeholder(like: torch.Tensor) -> torch.nn.Parameter:
    """Returns a parameter with a tensor's shape, type and device, which takes no memory.

    It is NaN throughout, so that any use of it shows.
    """
    one = torch.full((), torch.nan, dtype=like.dtype, device=like.device)
    return torch.nn.Parameter(one.expand(like.shape), requires_grad=False)


class _Quantizer(Bnb4BitHfQuantizer):
    experts: frozenset[str] = frozenset()

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **options: Any) -> None:
        super()._process_model_before_weight_loading(model, **options)
        if getattr(self.quantization_config, "_quantizes_experts", False):
            self.experts = frozenset(fused_experts(model))
        for name in {name.rpartition(".")[0] for name in self.experts}:
            # The hooks go on the experts and not on their layer, because activation checkpointing
            # runs a layer again without its hooks.
            model.get_submodule(name).register_forward_pre_hook(_unpack)
            model.get_submodule(name).register_forward_hook(_release, always_call=True)

    def param_needs_quantization(self, model: PreTrainedModel, name: str, **options: Any) -> bool:
        return name in self.experts or super().param_needs_quantization(model, name, **options)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self, super().get_quantize_ops())


class _Quantize(ConversionOps):
    def __init__(self, quantizer: _Quantizer, for_linear_layers: ConversionOps) -> None:
        self._quantizer, self._for_linear_layers = quantizer, for_linear_layers

    def convert(self, tensors: dict[str, Any], **options: Any) -> dict[str, torch.Tensor]:
        from bitsandbytes import functional

        if not tensors.keys() <= self._quantizer.experts:
            return self._for_linear_layers.convert(tensors, **options)
        config = self._quantizer.quantization_config
        results: dict[str, torch.Tensor] = {}
        for name, value in tensors.items():
            weight = value[0] if isinstance(value, list) else value
            module_name, _, own_name = name.rpartition(".")
            module = options["model"].get_submodule(module_name)
            if weight.shape != (expected := getattr(module, own_name).shape):
                raise ValueError(f"{name} is {list(weight.shape)}, and not {list(expected)}")
            codes, state = functional.quantize_4bit(
                weight.contiguous(),
                compress_statistics=config.bnb_4bit_use_double_quant,
                quant_type=config.bnb_4bit_quant_type,
            )
            vars(module).setdefault("packed", {})[own_name] = PackedExperts(codes, state)
            results[name] = placeholder(weight)
        return results


def _unpack(experts: torch.nn.Module, *_: Any) -> None:
    for name, packed in vars(experts)["packed"].items():
        holder, key = _place_of(experts, name)
        holder[key] = torch.nn.Parameter(packed.dequantize(), requires_grad=False)


def _release(experts: torch.nn.Module, *_: Any) -> None:
    for name in vars(experts)["packed"]:
        holder, key = _place_of(experts, name)
        holder[key] = placeholder(holder[key])


def _place_of(experts: Any, name: str) -> tuple[dict[str, Any], str]:
    """Returns where a stack is held. While an adapter runs, its parametrization holds it."""
    if parametrize.is_parametrized(experts, name):
        return experts.parametrizations[name]._parameters, "original"
    return experts._parameters, name
