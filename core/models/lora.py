"""Reads a stored LoRA adapter's settings, and loads it only if every tensor fits."""

import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from pydantic import ValidationError
from safetensors import safe_open
from transformers import PreTrainedModel

from core.errors import TuneryError
from core.models.config import load_config
from core.models.families import DENOISER_FILE
from core.models.heads import PEFT_TASKS, fills_masks
from core.models.loading import grow_embedding
from core.models.modules import weighted_modules
from core.models.new_adapter import keeping_full_names, outside_towers
from core.models.parts import (
    renamed,
    text_only_renames,
)
from core.models.provenance import Provenance
from core.models.sources import ADAPTER_CONFIG
from core.spec.algorithms import OBJECTIVES
from core.spec.plan import Head, ModelSource
from core.spec.weights import LoraSpec

_EMBEDDINGS = ("embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings")
_PEFT_FIELDS = {"alpha": "lora_alpha", "dropout": "lora_dropout", "targets": "target_modules"}
_PEFT_PREFIX = "base_model.model."


def adapter_settings(folder: Path) -> dict[str, Any]:
    try:
        settings: dict[str, Any] = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except ValueError as error:
        raise _unusable(f"has a broken {ADAPTER_CONFIG} ({error})") from error
    if settings.get("peft_type") != "LORA" or settings.get("task_type") not in PEFT_TASKS.values():
        kind = f"{settings.get('peft_type')} for {settings.get('task_type')}"
        raise _unusable(f"is {kind}, and only LoRA for language models or classifiers is supported")
    return settings


def adapter_head(folder: Path, base: ModelSource | None = None) -> Head:
    """Returns the head that an adapter was trained with.

    An adapter made elsewhere does not record that it is for diffusion, so its base is checked too.
    """
    if adapter_settings(folder).get("task_type") == PEFT_TASKS["score"]:
        record = Provenance.read(folder)  # peft's own files do not say that it is a classifier
        made_by = OBJECTIVES.get(record.algorithm) if record else None
        return "labels" if made_by and made_by.head == "labels" else "score"
    is_diffusion = (folder / DENOISER_FILE).is_file()
    return "masks" if is_diffusion or (base and fills_masks(load_config(base, {}))) else "tokens"


def _stored_config(folder: Path) -> LoraConfig:
    try:
        return LoraConfig.from_peft_type(**adapter_settings(folder))
    except (ValueError, TypeError) as error:
        raise _unusable(f"has settings that peft refuses ({str(error)[:300]})") from error


def has_plain_start(folder: Path) -> bool:
    """Whether loading the adapter leaves the base's weights unchanged.

    PiSSA and OLoRA subtract their initial update from them.
    """
    return adapter_settings(folder).get("init_lora_weights", True) in (True, False, "gaussian")


def stored_lora(folder: Path) -> LoraSpec:
    """Returns an adapter's settings as a spec would give them."""
    config = _stored_config(folder)
    targets = config.target_modules or config.target_parameters
    try:
        return LoraSpec(
            r=config.r,
            alpha=config.lora_alpha,
            dropout=config.lora_dropout,
            bias=config.bias,
            targets=[targets[:300]] if isinstance(targets, str) else sorted(targets or []),
            modules_to_save=config.modules_to_save or [],
            rslora=config.use_rslora,
            dora=config.use_dora,
        )
    except ValidationError as error:
        raise _bad_setting(error) from error


def _bad_setting(error: ValidationError) -> TuneryError:
    first = error.errors()[0]
    field = _PEFT_FIELDS.get(str(first["loc"][0]), first["loc"][0])
    return _unusable(
        f"has {field} = {first['input']!r:.100} in its {ADAPTER_CONFIG}, which cannot be used "
        f"({first['msg']}). Correct it to the value that the adapter was trained with"
    )


