"""Reloading an export from its files alone, and comparing it with the trained model."""

from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from peft import load_peft_weights

from core.errors import TuneryError
from core.export.layout_check import layout_faults
from core.models import sources
from core.models.config import load_tokenizer, own_stop_ids
from core.models.loading import load_base
from core.models.lora import fitted_config, load_adapter
from core.models.probe import Probe, mean_kl
from core.models.provenance import Provenance
from core.sizing.memory import CALIBRATIONS, SHARE_OF_BOX
from core.spec.job import Export
from core.spec.plan import ModelSource, Plan
from core.spec.report import ExportCheck
from core.spec.weights import DTYPE_BYTES
from core.workspace.evidence import Evidence, digest

SHARE_OF_START = 0.05
TIMES_ROUNDING = 4
FLOOR = 1e-9


def check_export(
    name: Export, folder: Path, plan: Plan, start: Evidence, trained: Evidence, device: str
) -> ExportCheck:
    was_divided = plan.spec.resources.strategy in ("sharded", "layers")
    if (name == "merged" or was_divided) and not fits_one_card(plan, device):
        device = "cpu"
    with TemporaryDirectory(prefix="offloaded-", dir=folder.parent) as scratch:
        is_offloaded = name == "merged" and device == "cpu" and not _fits_the_box(plan)
        model = _reload(name, folder, plan, device, Path(scratch) if is_offloaded else None)
        if not is_offloaded:
            _check_placement(name, model, torch.empty(0, device=device).device)
        _check_tokenizer(name, folder, plan, model)
        kl_export = mean_kl(trained.log_probs, Probe(trained.probe).log_probs(model))
    kl_start = mean_kl(trained.log_probs, start.log_probs)
    threshold = SHARE_OF_START * kl_start + TIMES_ROUNDING * trained.kl_rounding + FLOOR
    if not kl_export <= threshold:
        raise _failed(
            name,
            f"is {kl_export:.3g} nats from the trained model, and at most {threshold:.3g} passes "
            f"(the starting model is at {kl_start:.3g})",
        )
    if (
        name == "adapter"
        and digest(load_peft_weights(str(folder), "cpu")) != trained.adapter_sha256
    ):
        raise _failed(name, "does not hold the trained tensors")
    return ExportCheck(
        artifact=name,
        device=str(model.device),
        kl_export=kl_export,
        kl_start=kl_start,
        kl_rounding=trained.kl_rounding,
        threshold=threshold,
        conclusive=kl_start > threshold,
    )


def check_layout(base: ModelSource, folder: Path, plan: Plan) -> None:
    """Checks that a merged model is its base, as published, in all but what the job changed."""
    for fault in layout_faults(base, folder, plan):
        raise _failed("merged", fault)


def fits_one_card(plan: Plan, device: str) -> bool:
    """Whether the unquantised model fits the memory that the job has reserved on one card.

    A model that trained in 4 bits, or on several cards, may not. What else is free on the card
    may be promised to another job or to chat.
    """
    needed = plan.parameters * max(DTYPE_BYTES[plan.export_dtype], DTYPE_BYTES[plan.dtype])
    if device == "cpu":
        return True
    reserved = plan.memory_bytes - CALIBRATIONS["cuda"].process_bytes
    return needed < reserved and 1.2 * needed < torch.cuda.mem_get_info()[0]


def _fits_the_box(plan: Plan) -> bool:
    needed = plan.parameters * DTYPE_BYTES[plan.export_dtype]
    return plan.device.kind == "cpu" or needed < SHARE_OF_BOX * psutil.virtual_memory().total


def _reload(name: Export, folder: Path, plan: Plan, device: str, offload_to: Path | None) -> Any:
    attention = "eager" if plan.attention == "eager" else "sdpa"
    options: dict[str, Any] = {"device": device, "attention": attention, "head": plan.start.head}
    if name == "merged":
        source = sources.local(folder, remote_code=plan.start.base.remote_code)
        return load_base(source, dtype=plan.export_dtype, offload_to=offload_to, **options)
    record = Provenance.read(folder)
    assert record and record.base
    base = load_base(
        record.base,
        dtype=plan.dtype,
        quantization=record.quantization,
        config_overrides=record.config_overrides,
        pad_id=load_tokenizer(
            sources.local(folder, remote_code=record.base.remote_code)
        ).pad_token_id
        if plan.start.head == "score"
        else None,
        **options,
    )
    *_, renames = fitted_config(base, folder)
    if renames:
        raise _failed(name, f"names tensors that {type(base).__name__} does not have")
    return load_adapter(base, folder, trainable=False)


def _check_placement(name: Export, model: torch.nn.Module, device: torch.device) -> None:
    for tensor_name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor.device != device:
            raise _failed(name, f"has {tensor_name} on {tensor.device}, not on {device}")


def _check_tokenizer(name: Export, folder: Path, plan: Plan, model: Any) -> None:
    source = sources.local(folder, remote_code=plan.start.tokenizer.remote_code)
    tokenizer = load_tokenizer(source)
    terminator = tokenizer.convert_tokens_to_ids(plan.vocabulary.terminator)
    if not tokenizer.chat_template:
        raise _failed(name, "has no chat template")
    if terminator != plan.vocabulary.stop_ids[0]:
        raise _failed(name, f"gives {plan.vocabulary.terminator} another id than training did")
    if plan.start.head == "score":
        if model.config.get_text_config().pad_token_id != tokenizer.pad_token_id:
            raise _failed(name, "would score a padded row at its padding")
    elif terminator not in own_stop_ids([source], model.config):
        raise _failed(name, f"does not stop on {plan.vocabulary.terminator}")


def _failed(name: Export, problem: str) -> TuneryError:
    return TuneryError(
        f"The `{name}` export failed its check: reloaded, it {problem}. It is not published. The "
        "trained weights are safe in the job's checkpoints.",
        code="export_check_failed",
    )
