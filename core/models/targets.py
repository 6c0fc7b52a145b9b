"""Choosing what a new LoRA adapter touches, by the same rules on every model family."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from core.errors import TuneryError, unsupported
from core.fixes import propose
from core.models import parts
from core.models.modules import check_names, names_expert, weighted_modules
from core.models.parts import is_named, is_separate_expert
from core.models.vision import vision_modules
from core.spec.weights import LoraSpec


@dataclass(frozen=True)
class Targets:
    """The full names of what an adapter trains, and the rank that routed experts get."""

    modules: list[str]
    fused_experts: list[str]
    expert_rank: int


def choose_targets(model: PreTrainedModel, lora: LoraSpec) -> Targets:
    kinds, fused = weighted_modules(model), list(parts.fused_experts(model))
    separate = [name for name in kinds if kinds[name] == "linear" and is_separate_expert(name)]
    if lora.targets == "all-linear":
        left_out = never_adapted(model)
        modules = [name for name in kinds if kinds[name] == "linear" and name not in left_out]
        experts = [*fused, *separate]
    else:
        # The head cannot be a target: TRL's loss reads its weight directly, so an adapter there
        # would never train.
        others = [n for n in lora.targets if not any(names_expert(each, n) for each in fused)]
        check_names(model, others, {"linear", "embedding"}, "lora.targets")
        adaptable = [name for name in kinds if kinds[name] in ("linear", "embedding")]
        modules = [full for full in adaptable if any(is_named(full, n) for n in lora.targets)]
        experts = [full for full in fused if any(names_expert(full, n) for n in lora.targets)]
        experts += filter(is_separate_expert, modules)
        if not experts and lora.experts != "auto":
            experts = [*fused, *separate]
    rank = _expert_rank(model, lora, experts, are_fused=bool(fused))
    modules = [name for name in modules if not is_separate_expert(name)]
    chosen = set(experts if rank else [])
    targets = Targets(
        modules + [name for name in separate if name in chosen],
        [name for name in fused if name in chosen],
        rank,
    )
    if not targets.modules and not targets.fused_experts:
        raise _nothing_to_adapt(lora, bool(experts))
    return targets


def never_adapted(model: PreTrainedModel) -> dict[str, str]:
    """Returns what `all-linear` leaves out besides the output head, each with the reason."""
    return (
        dict.fromkeys(parts.unusual_layers(model), "it is not a plain linear layer")
        | dict.fromkeys(parts.routers(model), "it routes tokens to experts")
        | dict.fromkeys(parts.indexers(model), "it only chooses tokens to attend to")
        | dict.fromkeys(parts.state_space_layers(model), "Mamba's kernel would skip an adapter")
        | dict.fromkeys(parts.towers(model), "text does not pass through it")
        | dict.fromkeys(vision_modules(model), "the vision tower is frozen")
    )


def rules_out_fused_experts(lora: LoraSpec) -> str | None:
    """Returns the field of `lora`, if any, that peft cannot apply to stacked experts."""
    return "dora" if lora.dora else "dropout" if lora.dropout else None


def _expert_rank(
    model: PreTrainedModel, lora: LoraSpec, experts: list[str], *, are_fused: bool
) -> int:
    if not experts:
        if lora.experts not in ("auto", 0):
            raise unsupported("lora.experts", "This model has no routed experts. Leave this out.")
        return 0
    obstacle = rules_out_fused_experts(lora) if are_fused else None
    if lora.experts == "auto":
        # Summed over the experts that a token uses, the rank then equals a dense layer's.
        return 0 if obstacle else max(lora.r // parts.active_experts(model), 1)
    if lora.experts and obstacle:
        raise _refusal_of(obstacle)
    return lora.experts


def _refusal_of(field: str) -> TuneryError:
    return unsupported(
        f"lora.{field}",
        (
            f"peft cannot apply lora.{field} to this model's experts, whose matrices are "
            f"stacked in one tensor. Leave lora.{field} out, or adapt other layers only, "
            "with " + propose("lora.experts", 0) + "."
        ),
    )


def _nothing_to_adapt(lora: LoraSpec, names_experts: bool) -> TuneryError:
    if names_experts and lora.experts == "auto" and (obstacle := rules_out_fused_experts(lora)):
        return _refusal_of(obstacle)
    if names_experts:
        problem = "names only experts, which lora.experts leaves frozen. Change one of the two."
    else:
        problem = (
            "finds no linear layer in this model. Train all weights with "
            + propose("lora", None)
            + "."
        )
    return unsupported("lora.targets", "lora.targets " + problem)
