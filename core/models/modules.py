"""A model's modules by name: listing them, and checking the names that a spec gives."""

from typing import Literal

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from core.errors import TuneryError, did_you_mean
from core.models.heads import score_modules
from core.spec.plan import ModuleGroup

Kind = Literal["linear", "embedding", "head", "other"]
_ATTENTION, _GATED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_FUSED = {
    "qkv_proj": _ATTENTION,
    "c_attn": _ATTENTION,
    "query_key_value": _ATTENTION,
    "Wqkv": _ATTENTION,
    "gate_up_proj": _GATED,
}


def weighted_modules(model: PreTrainedModel) -> dict[str, Kind]:
    head, scoring = model.get_output_embeddings(), score_modules(model)
    kinds: dict[str, Kind] = {}
    for name, module in model.named_modules():
        if module is head or (is_inside(name, scoring) and list(module.parameters(recurse=False))):
            kinds[name] = "head"
        elif isinstance(module, torch.nn.Linear | Conv1D):
            kinds[name] = "linear"
        elif isinstance(module, torch.nn.Embedding):
            kinds[name] = "embedding"
        elif list(module.parameters(recurse=False)):
            kinds[name] = "other"
    return kinds


def module_groups(model: PreTrainedModel) -> list[ModuleGroup]:
    groups: dict[str, ModuleGroup] = {}
    for full_name, kind in weighted_modules(model).items():
        tensors = list(model.get_submodule(full_name).parameters(recurse=False))
        name = full_name.rpartition(".")[2]
        first = ModuleGroup(
            name=name,
            kind=kind,
            count=0,
            shape=[*tensors[0].shape],
            parameters=0,
            example=full_name,
        )
        group = groups.setdefault(name, first)
        group.count += 1
        group.parameters += sum(tensor.numel() for tensor in tensors)
    return list(groups.values())


def is_named(full_name: str, name: str) -> bool:
    return full_name == name or full_name.endswith(f".{name}")


def is_inside(full_name: str, modules: list[str]) -> bool:
    return any(full_name == name or full_name.startswith(f"{name}.") for name in modules)


def check_names(model: PreTrainedModel, names: list[str], kinds: set[Kind], param: str) -> None:
    """Every name must match. peft and bitsandbytes are content if any one does."""
    modules = weighted_modules(model)
    allowed = [full_name for full_name, kind in modules.items() if kind in kinds]
    unmatched = [name for name in names if not any(is_named(full, name) for full in allowed)]
    if not unmatched:
        return
    known = list(dict.fromkeys(full_name.rpartition(".")[2] for full_name in allowed))
    fused = [name for name, parts in _FUSED.items() if name in known and set(parts) & {*unmatched}]
    if any(is_named(full_name, unmatched[0]) for full_name in modules):
        mend = f" To train '{unmatched[0]}', list it in lora.modules_to_save."
    elif fused:
        mend = f" This model fuses them: use {' and '.join(fused)}."
    else:
        mend = did_you_mean(unmatched[0], known)
    raise TuneryError(
        f"{param} matches no module with {', '.join(map(repr, unmatched))}.{mend} "
        f"The names that it can take here: {', '.join(known)}.",
        code="unmatched_module",
        param=param,
    )
