"""Loading one of the models that a report compares: whole, or not at all."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import set_seed

from core.export.check import fits_one_card
from core.models import sources
from core.models.integrity import check_adapter_files
from core.models.loading import SPREAD, grow_embedding
from core.models.lora import load_adapter
from core.models.provenance import Provenance
from core.sizing.peak import release_heap
from core.spec.plan import ModelRef
from core.workspace.job import Job

Found = TypeVar("Found")


def result_of(job: Job, weights: Path) -> ModelRef:
    """`weights` is the checkpoint that the job's exports are made from."""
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


def placement(job: Job) -> str:
    """One device, unless the model is too large for any of the job's cards."""
    return job.device if job.fits_one_device or fits_one_card(job.plan, job.device) else SPREAD


def with_model(contender: ModelRef, job: Job, device: str, use: Callable[[Any], Found]) -> Found:
    """The model lives only for the call, so that the next one does not load beside it."""
    dtype = getattr(torch, job.plan.dtype)
    try:
        with torch.no_grad(), torch.autocast(job.device, dtype, enabled=dtype != torch.float32):
            return use(load(contender, job, device))
    finally:
        free_memory()


def free_memory() -> None:
    gc.collect()  # a model is full of cycles
    torch.cuda.empty_cache()
    release_heap("cpu")  # or the next model would load beside what the answers' cache has left


def load(contender: ModelRef, job: Job, device: str) -> Any:
    set_seed(job.spec.training.seed)  # a new reward head starts as it did in training
    with torch.autocast(job.device, enabled=False):
        model = job.load(
            contender.base,
            device=device,
            quantization=contender.quantization,
            config_overrides=contender.config_overrides,
        )
        grow_embedding(model, job.plan.vocabulary.embedding_rows)
        if contender.adapter:
            folder = sources.with_weights(contender.adapter)
            check_adapter_files(folder)
            model = load_adapter(model, folder, trainable=False)
    return model.eval()