def load_adapter(model: PreTrainedModel, folder: Path, *, trainable: bool) -> PeftModel:
    config, shapes, renames = fitted_config(model, folder)
    for module in getattr(model, "random_modules", []):  # of a reward head that the base lacks
        if not any(f".{module}." in name and ".lora_" not in name for name in shapes):
            raise _unusable(
                f"does not hold {module}, and nor does its base, so its scores would be random. "
                "Use a merge that was made when it was trained"
            )
    _grow_for_adapter(model, folder, shapes)
    try:
        with keeping_full_names(model, config):
            wrapped = PeftModel.from_pretrained(
                model, folder, config=config, is_trainable=trainable, key_mapping=renames or None
            )
    except (ValueError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise _mismatch(str(error)[:300]) from error
    _check_fit(wrapped, shapes)
    return wrapped


def outline_adapter(model: PreTrainedModel, folder: Path) -> PeftModel:
    """Puts the adapter's modules on a skeleton, and checks that it fits. Reads no weights."""
    config, shapes, _ = fitted_config(model, folder)
    _grow_for_adapter(model, folder, shapes)
    config.init_lora_weights, config.inference_mode = True, False  # other inits need weights
    try:
        with torch.device("meta"):
            wrapped = get_peft_model(model, config)
    except ValueError as error:
        raise _mismatch(str(error)[:300]) from error
    _check_fit(wrapped, shapes)
    return wrapped


def fitted_config(
    model: PreTrainedModel, folder: Path
) -> tuple[LoraConfig, dict[str, tuple[int, ...]], dict[str, str]]:
    """Returns the adapter's config and tensor shapes under this model's names, and the renaming.

    They differ from the stored ones for an adapter that was made on a text-only class.
    """
    config, shapes = _stored_config(folder), _stored_shapes(folder)
    renames = text_only_renames(model, (name.removeprefix(_PEFT_PREFIX) for name in shapes))
    if not renames:
        return config, shapes, {}
    shapes = {renamed_key(name, renames): shape for name, shape in shapes.items()}
    adapted = {name.removeprefix(_PEFT_PREFIX).partition(".lora_")[0] for name in shapes}
    kinds = weighted_modules(model)
    config.target_modules = {name for name in adapted if kinds.get(name, "other") != "other"}
    config.layers_to_transform = config.layers_pattern = None
    if config.target_parameters:
        config.target_parameters = [renamed(name, renames) for name in config.target_parameters]
    if config.modules_to_save:
        saved = [renamed(name, renames) for name in config.modules_to_save]
        config.modules_to_save = outside_towers(model, saved)
    for field in ("trainable_token_indices", "rank_pattern", "alpha_pattern"):
        if isinstance(by_name := getattr(config, field), dict):
            setattr(config, field, {renamed(name, renames): by_name[name] for name in by_name})
    return config, shapes, renames


def renamed_key(key: str, renames: dict[str, str]) -> str:
    return _PEFT_PREFIX + renamed(key.removeprefix(_PEFT_PREFIX), renames)


def _stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    try:
        if (folder / "adapter_model.safetensors").is_file():
            with safe_open(folder / "adapter_model.safetensors", "pt") as file:
                return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        tensors = torch.load(folder / "adapter_model.bin", map_location="meta", weights_only=True)
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    except Exception as error:
        raise _unusable(f"has weights that cannot be read ({error})") from error


def _is_embedding(name: str) -> bool:
    return name.removesuffix(".weight").removesuffix(".base_layer").endswith(_EMBEDDINGS)


def _grow_for_adapter(
    model: PreTrainedModel, folder: Path, shapes: dict[str, tuple[int, ...]]
) -> None:
    rows = [shape[0] for name, shape in shapes.items() if _is_embedding(name)]
    tokens = adapter_settings(folder).get("trainable_token_indices") or []
    for ids in tokens.values() if isinstance(tokens, dict) else [tokens]:
        rows += [token + 1 for token in ids]
    grow_embedding(model, max(rows, default=0))


def _check_fit(model: PeftModel, stored: dict[str, tuple[int, ...]]) -> None:
    """Raises unless the stored tensors are exactly those that the model expects. peft only warns of
    a missing tensor, and ignores an extra one.
    """
    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    for name, tensor in tensors.items():
        if name not in stored:
            raise _mismatch(f"it lacks {name}")
        if stored[name] != tuple(tensor.shape):
            raise _mismatch(f"{name} is {list(stored[name])}, not {list(tensor.shape)}")
    for name in stored.keys() - tensors.keys():
        if not any(f".{embedding}." in name for embedding in _EMBEDDINGS):
            raise _mismatch(f"the base has no place for {name}")


def has_frozen_embedding_copy(folder: Path) -> bool:
    """Whether the adapter carries an embedding or a head besides the tensors that it trains."""
    saved = adapter_settings(folder).get("modules_to_save") or []
    return any(
        _is_embedding(name) and not any(f".{module}." in name for module in saved)
        for name in _stored_shapes(folder)
    )


def _mismatch(problem: str) -> TuneryError:
    return TuneryError(
        f"The adapter does not fit its base: {problem}. Give the model that it was trained on as "
        "`base_model`.",
        code="adapter_mismatch",
        param="model",
    )


def _unusable(problem: str) -> TuneryError:
    return TuneryError(f"The adapter {problem}.", code="unsupported_model", param="model")
