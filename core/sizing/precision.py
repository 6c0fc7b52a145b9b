"""Settles how a job computes: honours or refuses each setting, and chooses `auto` by hardware."""

from collections.abc import Callable

from transformers import PreTrainedModel

from core.engine.support import is_causal, stock_path_notice, why_not_served
from core.errors import unsupported
from core.models.config import sdpa_is_exact
from core.sizing.memory import Load
from core.spec.hardware import Device, DeviceNeeds
from core.spec.job import JobSpec
from core.spec.weights import Attention, Dtype

AMPERE, VOLTA = 8.0, 7.0


def choose_dtype(spec: JobSpec, device: Device, note: Callable[[str], None]) -> Dtype:
    if spec.dtype == "auto":
        if device.capability >= AMPERE:
            return "bfloat16"
        return "float16" if device.capability >= VOLTA else "float32"
    if spec.dtype == "float16" and device.kind == "cpu":
        raise unsupported("dtype", 'float16 training needs a GPU. Use "auto" or "float32".')
    if spec.dtype == "bfloat16" and not device.fast_bfloat16:
        if device.kind == "cuda":
            raise unsupported("dtype", f'{device.name} lacks bfloat16. Use "auto" or "float16".')
        note("This CPU has no bfloat16 instructions, so float32 would be several times faster.")
    return spec.dtype


def choose_attention(
    spec: JobSpec, model: PreTrainedModel, dtype: Dtype, device: Device
) -> Attention:
    if spec.attention == "auto":
        return "sdpa" if sdpa_is_exact(model) else "eager"
    problem = None
    if spec.attention == "sdpa" and not sdpa_is_exact(model):
        problem = "cannot compute this model's attention exactly"
    if spec.attention == "flash_attention_2":
        if not device.flash_attention:
            problem = "needs the flash-attn package on the worker and an Ampere or newer GPU"
        elif dtype == "float32":
            problem = "needs bfloat16 or float16"
        elif not model._supports_flash_attn:
            problem = "is not supported by this model"
    if problem:
        raise unsupported("attention", f'{spec.attention} {problem}. Use "auto".')
    return spec.attention


def choose_fast_path(
    spec: JobSpec, model: PreTrainedModel, max_length: int, note: Callable[[str], None]
) -> bool:
    is_diffusion = bool(spec.trained_objective and spec.trained_objective.head == "masks")
    if not spec.training.fast_path or is_diffusion or not is_causal(model):
        return False
    if reason := why_not_served(model, max_length):
        note(stock_path_notice(reason))
    return reason is None


def check_offloading(spec: JobSpec, device: Device) -> None:
    if spec.training.activation_offloading is True and device.kind == "cpu":
        raise unsupported(
            "training.activation_offloading",
            "A CPU has no other memory to offload to. Leave it out.",
        )


def without_checkpointing(spec: JobSpec, model: PreTrainedModel) -> dict[str, bool]:
    """Returns the settings that turn activation checkpointing off for a model that lacks it."""
    if model.supports_gradient_checkpointing:
        return {}
    fields = ("activation_checkpointing", "activation_offloading")
    for field in fields:
        if getattr(spec.training, field) is True:
            problem = f"{type(model).__name__} cannot checkpoint its activations. Leave this out."
            raise unsupported(f"training.{field}", problem)
    return dict.fromkeys(fields, False)


def check_optimizer(spec: JobSpec, device: Device) -> None:
    training = spec.training
    if training.optimizer == "paged_adamw_8bit" and device.kind == "cpu":
        raise unsupported("training.optimizer", 'Paging needs a GPU. Use "adamw".')
    for field in ("adam_beta1", "adam_beta2", "adam_epsilon"):
        changed = getattr(training, field) != type(training).model_fields[field].default
        if changed and "adamw" not in training.optimizer:
            raise unsupported(f"training.{field}", f"{training.optimizer} has no such setting.")


def device_needs(device: Device, load: Load, memory: int) -> DeviceNeeds:
    return DeviceNeeds(
        kind=device.kind,
        memory_bytes=memory,
        count=load.devices,
        capability=AMPERE if load.dtype == "bfloat16" and device.kind == "cuda" else 0.0,
        flash_attention=load.attention == "flash_attention_2",
    )
