"""Compares a reloaded export with the trained model. Every format's check uses these functions."""

from itertools import chain
from typing import Any

import torch

from core.errors import TuneryError
from core.export.images import processor_fault
from core.export.survival import survived
from core.models.config import load_tokenizer, own_stop_ids
from core.models.labels import label_names
from core.models.probe import Probe, mean_kl
from core.spec.job import Export
from core.spec.objective import scores_sequences
from core.spec.plan import ModelSource, Plan
from core.spec.report import ExportCheck
from core.workspace.evidence import Evidence

SHARE_OF_START = 0.05
TIMES_ROUNDING = 4
FLOOR = 1e-9


def compare(
    name: Export, log_probs: torch.Tensor, device: str, start: Evidence, trained: Evidence
) -> ExportCheck:
    """Checks an export by its log-probabilities on `trained.probe`, whichever program ran it.

    Its KL from the trained model must stay within a small share of the starting model's, plus an
    allowance for rounding. Raises if it does not.
    """
    kl_export = mean_kl(trained.log_probs, log_probs)
    kl_start = mean_kl(trained.log_probs, start.log_probs)
    threshold = SHARE_OF_START * kl_start + TIMES_ROUNDING * trained.kl_rounding + FLOOR
    if not kl_export <= threshold:
        raise failed(
            name,
            f"is {kl_export:.3g} nats from the trained model, and at most {threshold:.3g} passes "
            f"(the starting model is at {kl_start:.3g})",
        )
    return measured(name, device, kl_export, kl_start, trained, threshold)


def measured(
    name: Export,
    device: str,
    kl_export: float,
    kl_start: float,
    trained: Evidence,
    threshold: float,
) -> ExportCheck:
    """Returns the record of an export that has passed."""
    return ExportCheck(
        artifact=name,
        device=device,
        kl_export=kl_export,
        kl_start=kl_start,
        kl_rounding=trained.kl_rounding,
        threshold=threshold,
        conclusive=kl_start > threshold,
        survived=survived(kl_export, kl_start),
    )


def check_model(
    name: Export, export: ModelSource, plan: Plan, model: Any, start: Evidence, trained: Evidence
) -> ExportCheck:
    """Checks the tokenizer and the outputs of an export that transformers has loaded."""
    _check_tokenizer(name, export, plan, model)
    if plan.start.head == "labels":
        named = model.config.id2label
        if [named[number] for number in sorted(named)] != label_names(plan.start):
            raise failed(name, "does not have the names of the job's labels")
    log_probs = Probe(trained.probe).log_probs(model)
    result = compare(name, log_probs, str(model.device), start, trained)
    if fault := processor_fault(export, plan, model.config):
        raise failed(name, fault)
    if start.on_image and (seen := trained.on_image):
        log_probs = Probe(seen.probe, seen.image_inputs).log_probs(model)
        with_image = compare(name, log_probs, result.device, start.on_image, seen)
        result.kl_with_image = with_image.kl_export
        result.conclusive |= with_image.conclusive
    return result


def loading_options(plan: Plan, device: str) -> dict[str, Any]:
    """Returns the options with which a user would load an export: no special attention kernel."""
    attention = "eager" if plan.attention == "eager" else "sdpa"
    return {"device": device, "attention": attention, "head": plan.start.head}


def check_placement(name: Export, model: torch.nn.Module, kind: str) -> None:
    device = torch.empty(0, device=kind).device
    for tensor_name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor.device != device:
            raise failed(name, f"has {tensor_name} on {tensor.device}, not on {device}")


def _check_tokenizer(name: Export, export: ModelSource, plan: Plan, model: Any) -> None:
    source = export.model_copy(update={"remote_code": plan.start.tokenizer.remote_code})
    tokenizer = load_tokenizer(source)
    end_of_turn = tokenizer.convert_tokens_to_ids(plan.vocabulary.terminator)
    if not tokenizer.chat_template:
        raise failed(name, "has no chat template")
    if end_of_turn != plan.vocabulary.stop_ids[0]:
        raise failed(name, f"gives {plan.vocabulary.terminator} another id than training did")
    if scores_sequences(plan.start.head):
        if model.config.get_text_config().pad_token_id != tokenizer.pad_token_id:
            raise failed(name, "would score a padded row at its padding")
    elif end_of_turn not in own_stop_ids([source], model.config):
        raise failed(name, f"does not stop on {plan.vocabulary.terminator}")


def failed(name: Export, problem: str) -> TuneryError:
    return TuneryError(
        f"The `{name}` export failed its check: reloaded, it {problem}. It is not published. The "
        "trained weights are safe in the job's checkpoints.",
        code="export_check_failed",
    )
