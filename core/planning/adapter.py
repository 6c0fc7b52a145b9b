"""Checks and sizes the adapter that a job will train, using the model's skeleton."""

import re
from collections.abc import Callable
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from core.engine.layers import mlp_adapter
from core.errors import unsupported
from core.fixes import propose
from core.models import parts, sources
from core.models.lora import outline_adapter
from core.models.modules import check_names, names_expert, weighted_modules
from core.models.new_adapter import add_adapter, check_lora
from core.models.parts import is_named
from core.models.quantization import stored_quantization
from core.models.targets import never_adapted, rules_out_fused_experts
from core.sizing.memory import Adapter
from core.spec.hardware import Device
from core.spec.job import JobSpec
from core.spec.plan import LoraPlan, Start
from core.spec.weights import EightBit, FourBit, LoraSpec

Note = Callable[[str], None]


def check_adapter(spec: JobSpec, start: Start, model: PreTrainedModel, device: Device) -> None:
    """Refuses settings that peft or bitsandbytes would fail on, or get wrong, in training."""
    skipped = spec.quantization.skip_modules if spec.quantization else []
    if not stored_quantization(model.config):
        check_names(model, skipped, {"linear", "head"}, "quantization.skip_modules")
    if spec.lora is None:
        return
    if spec.lora.dora and isinstance(spec.quantization, EightBit) and device.kind == "cpu":
        raise unsupported("lora.dora", 'On a CPU, peft cannot run DoRA on int8 layers. Use "nf4".')
    if start.adapter_use != "train":
        check_lora(model, spec.lora)
    for name, kind in weighted_modules(model).items():
        is_spared = any(is_named(name, other) for other in skipped)
        is_quantized = spec.quantization and kind == "linear" and not is_spared
        has_bias = getattr(model.get_submodule(name), "bias", None) is not None
        if is_quantized and any(is_named(name, saved) for saved in spec.lora.modules_to_save):
            raise unsupported(
                "lora.modules_to_save",
                f"{name} would be quantised, and so cannot train whole. Also list it in "
                "quantization.skip_modules.",
            )
        if is_quantized and has_bias and spec.lora.bias != "none" and spec.dtype != "float32":
            raise unsupported(
                "lora.bias",
                'bitsandbytes rounds the biases of its layers to 16 bits. Use "none", or float32.',
            )
        is_cpu_16_bit = device.kind == "cpu" and spec.dtype != "float32"
        if kind == "other" and has_bias and spec.lora.bias == "all" and is_cpu_16_bit:
            raise unsupported(
                "lora.bias", 'A CPU cannot train the bias of a 16-bit norm. Use "lora_only".'
            )


def settle_quantization(
    asked: FourBit | EightBit | None, start: Start, model: PreTrainedModel, note: Note
) -> FourBit | EightBit | None:
    """Decides whether the model's stacked experts, if it has any, are quantised."""
    if asked is None or not parts.fused_experts(model):
        return asked
    if isinstance(asked, EightBit):
        note('int8 leaves the experts, which are most of this model, unquantised. "nf4" does not.')
        return asked
    if asked.experts != "auto":
        return asked
    # Such an adapter was fitted to unquantised experts, and such a checkpoint has them.
    is_given = asked == start.adapter_quantization or stored_quantization(model.config)
    if is_given:
        note("The experts stay unquantised, as they are in the model that this job starts from.")
    return asked.model_copy(update={"experts": not is_given})


def check_dropout(spec: JobSpec, lora: LoraSpec | None, note: Note) -> None:
    """Refuses LoRA dropout if the algorithm turns dropout off. Inherited dropout only warns."""
    if spec.allows_dropout or lora is None or not lora.dropout:
        return
    problem = f"{spec.algorithm.name} trains with all dropout off"
    if "lora" in spec.model_fields_set:
        raise unsupported("lora.dropout", f"{problem}. Leave this out.")
    note(f"{problem}, so the inherited lora.dropout has no effect.")


