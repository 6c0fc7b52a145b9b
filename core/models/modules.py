"""A model's modules by name: listing them, and checking the names that a spec gives."""

from typing import Literal

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from core.errors import TuneryError, did_you_mean
from core.models.heads import score_modules
from core.models.parts import fused_experts, is_inside, is_named, towers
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
    """Returns the kind of each module that holds weights. Nothing inside a tower is listed."""
    head, scoring, unused = model.get_output_embeddings(), score_modules(model), towers(model)
    kinds: dict[str, Kind] = {}
    for name, module in model.named_modules():
        if is_inside(name, unused):
            continue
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
    """Returns the model's modules grouped by short name, with their counts and sizes."""
    experts = fused_experts(model)
    stacked = {id(tensor) for tensor in experts.values()}
    entries: list[tuple[str, str, Kind, list[torch.nn.Parameter]]] = []
    for name, kind in weighted_modules(model).items():
        own = model.get_submodule(name).parameters(recurse=False)
        entries.append((_last(name), name, kind, [t for t in own if id(t) not in stacked]))
    entries += [(_last(name, 2), name, "linear", [tensor]) for name, tensor in experts.items()]
    for name in towers(model):
        entries.append((name, name, "other", list(model.get_submodule(name).parameters())))
    groups: dict[str, ModuleGroup] = {}
    for name, example, kind, tensors in (entry for entry in entries if entry[3]):
        shape = [*tensors[0].shape]
        first = ModuleGroup(
            name=name, kind=kind, count=0, shape=shape, parameters=0, example=example
        )
        group = groups.setdefault(name, first)
        group.count += 1
        group.parameters += sum(tensor.numel() for tensor in tensors)
    return list(groups.values())


def _last(name: str, parts: int = 1) -> str:
    return ".".join(name.split(".")[-parts:])


def names_expert(parameter: str, name: str) -> bool:
    """Whether a name from the spec refers to this parameter of stacked experts.

    `gate_proj` and `up_proj` each refer to a fused `gate_up_proj`.
    """
    module, _, last = parameter.rpartition(".")
    return any(is_named(f"{module}.{part}", name) for part in (last, *_FUSED.get(last, ())))


def check_names(model: PreTrainedModel, names: list[str], kinds: set[Kind], param: str) -> None:
    """Raises unless every name matches a module of one of these kinds. peft and bitsandbytes are
    satisfied if any one name matches.
    """
    modules = weighted_modules(model)
    allowed = [full_name for full_name, kind in modules.items() if kind in kinds]
    unmatched = [name for name in names if not any(is_named(full, name) for full in allowed)]
    if not unmatched:
        return
    known = list(dict.fromkeys(map(_last, allowed)))
    fused = [name for name, parts in _FUSED.items() if name in known and set(parts) & {*unmatched}]
    if any(is_named(full_name, unmatched[0]) for full_name in modules):
        fix = f" To train '{unmatched[0]}', list it in lora.modules_to_save."
    elif fused:
        fix = f" This model fuses them: use {' and '.join(fused)}."
    elif tower := _tower_with(model, unmatched[0]):
        fix = f" '{unmatched[0]}' is part of {tower}, which text never passes through."
    else:
        fix = did_you_mean(unmatched[0], known)
    raise TuneryError(
        f"{param} matches no module with {', '.join(map(repr, unmatched))}.{fix} "
        f"The names that it can take here: {', '.join(known)}.",
        code="unmatched_module",
        param=param,
    )


def names_tower(model: PreTrainedModel, name: str) -> bool:
    return _tower_with(model, name) is not None


def _tower_with(model: PreTrainedModel, name: str) -> str | None:
    for tower in towers(model):
        inside = model.get_submodule(tower).named_modules(prefix=tower)
        if any(is_named(full_name, name) for full_name, _ in inside):
            return tower
    return None
