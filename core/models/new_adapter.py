"""Putting a new LoRA adapter on a model, as a spec describes it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from core.errors import TuneryError, unsupported
from core.fixes import propose
from core.models.families import is_encoder
from core.models.heads import PEFT_TASKS, head_of, is_multimodal, score_modules
from core.models.loading import is_tied
from core.models.modules import check_names, names_tower, weighted_modules
from core.models.parts import (
    any_layer,
    fused_experts,
    is_inside,
    is_named,
    is_separate_expert,
)
from core.models.targets import Targets, choose_targets
from core.models.vision import vision_linear_layers
from core.spec.weights import LoraSpec


def check_lora(model: PreTrainedModel, lora: LoraSpec) -> None:
    choose_targets(model, lora)
    kinds: Any = {"linear", "embedding", "head", "other"}
    check_names(model, lora.modules_to_save, kinds, "lora.modules_to_save")
    if is_encoder(model.config) and is_tied(model):
        _check_ends_spared(model, lora)


def _check_ends_spared(model: PreTrainedModel, lora: LoraSpec) -> None:
    """Refuses LoRA settings that would train an encoder's tied embedding or head. peft keeps the
    two tied only under the module names that decoders use.
    """
    ends = _embedding_and_head(model)
    holders = [name for name in weighted_modules(model) if any(is_inside(e, [name]) for e in ends)]
    targets = [] if lora.targets == "all-linear" else lora.targets
    for field, names in (("targets", targets), ("modules_to_save", lora.modules_to_save)):
        if named := [name for name in names if any(is_named(full, name) for full in holders)]:
            raise unsupported(
                f"lora.{field}",
                (
                    f"An adapter cannot train '{named[0]}', since an encoder's embedding is also "
                    "its output head. Leave it out, or train all weights with "
                    + propose("lora", None)
                    + "."
                ),
            )


def add_adapter(
    model: PreTrainedModel, lora: LoraSpec, token_ids: list[int], *, on_vision_tower: bool = False
) -> PeftModel:
    """Returns the model with a new adapter. The embedding's rows for `token_ids` train too."""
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
    targets = choose_targets(model, lora)
    in_tower = vision_linear_layers(model) if on_vision_tower else []
    config = LoraConfig(
        task_type=PEFT_TASKS[head_of(model)],
        r=lora.r,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        lora_dropout=lora.dropout,
        bias=lora.bias,
        target_modules=_for_peft(model, targets.modules + in_tower),
        target_parameters=targets.fused_experts or None,
        **_expert_patterns(targets, lora),
        modules_to_save=outside_towers(model, saved) or None,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=dict.fromkeys(by_rows, token_ids) or None,
        ensure_weight_tying=tied and bool(whole),
    )
    try:
        with keeping_full_names(model, config):
            return get_peft_model(model, config)
    except (ValueError, AttributeError) as error:
        problem = f"peft cannot adapt these layers ({str(error)[:300]}). Name others."
        raise unsupported("lora.targets", problem) from error


def _for_peft(model: PreTrainedModel, modules: list[str]) -> list[str]:
    """Returns the target modules' short names if those are unambiguous, or else full names.

    Most tools write short names.
    """
    last = {name.rpartition(".")[2] for name in modules}
    matched = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in last]
    return sorted(last) if matched == modules and not _needs_full_names(model) else modules


def _needs_full_names(model: PreTrainedModel) -> bool:
    """Whether short target names would go wrong when the adapter is loaded again.

    peft takes `down_proj` to mean the stacked experts' too. And on a multimodal model's text-only
    class it would match the layers, find none of their tensors, and only warn.
    """
    return is_multimodal(model.config) or bool(fused_experts(model))


@contextmanager
def keeping_full_names(model: PreTrainedModel, config: LoraConfig) -> Iterator[None]:
    """Stops peft from shortening a long list of targets that has to stay as it is."""
    given = copy.copy(config.target_modules)
    is_kept = _needs_full_names(model) and not isinstance(given, str)
    yield
    if is_kept and all("." in name for name in given or []):
        config.target_modules = given


def _expert_patterns(targets: Targets, lora: LoraSpec) -> dict[str, dict[str, Any]]:
    """Gives the experts their own rank, and an alpha that leaves the update's scale as it is."""
    names = [*targets.fused_experts, *filter(is_separate_expert, targets.modules)]
    if targets.expert_rank == lora.r:
        return {}
    patterns = set(map(any_layer, names))
    alpha = lora.alpha * (targets.expert_rank / lora.r) ** (0.5 if lora.rslora else 1)
    return {
        "rank_pattern": dict.fromkeys(sorted(patterns), targets.expert_rank),
        "alpha_pattern": dict.fromkeys(sorted(patterns), alpha),
    }


def outside_towers(model: PreTrainedModel, names: list[str]) -> list[str]:
    """Replaces each name that peft would also match in a tower with the full names outside it."""
    own, found = weighted_modules(model), []
    for name in names:
        is_shared = names_tower(model, name)
        found += [full for full in own if is_named(full, name)] if is_shared else [name]
    return found


def _embedding_and_head(model: PreTrainedModel) -> list[str]:
    names = {model.get_submodule(name): name for name in weighted_modules(model)}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [names[end] for end in ends if end is not None]
