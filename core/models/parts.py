"""Telling a model's parts apart: the language model, its towers, its experts and their routers."""

import re
from collections.abc import Iterable

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_ROUTER = re.compile(r"(.*?)\.(router|gate|gating|\w+_gate)(\.|$)")
_SEPARATE_EXPERT = re.compile(r"\.experts\.(expert_)?\d+\.")


def is_inside(full_name: str, modules: Iterable[str]) -> bool:
    return any(full_name == name or full_name.startswith(f"{name}.") for name in modules)


def is_named(full_name: str, name: str) -> bool:
    return full_name == name or full_name.endswith(f".{name}")


def name_of(model: torch.nn.Module, part: torch.nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def towers(model: PreTrainedModel) -> list[str]:
    """Returns the modules that text never passes through: vision, audio and their projectors."""
    text_config = model.config.get_text_config()
    decoder = model.get_decoder() if text_config is not model.config else model
    ends = [end for end in (decoder, model.get_output_embeddings()) if end is not None]
    spine = [name_of(model, end) for end in ends]
    if model.base_model is not model and model.get_output_embeddings() is None:
        spine += [name for name, child in model.named_children() if child is not model.base_model]
    found: list[str] = []
    for name, module in model.named_modules():
        if is_inside(name, found) or any(is_inside(path, [name]) for path in spine) or not name:
            continue
        is_beside = "" not in spine and not is_inside(name, spine)
        is_other_model = isinstance(module, PreTrainedModel) and _sees_or_hears(module)
        if (is_beside or is_other_model) and any(True for _ in module.parameters()):
            found.append(name)
    return found


def _sees_or_hears(model: PreTrainedModel) -> bool:
    return bool(re.search("Vision|Visual|Audio", type(model.config).__name__))


def layer_names(model: PreTrainedModel) -> list[str]:
    """Returns the names of the language model's layers: its outermost module lists' members."""
    taken, layers = towers(model), []
    for name, module in model.named_modules():
        is_list = isinstance(module, torch.nn.ModuleList) and not is_inside(name, taken)
        if is_list and any(isinstance(m, torch.nn.Linear | Conv1D) for m in module.modules()):
            taken.append(name)
            layers += [f"{name}.{child}" for child, _ in module.named_children()]
    return layers


def fused_experts(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """Returns the parameters that each stack one matrix of all of a layer's experts, by name."""
    return {
        f"{module_name}.{name}": parameter
        for module_name, module in model.named_modules()
        if "Experts" in type(module).__name__
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() == 3
    }


def is_separate_expert(name: str) -> bool:
    """Whether a layer belongs to a routed expert that is a module of its own."""
    return bool(_SEPARATE_EXPERT.search(name))


def routers(model: torch.nn.Module) -> list[str]:
    """Returns the modules with weights that choose experts, or weigh a shared one."""
    names = [name for name, module in model.named_modules() if any(module._parameters)]
    experts = [*fused_experts(model), *filter(is_separate_expert, names)]
    blocks = {name[: dot.start()] for name in experts for dot in re.finditer(r"\.", name)}
    return [
        name
        for name in names
        if (match := _ROUTER.match(name)) and match[1] in blocks and not is_separate_expert(name)
    ]


def active_experts(model: PreTrainedModel) -> int:
    """Returns how many routed experts one token uses in a layer, or 1 for a dense model."""
    config = vars(model.config.get_text_config())
    counts = [config.get(name) for name in _ACTIVE_EXPERTS]
    counts += [vars(module).get("top_k") for module in model.modules()]
    return next((count for count in counts if isinstance(count, int) and count > 0), 1)


def state_space_layers(model: torch.nn.Module) -> list[str]:
    """Returns the linear layers of Mamba mixers whose weights the mixer's kernel reads directly.

    The kernel never calls such a layer, so an adapter on it would have no effect.
    """
    return [
        f"{name}.{child}"
        for name, module in model.named_modules()
        if {"A_log", "D"} <= module._parameters.keys()
        for child in ("x_proj", "dt_proj", "out_proj")
        if child in module._modules
    ]


def unusual_layers(model: torch.nn.Module) -> list[str]:
    """Returns the subclasses of Linear that compute something else, such as a grouped product.

    LoRA would add an update of the wrong shape to what they return.
    """
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear)
        and type(layer).forward is not torch.nn.Linear.forward
        and not hasattr(layer, "source_cls")  # bitsandbytes' own
        and not _acts_as_linear(layer)
    ]


def _acts_as_linear(layer: torch.nn.Linear) -> bool:
    weights = {name: weight.to("meta") for name, weight in layer.named_parameters()}
    inputs = torch.empty(2, 3, layer.in_features, dtype=layer.weight.dtype, device="meta")
    try:
        outputs = torch.func.functional_call(layer, weights, inputs)
    except (RuntimeError, TypeError, ValueError):
        return False
    return isinstance(outputs, torch.Tensor) and outputs.shape == (2, 3, layer.out_features)


def indexers(model: torch.nn.Module) -> list[str]:
    """Returns the layers that choose tokens for sparse attention. No gradient reaches them."""
    layers = (name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear))
    return [name for name in layers if ".indexer." in name]


def text_only_renames(model: PreTrainedModel, names: Iterable[str]) -> dict[str, str]:
    """Returns the patterns that turn a text-only class's tensor names into a wrapper's.

    AutoModelForCausalLM loads Qwen3.5 and others without their towers, so an adapter or checkpoint
    made that way says `model.layers` where the published class says `model.language_model.layers`.
    The result is empty if `names` are not of that kind.
    """
    backbone = name_of(model, model.get_input_embeddings()).rpartition(".")[0]
    if model.config.get_text_config() is model.config or backbone == "model":
        return {}
    children = "|".join(model.get_submodule(backbone)._modules)
    renames = {rf"^model\.(?=({children})(\.|$))": f"{backbone}."}
    if not any(renamed(name, renames) != name for name in names):
        return {}
    head = model.get_output_embeddings()
    return renames | ({r"^lm_head(?=\.|$)": name_of(model, head)} if head is not None else {})


def renamed(name: str, renames: dict[str, str]) -> str:
    """Applies the first pattern that matches."""
    for pattern, replacement in renames.items():
        if re.search(pattern, name):
            return re.sub(pattern, replacement, name)
    return name


def any_layer(name: str) -> str:
    """Returns a pattern that matches the name with any numbers in place of its layer's."""
    return r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in name.split("."))
