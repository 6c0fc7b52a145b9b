"""Loads the models that a report compares, one at a time."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import set_seed

from core.models import sources
from core.models.integrity import check_adapter_files
from core.models.loading import SPREAD, grow_embedding
from core.models.lora import load_adapter
from core.models.provenance import Provenance
from core.sizing.memory import CALIBRATIONS
from core.sizing.peak import release_heap
from core.spec.plan import ModelRef, Plan
from core.spec.weights import DTYPE_BYTES
from core.workspace.job import Job

Found = TypeVar("Found")


def result_of(job: Job, weights: Path) -> ModelRef:
    """Returns the job's trained model. `weights` is the checkpoint that it exports."""
    record = Provenance.read(weights)
    assert record
    name = f"{job.id}, step {record.step}"
    if not sources.is_adapter(weights):
        return ModelRef(name=name, base=job.own(weights))
    return ModelRef(
        name=name,
        base=job.base,
        adapter=sources.local(weights),
        quantization=job.spec.quantization,
        config_overrides=job.plan.start.config_overrides,
    )


def fits_unquantized(plan: Plan, device: str) -> bool:
    """Returns whether the unquantised model fits in what the job has reserved on one device.

    A model that trained in 4 bits, or on several devices, may not. What else is free there
    may be promised to another job or to chat.
    """
    needed = plan.parameters * max(DTYPE_BYTES[plan.export_dtype], DTYPE_BYTES[plan.dtype])
    if device == "cpu":
        return True
    reserved = plan.memory_bytes - CALIBRATIONS["cuda"].process_bytes
    return needed < reserved and 1.2 * needed < torch.cuda.mem_get_info()[0]


def placement(job: Job) -> str:
    """Returns where to load a model: one device, or all of them if it is too large for one."""
    return job.device if job.fits_one_device or fits_unquantized(job.plan, job.device) else SPREAD


def with_model(ref: ModelRef, job: Job, device: str, use: Callable[[Any], Found]) -> Found:
    """Loads a model, calls `use` with it and frees it, so that the next has its memory."""
    dtype = getattr(torch, job.plan.dtype)
    try:
        with torch.no_grad(), torch.autocast(job.device, dtype, enabled=dtype != torch.float32):
            return use(load(ref, job, device))
    finally:
        free_memory()


def free_memory() -> None:
    gc.collect()  # A model has reference cycles.
    torch.cuda.empty_cache()
    release_heap("cpu")  # The sampler's cache leaves freed memory in the heap.


def load(ref: ModelRef, job: Job, device: str) -> Any:
    set_seed(job.spec.training.seed)  # a new reward head starts as it did in training
    with torch.autocast(job.device, enabled=False):
        model = job.load(
            ref.base,
            device=device,
            quantization=ref.quantization,
            config_overrides=ref.config_overrides,
        )
        grow_embedding(model, job.plan.vocabulary.embedding_rows)
    return with_adapter(model, ref, job)


def with_adapter(base: Any, ref: ModelRef, job: Job) -> Any:
    """Puts the adapter of `ref`, if it has one, on its loaded base. That changes the base."""
    if ref.adapter is None:
        return base.eval()
    folder = sources.with_weights(ref.adapter)
    check_adapter_files(folder)
    with torch.autocast(job.device, enabled=False):
        return load_adapter(base, folder, trainable=False).eval()
