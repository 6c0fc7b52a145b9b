"""Measurements from the training process, against which a fresh process checks the exports."""

import hashlib
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import torch
from peft import get_peft_model_state_dict

from core.folders import flush, publish
from core.models.probe import Probe, mean_kl, rounding_noise
from core.spec.plan import Plan
from core.spec.weights import EightBit

# LLM.int8 also rounds activations, to 127 steps of each row's largest value. A merged model does
# not, so the check allows for that.
_INT8_EPSILON = 2**-6
PROMPT_POSITIONS = 32
_NESTED = ("on_image", "on_prompt")


@dataclass
class Evidence:
    """A model's outputs on the probe, with what else the export check needs to know about it."""

    probe: list[tuple[list[int], list[int]]]
    log_probs: torch.Tensor
    kl_rounding: float = 0.0
    adapter_sha256: str | None = None
    weights: dict[str, torch.Tensor] = field(default_factory=dict)  # for the reference policy
    image_inputs: dict[str, torch.Tensor] = field(default_factory=dict)  # of the probe, if any
    on_image: "Evidence | None" = None  # the same, for the probe with an image
    on_prompt: "Evidence | None" = None  # for a GGUF export, the same inside the probe's prompt

    def save(self, path: Path) -> None:
        staged = path.with_suffix(f".{os.getpid()}.partial")
        with staged.open("wb") as file:
            torch.save(self._as_stored(), file)
        flush(staged)
        publish(staged, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls._from_stored(torch.load(path, weights_only=True))

    def _as_stored(self) -> dict[str, Any]:
        stored = {each.name: getattr(self, each.name) for each in fields(self)}
        return stored | {name: stored[name] and stored[name]._as_stored() for name in _NESTED}

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> Self:
        """Skips the fields that only earlier versions stored."""
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        nested = {name: cls._from_stored(known[name]) for name in _NESTED if known.get(name)}
        known.update(nested)
        return cls(**known)


def observe(model: Any, probe: Probe, plan: Plan, *, with_rounding: bool) -> Evidence:
    """Measures the model on the probe, under autocast as in training.

    `with_rounding` also measures how far rounding alone moves its outputs.
    """
    evidence = _measure(model, probe, plan, with_rounding)
    if probe.on_image:
        evidence.on_image = _measure(model, probe.on_image, plan, with_rounding)
    if "gguf" in (plan.spec.exports or []):
        evidence.on_prompt = _measure(model, _inside_prompt(probe), plan, with_rounding)
    return evidence


def _inside_prompt(probe: Probe) -> Probe:
    """Returns a probe of the positions that lead up to the first probed one.

    A fine-tuned model can be so sure of its completions that a faulty conversion writes them too.
    It is never so sure of a prompt.
    """
    ids, positions = probe.sequences[0]
    end = positions[0] + 1
    return Probe([(ids[: end + 1], list(range(max(end - PROMPT_POSITIONS, 0), end)))])


def _measure(model: Any, probe: Probe, plan: Plan, with_rounding: bool) -> Evidence:
    dtype = getattr(torch, plan.dtype)
    with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
        evidence = Evidence(probe.sequences, probe.log_probs(model))
        if with_rounding:
            with rounding_noise(model, _coarsest_epsilon(plan)):
                evidence.kl_rounding = mean_kl(evidence.log_probs, probe.log_probs(model))
    evidence.image_inputs = probe.image_inputs
    return evidence


def observe_trained(model: Any, probe: Probe, plan: Plan) -> Evidence:
    """Measures the trained model, with its rounding noise and its adapter's digest."""
    evidence = observe(model, probe, plan, with_rounding=True)
    if plan.spec.lora:
        tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
        evidence.adapter_sha256 = digest(tensors)
    return evidence


def digest(tensors: dict[str, torch.Tensor]) -> str:
    """Returns a SHA-256 of the LoRA tensors, which tells even barely trained adapters apart."""
    sha256 = hashlib.sha256()
    for name in sorted(name for name in tensors if "lora_" in name):
        sha256.update(tensors[name].detach().float().cpu().contiguous().numpy().data)
    return sha256.hexdigest()


def _coarsest_epsilon(plan: Plan) -> float:
    epsilon = max(torch.finfo(getattr(torch, name)).eps for name in (plan.dtype, plan.export_dtype))
    quantization = plan.spec.quantization or plan.start.adapter_quantization
    return max(epsilon, _INT8_EPSILON) if isinstance(quantization, EightBit) else epsilon
