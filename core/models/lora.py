"""LoRA adapters: a new one from a spec, or a stored one, loaded whole or not at all."""

import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from core.errors import TuneryError, unsupported
from core.models.config import load_config
from core.models.families import DENOISER_FILE, is_encoder
from core.models.heads import PEFT_TASKS, fills_masks, head_of, score_modules
from core.models.loading import grow_embedding, is_tied
from core.models.modules import check_names, is_inside, is_named, weighted_modules
from core.models.sources import ADAPTER_CONFIG
from core.spec.plan import Head, ModelSource
from core.spec.weights import LoraSpec

_EMBEDDINGS = ("embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings")


def check_lora(model: PreTrainedModel, lora: LoraSpec) -> None:
    if lora.targets != "all-linear":
        # Not the head: TRL's loss reads its weight directly, so an adapter there would never train.
        check_names(model, lora.targets, {"linear", "embedding"}, "lora.targets")
    kinds: Any = {"linear", "embedding", "head", "other"}
    check_names(model, lora.modules_to_save, kinds, "lora.modules_to_save")
    if is_encoder(model.config) and is_tied(model):
        _check_ends_spared(model, lora)


def _check_ends_spared(model: PreTrainedModel, lora: LoraSpec) -> None:
    """peft keeps an embedding and its head one tensor only under the names that decoders use."""
    ends = _embedding_and_head(model)
    holders = [name for name in weighted_modules(model) if any(is_inside(e, [name]) for e in ends)]
    targets = [] if lora.targets == "all-linear" else lora.targets
    for field, names in (("targets", targets), ("modules_to_save", lora.modules_to_save)):
        if named := [name for name in names if any(is_named(full, name) for full in holders)]:
            raise unsupported(
                f"lora.{field}",
                f"An adapter cannot train '{named[0]}', since an encoder's embedding is also its "
                'output head. Leave it out, or train all weights with "lora": null.',
            )


def add_adapter(model: PreTrainedModel, lora: LoraSpec, token_ids: list[int]) -> PeftModel:
    """Wrap the model. The embedding's rows for `token_ids` train beside the adapter."""
    ends = _embedding_and_head(model)
    saved = list(dict.fromkeys([*lora.modules_to_save, *score_modules(model)]))
    whole = [end for end in ends if any(is_named(end, name) for name in saved)]
    tied = is_tied(model)
    if tied and whole:
        # Tied weights are one tensor: naming either trains both, and they stay one.
        saved = [name for name in saved if not any(is_named(end, name) for end in ends)]
        saved, whole = [*saved, ends[1].rpartition(".")[2]], ends  # peft knows the head's name
    by_rows = [end for end in (ends[:1] if tied else ends) if end not in whole and token_ids]
    if ends[0] in by_rows and any(is_named(ends[0], name) for name in lora.targets):
        raise TuneryError(
            "New tokens cannot train in an embedding that is also a LoRA target. Move it to "
            "lora.modules_to_save.",
            code="unsupported_setting",
            param="lora.targets",
        )
    config = LoraConfig(
        task_type=PEFT_TASKS[head_of(model)],
        r=lora.r,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        lora_dropout=lora.dropout,
        bias=lora.bias,
        target_modules=lora.targets,
        modules_to_save=saved or None,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=dict.fromkeys(by_rows, token_ids) or None,
        ensure_weight_tying=tied and bool(whole),
    )
    return get_peft_model(model, config)


def _embedding_and_head(model: PreTrainedModel) -> list[str]:
    names = {model.get_submodule(name): name for name in weighted_modules(model)}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [names[end] for end in ends if end is not None]


def adapter_settings(folder: Path) -> dict[str, Any]:
    try:
        settings: dict[str, Any] = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except ValueError as error:
        raise _unusable(f"has a broken {ADAPTER_CONFIG} ({error})") from error
    if settings.get("peft_type") != "LORA" or settings.get("task_type") not in PEFT_TASKS.values():
        kind = f"{settings.get('peft_type')} for {settings.get('task_type')}"
        raise _unusable(
            f"is {kind}, and only LoRA for causal language or reward models is supported"
        )
    return settings


def adapter_head(folder: Path, base: ModelSource | None = None) -> Head:
    """An adapter made elsewhere does not say that it fills masks, but its base may."""
    if adapter_settings(folder).get("task_type") == PEFT_TASKS["score"]:
        return "score"
    is_diffusion = (folder / DENOISER_FILE).is_file()
    return "masks" if is_diffusion or (base and fills_masks(load_config(base, {}))) else "tokens"


def stored_lora(folder: Path) -> LoraSpec:
    """An adapter's settings as a spec would give them."""
    config = LoraConfig.from_peft_type(**adapter_settings(folder))
    targets = config.target_modules or config.target_parameters
    return LoraSpec(
        r=config.r,
        alpha=config.lora_alpha,
        dropout=config.lora_dropout,
        bias=config.bias,
        targets=[targets[:300]] if isinstance(targets, str) else sorted(targets),
        modules_to_save=config.modules_to_save or [],
        rslora=config.use_rslora,
        dora=config.use_dora,
    )


def load_adapter(model: PreTrainedModel, folder: Path, *, trainable: bool) -> PeftModel:
    shapes = _stored_shapes(folder)
    for module in getattr(model, "random_modules", []):  # of a reward head that the base lacks
        if not any(f".{module}." in name and ".lora_" not in name for name in shapes):
            raise _unusable(
                f"does not hold {module}, and nor does its base, so its scores would be random. "
                "Use a merge that was made when it was trained"
            )
    _grow_for_adapter(model, folder, shapes)
    try:
        wrapped = PeftModel.from_pretrained(model, folder, is_trainable=trainable)
    except (ValueError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise _mismatch(str(error)[:300]) from error
    _check_fit(wrapped, shapes)
    return wrapped


def outline_adapter(model: PreTrainedModel, folder: Path) -> PeftModel:
    """Wrap a skeleton as the adapter would, and check that it fits, from its file's header."""
    shapes = _stored_shapes(folder)
    _grow_for_adapter(model, folder, shapes)
    config = LoraConfig.from_peft_type(**adapter_settings(folder))
    config.init_lora_weights, config.inference_mode = True, False  # the others need weights
    try:
        with torch.device("meta"):
            wrapped = get_peft_model(model, config)
    except ValueError as error:
        raise _mismatch(str(error)[:300]) from error
    _check_fit(wrapped, shapes)
    return wrapped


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
    """peft only warns of a missing tensor, and says nothing of one left over."""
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
