"""Loads a base model's weights, and fails if any is missing or does not fit."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedModel

from core.errors import TuneryError
from core.models.config import load_config, mapped_layout, skeleton
from core.models.delta_kernels import settle_delta_kernels
from core.models.heads import fit_head, model_class, new_modules
from core.models.parts import is_inside, layer_names, name_of
from core.models.quantization import (
    bnb_config,
    forget_stored_settings,
    keep_trainable_layout,
    quantizes_experts,
    stored_quantization,
)
from core.models.quantized_experts import with_experts
from core.models.sources import with_weights
from core.models.unmasking import drop_causal_flags
from core.models.weight_files import WeightFiles, needs_dequantizing
from core.spec.plan import Head, ModelSource
from core.spec.weights import Attention, Dtype, EightBit, FourBit

SPREAD = "balanced"  # the device map that spreads layers over every visible GPU


def load_base(
    source: ModelSource,
    *,
    dtype: Dtype,
    device: str,
    attention: Attention,
    quantization: FourBit | EightBit | None = None,
    config_overrides: dict[str, Any] | None = None,
    head: Head = "tokens",
    pad_id: int | None = None,
    offload_to: Path | None = None,
) -> PreTrainedModel:
    """Loads a base model as the class that its checkpoint names.

    `device` is one device, or SPREAD. For a head that scores sequences, `pad_id` marks their end.
    With `offload_to`, each layer stays on the disk until it runs, and layers that transformers has
    to convert are written to that folder.
    """
    config = load_config(source, config_overrides or {})
    outline = skeleton(source, config, head)
    new = new_modules(load_config(source, {}), outline)
    fit_head(config, head, pad_id)
    options: dict[str, Any] = {
        "dtype": getattr(torch, dtype),
        "device_map": SPREAD if device == SPREAD else {"": device},
        "attn_implementation": _attention_of_parts(config, attention),
    }
    if offload_to:
        options |= {"device_map": _layers_on_disk(outline), "offload_folder": str(offload_to)}
    if stored_quantization(config):
        config.quantization_config["bnb_4bit_compute_dtype"] = dtype
    elif quantization:
        settings = bnb_config(quantization, dtype, outline)
        is_marked = quantizes_experts(quantization)
        options["quantization_config"] = with_experts(settings) if is_marked else settings
    model, loaded = _read_weights(source, config, outline, head, options)
    model.random_modules = _random_modules(source, loaded, new)
    if mapped_layout(source) and (extra := sorted(loaded["unexpected_keys"])):
        raise _damaged(source, f"hold {len(extra)} tensors that have no place, as {extra[0]}")
    if mapped_layout(source):
        model._weight_conversions = None  # or `save_pretrained` would restore the original names
    if head == "masks":
        drop_causal_flags(model)
    if head == "tokens":
        _point_at_backbone(model)
    if quantization and not any(hasattr(layer, "source_cls") for layer in model.modules()):
        raise TuneryError(
            "No layer of this model was quantised. Leave `quantization` out, or skip fewer.",
            code="unsupported_setting",
            param="quantization",
        )
    keep_trainable_layout(model)
    if device == SPREAD and any(p.device.type != "cuda" for p in model.parameters()):
        raise torch.OutOfMemoryError("out of memory: the layers do not all fit on the job's GPUs")
    if model.device.type == "cuda":
        settle_delta_kernels(model, dtype)
    return model


def _read_weights(
    source: ModelSource,
    config: PreTrainedConfig,
    outline: PreTrainedModel,
    head: Head,
    options: dict[str, Any],
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Returns the model, and transformers' list of missing, unexpected and mismatched tensors."""
    loader, layout = model_class(head, config), mapped_layout(source)
    folder: Path | None = with_weights(source)
    try:
        if needs_dequantizing(config):
            # Not transformers' `dequantize=True`, which cannot go on to quantise to 4 bits.
            options = options | {"state_dict": WeightFiles(source).on_demand()}
            loader, folder = type(outline), None
            forget_stored_settings(config)
        elif layout and layout.renames:
            options = options | {"key_mapping": layout.renames}
        return loader.from_pretrained(
            folder,
            config=config,
            trust_remote_code=source.remote_code,
            ignore_mismatched_sizes=True,  # so that they are listed, and then refused
            output_loading_info=True,
            **options,
        )
    except SafetensorError as error:
        raise _damaged(source, f"cannot be read ({error})") from error


def _point_at_backbone(model: PreTrainedModel) -> None:
    """Makes `base_model` the part below the output head, which the loss and the fast path call.

    In a few classes, such as Llama 4's, `base_model` includes the head.
    """
    if model.get_output_embeddings() in set(model.base_model.modules()):
        embedding = name_of(model, model.get_input_embeddings())
        # Set through `vars`: as a submodule, each of its tensors would have two names.
        vars(model)["text_backbone"] = model.get_submodule(embedding.rpartition(".")[0])
        model.base_model_prefix = "text_backbone"


def _layers_on_disk(model: PreTrainedModel) -> dict[str, str]:
    layers = layer_names(model)
    rest = [name for name in model.state_dict() if not is_inside(name, layers)]
    rest += [name for name, _ in model.named_buffers() if not is_inside(name, layers)]
    return dict.fromkeys(rest, "cpu") | dict.fromkeys(layers, "disk")


def _attention_of_parts(config: PreTrainedConfig, attention: Attention) -> Any:
    """Returns the attention setting for `from_pretrained`, with its own for any tower.

    A tower may lack the kernel that the language model uses. A vision tower gets the default of its
    class, and any other never runs.
    """
    text = config.get_text_config()
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    if not any(part is text for part in parts.values()):
        return attention
    of_towers = {name: None if name == "vision_config" else "eager" for name in parts}
    return {"": attention} | {n: attention if p is text else of_towers[n] for n, p in parts.items()}


def _random_modules(source: ModelSource, loaded: dict[str, Any], new: list[str]) -> list[str]:
    """Returns those of the `new` head modules that were not loaded, and so are random.

    Raises if any other tensor was not loaded: transformers fills it with random numbers, and only
    logs that.
    """
    unloaded = {*loaded["missing_keys"], *(entry[0] for entry in loaded["mismatched_keys"])}
    if random := sorted(name for name in unloaded if not is_inside(name, new)):
        raise _damaged(source, f"lack {len(random)} tensors that its config needs, as {random[0]}")
    return [module for module in new if any(is_inside(name, [module]) for name in unloaded)]


def _damaged(source: ModelSource, problem: str) -> TuneryError:
    return TuneryError(
        f"The weights of '{source.name}' {problem}. Check the files, and any config_overrides.",
        code="model_damaged",
        param="model",
    )


def embedding_rows(model: PreTrainedModel) -> int:
    return int(model.get_input_embeddings().weight.shape[0])


def is_tied(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return head is not None and model.get_input_embeddings().weight is head.weight


@torch.no_grad()
def grow_embedding(model: PreTrainedModel, rows: int) -> None:
    """Grows the embedding and the head to `rows` rows.

    New rows start at the mean of the old ones, so that no new token is likely and every load gives
    the same values.
    """
    old = embedding_rows(model)
    if rows <= old:
        return
    before = {name: weight.shape for name, weight in model.named_parameters()}
    model.resize_token_embeddings(rows, mean_resizing=False)
    # Besides the embedding and the head, Gemma 4 has a table for each layer that grows with them.
    for name, weight in model.named_parameters():
        if weight.shape != before.get(name, weight.shape):
            weight[old:] = weight[:old].mean(dim=0, dtype=torch.float32)