def outline(
    spec: JobSpec, start: Start, model: PreTrainedModel, token_ids: list[int], note: Note
) -> tuple[LoraPlan | None, Adapter | None]:
    """Adds the adapter to the skeleton, and describes it for the plan and the memory estimate."""
    if not spec.trains:
        return LoraPlan(modules=[], trainable_parameters=0), Adapter(0, 0, 0)
    if spec.lora is None:
        return None, None
    layers, active = _Layers(model), parts.active_experts(model)
    trains_tower, towers = spec.training.train_vision_tower, parts.towers(model)
    if start.adapter and start.adapter_use == "train":
        wrapped = outline_adapter(model, sources.with_weights(start.adapter))
    else:
        with model.device:
            wrapped = add_adapter(model, spec.lora, token_ids, on_vision_tower=trains_tower)
    head = wrapped.get_output_embeddings()
    if isinstance(head, BaseTunerLayer):
        raise unsupported(
            "model",
            "The adapter targets the output head, where it cannot train on. Give `lora` settings "
            "of your own, so that the job starts from its merge.",
        )
    parameters = sum(p.numel() for p in wrapped.parameters() if p.requires_grad)
    adapted = {n: m for n, m in wrapped.named_modules() if getattr(m, "lora_A", None)}
    adapted = {n: m for n, m in adapted.items() if not any(f".{t}." in n for t in towers)}
    stacked = [m for m in adapted.values() if getattr(m, "num_experts", 1) > 1]
    separate = [m for name, m in adapted.items() if parts.is_separate_expert(name)]
    dense = [m for m in adapted.values() if m not in {*stacked, *separate}]
    mlps = [] if spec.lora.dropout else filter(None, map(mlp_adapter, wrapped.modules()))
    adapter = Adapter(
        parameters,
        inputs=sum(layer.in_features for layer in dense),
        outputs=sum(layer.out_features for layer in dense),
        dropout=spec.lora.dropout > 0,
        dora=spec.lora.dora,
        remade_width=sum(mlp.layer.in_features for mlp in mlps if mlp.layer in dense),
        trains_head=head is not None and any(p.requires_grad for p in head.parameters()),
        expert_parameters=sum(p.numel() for p in _own_parameters(stacked)),
        expert_inputs=active * sum(layer.in_features for layer in stacked),
    )
    modules = wrapped.targeted_module_names + wrapped.targeted_parameter_names
    ranks = [rank for layer in (*stacked, *separate) for rank in layer.r.values()]
    plan = LoraPlan(
        modules=modules,
        trainable_parameters=parameters,
        expert_rank=max(ranks, default=None),
        not_adapted=layers.not_adapted(set(modules), spec.lora, start),
    )
    if not ranks and (field := layers.obstacle_to_experts(spec.lora, start)):
        note(
            f"The experts get no adapter, since peft cannot apply lora.{field} to them. "
            f"They hold most of the weights: leave lora.{field} out to adapt them, or set "
            + propose("lora.experts", 0)
            + "."
        )
    return plan, adapter


def _own_parameters(layers: list[Any]) -> list[Any]:
    return [
        p for layer in layers for half in (layer.lora_A, layer.lora_B) for p in half.parameters()
    ]


class _Layers:
    """A skeleton's layers by role, as they are named before an adapter wraps them."""

    def __init__(self, model: PreTrainedModel) -> None:
        kinds = weighted_modules(model)
        self._linear = [name for name in kinds if kinds[name] in ("linear", "head")]
        self._heads = [name for name in kinds if kinds[name] == "head"]
        self._fused, self._never = list(parts.fused_experts(model)), never_adapted(model)

    def obstacle_to_experts(self, lora: LoraSpec, start: Start) -> str | None:
        """Returns the field that alone keeps a new adapter off experts that its targets cover."""
        named = [n for n in lora.targets if any(names_expert(full, n) for full in self._fused)]
        covers = self._fused and (lora.targets == "all-linear" or named)
        is_open = covers and lora.experts == "auto" and start.adapter_use != "train"
        return rules_out_fused_experts(lora) if is_open else None

    def not_adapted(self, adapted: set[str], lora: LoraSpec, start: Start) -> dict[str, str]:
        """Returns why each layer has no adapter. Numbers in a layer's name become *."""
        reasons = dict.fromkeys([*self._linear, *self._fused], "lora.targets does not name it")
        experts = [*self._fused, *filter(parts.is_separate_expert, self._linear)]
        if field := self.obstacle_to_experts(lora, start):
            reasons |= dict.fromkeys(experts, f"experts cannot take lora.{field}")
        elif lora.experts == 0:
            reasons |= dict.fromkeys(experts, "lora.experts is 0")
        reasons |= dict.fromkeys(self._heads, "it is the output head") | self._never
        adapted = adapted | {n for n in self._never for m in adapted if parts.is_inside(m, [n])}
        return {
            re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name): reason
            for name, reason in reasons.items()
            if name not in adapted and not any(is_named(name, n) for n in lora.modules_to_save)
        }
