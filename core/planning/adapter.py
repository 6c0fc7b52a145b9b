"""The adapter that a job will train, on the model's skeleton: checked, counted and sized."""

from collections.abc import Callable

from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from core.engine.layers import mlp_adapter
from core.errors import unsupported
from core.models import sources
from core.models.lora import add_adapter, check_lora, outline_adapter
from core.models.modules import check_names, is_named, weighted_modules
from core.planning.memory import Adapter
from core.spec.hardware import Device
from core.spec.job import JobSpec
from core.spec.plan import LoraPlan, Start
from core.spec.weights import EightBit, LoraSpec


def check_adapter(spec: JobSpec, start: Start, model: PreTrainedModel, device: Device) -> None:
    """Refuses now what the libraries would fail on, or get wrong, once the job held a device."""
    skipped = spec.quantization.skip_modules if spec.quantization else []
    if not getattr(model.config, "quantization_config", None):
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


def check_dropout(spec: JobSpec, lora: LoraSpec | None, note: Callable[[str], None]) -> None:
    if spec.allows_dropout or lora is None or not lora.dropout:
        return
    problem = f"{spec.algorithm.name} trains with all dropout off"
    if "lora" in spec.model_fields_set:
        raise unsupported("lora.dropout", f"{problem}. Leave this out.")
    note(f"{problem}, so the inherited lora.dropout has no effect.")


def outline(
    spec: JobSpec, start: Start, model: PreTrainedModel, token_ids: list[int]
) -> tuple[LoraPlan | None, Adapter | None]:
    """What the adapter touches, for the user and for the memory estimate."""
    if not spec.trains:
        return LoraPlan(modules=[], trainable_parameters=0), Adapter(0, 0, 0)
    if spec.lora is None:
        return None, None
    if start.adapter and start.adapter_use == "train":
        wrapped = outline_adapter(model, sources.with_weights(start.adapter))
    else:
        with model.device:
            wrapped = add_adapter(model, spec.lora, token_ids)
    head = wrapped.get_output_embeddings()
    if isinstance(head, BaseTunerLayer):
        raise unsupported(
            "model",
            "The adapter targets the output head, where it cannot train on. Give `lora` settings "
            "of your own, so that the job starts from its merge.",
        )
    parameters = sum(p.numel() for p in wrapped.parameters() if p.requires_grad)
    targets = [layer for layer in wrapped.modules() if getattr(layer, "lora_A", None)]
    adapter = Adapter(
        parameters,
        inputs=sum(layer.in_features for layer in targets),
        outputs=sum(layer.out_features for layer in targets),
        dropout=spec.lora.dropout > 0,
        dora=spec.lora.dora,
        remakes_mlp=not spec.lora.dropout and any(map(mlp_adapter, wrapped.modules())),
        trains_head=head is not None and any(p.requires_grad for p in head.parameters()),
    )
    modules = wrapped.targeted_module_names + wrapped.targeted_parameter_names
    return LoraPlan(modules=modules, trainable_parameters=parameters), adapter
