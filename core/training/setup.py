"""Making a job's learner from its plan: the model, the optimizer, the reference and the path."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from core.algorithms.base import Algorithm
from core.engine.batches import Examples, collate
from core.engine.choice import choose_path
from core.engine.fused_head import fall_back_if_triton_fails, tune_output_head
from core.engine.paths import StockPath
from core.engine.sharding import held_share, load_sharded
from core.engine.spreading import connect_devices
from core.engine.vision import keep_features_of_reference
from core.errors import TuneryError
from core.learner import Learner, LearnerSettings, OptimizerSettings, ReferencePolicy
from core.learner.reference import Weights, trained_weights
from core.models.dropout import disable_dropout
from core.models.loading import grow_embedding
from core.models.lora import load_adapter
from core.models.new_adapter import add_adapter
from core.models.parts import towers
from core.models.probe import Probe
from core.models.vision import vision_parameters
from core.protocol.tasks import Note, Reporter
from core.sizing.memory import CALIBRATIONS
from core.spec.objective import scores_sequences
from core.spec.plan import loads_second_model
from core.workspace.job import Job


def load_model(job: Job, checkpoint: Path | None, report: Reporter) -> Any:
    """Returns the model to train, on the job's devices: from the checkpoint, if there is one."""
    load = _with_adapter if job.spec.lora else _with_full_weights
    model = _on_ranks(job, lambda: load(job, checkpoint))
    if not job.spec.allows_dropout:
        disable_dropout(model)
    if job.spec.resources.strategy == "layers":
        connect_devices(model)
    if job.is_sharded:
        shares = job.ranks.gather([held_share(model)])
        message = f"The weights are sharded: no device holds over {max(shares):.0%} of them."
        report(Note(type="sharded", message=message, data={"shares": shares}))
    return model


def make_learner(job: Job, model: Any, algorithm: Algorithm[Any]) -> Learner:
    training, objective = job.spec.training, algorithm.settings
    assert training.micro_batch_tokens
    settings = LearnerSettings(
        device=torch.device("cuda:0" if job.device == "cuda" else "cpu"),
        dtype=job.plan.dtype,
        head=job.plan.start.head,
        denoiser=job.plan.diffusion,
        temperature=job.spec.sampling.temperature if job.spec.sampling else 1.0,
        router_loss=algorithm.router_loss,
        micro_batch_tokens=training.micro_batch_tokens,
        rows_together=objective.rows_together,
        activation_checkpointing=training.activation_checkpointing is True,
        activation_offloading=training.activation_offloading is True,
        reads_images=job.images is not None,
        ranks=job.ranks,
        is_sharded=job.is_sharded,
    )
    same_names = training.model_dump(include=set(OptimizerSettings.__dataclass_fields__))
    return Learner(model, OptimizerSettings(steps=job.plan.steps, **same_names), settings)


def reference_weights(job: Job, model: Any) -> Weights:
    """Returns a copy of the adapter as the job starts, if that is the reference policy.

    It is stored with the job, since a resumed job's model no longer has these values.
    """
    if job.spec.reference != "parent" or job.spec.lora is None:
        return {}
    return {name: p.detach().cpu().clone() for name, p in trained_weights(model).items()}


def make_reference(job: Job, learner: Learner, adapter_weights: Weights) -> ReferencePolicy | None:
    """Returns the reference policy, if the algorithm declares one."""
    if not job.spec.reference:
        return None
    if loads_second_model(job.spec, job.plan.start):
        second_model = _on_ranks(job, lambda: _second_model(job))
        if job.images:
            keep_features_of_reference(second_model, learner.model, job.ranks)
        return ReferencePolicy(learner, second_model=second_model)
    return ReferencePolicy(learner, adapter_weights=adapter_weights)


def choose_kernels(algorithm: Algorithm[Any], probe: Probe, report: Reporter) -> None:
    """Sets up the output head, and puts the learner on the fast path if that passes a probe."""
    job, learner, teacher = algorithm.job, algorithm.learner, algorithm.teacher
    pad_id, passes = job.tokenizer.pad_token_id, learner.passes

    ids, on_image = probe.sequences[0][0], probe.on_image

    def run(path: StockPath, examples: Examples) -> torch.Tensor:
        passes.path = path
        batch = passes.to_device(
            collate(examples, pad_id, on_image.read_image if on_image else None)
        )
        if scores_sequences(learner.settings.head):
            return learner.forward(batch).scores
        taught = [teacher.log_probs(batch)] if teacher else []
        return torch.cat([learner.forward(batch).log_probs, *taught], dim=1)

    tune_output_head(CALIBRATIONS[job.device].tile_vocabulary)
    if learner.settings.head == "tokens":
        plain_tile = CALIBRATIONS["cpu"].tile_vocabulary
        fall_back_if_triton_fails(learner.settings.device, plain_tile, report)
    # A reward model would take a last pad token for padding.
    ids = [token for token in ids if token != pad_id] or ids
    with_image = [on_image.as_example(learner.model)] if on_image else []
    passes.path = choose_path(job.plan, learner.model, ids, run, report, job.ranks.any, with_image)


def gathered_dtype(job: Job) -> torch.dtype | None:
    """Returns the precision in which sharded weights are gathered, if it is not their own.

    Full weights stay in float32 on their ranks. Gathering them in 16 bits halves the traffic and
    the gathered copies. Under LoRA they are already stored in the job's precision.
    """
    if job.spec.lora or job.plan.dtype == "float32":
        return None
    return getattr(torch, job.plan.dtype)


def _on_ranks(job: Job, load: Callable[[], Any]) -> Any:
    if not job.is_sharded:
        return load()
    dtype, reads_images = gathered_dtype(job), job.images is not None
    return load_sharded(load, job.ranks, job.device, dtype, reads_images=reads_images)


def _with_full_weights(job: Job, checkpoint: Path | None) -> Any:
    # The weights are held in float32, since 16 bits would round most updates away.
    saved = job.own(checkpoint) if checkpoint else None
    model = job.load(saved, dtype="float32", device=job.placement)
    grow_embedding(model, job.plan.vocabulary.embedding_rows)
    # An older plan counts the vision and audio towers as trained, and its optimizer holds them.
    if job.plan.trainable_parameters < job.plan.parameters:
        for name in towers(model):
            model.get_submodule(name).requires_grad_(False)
    for weight in vision_parameters(model) if job.spec.training.train_vision_tower else []:
        weight.requires_grad_(True)
    return model


def _with_adapter(job: Job, checkpoint: Path | None) -> Any:
    assert job.spec.lora
    vocabulary, trains_tower = job.plan.vocabulary, job.spec.training.train_vision_tower
    model = job.load(device=job.placement)
    grow_embedding(model, vocabulary.embedding_rows)
    if checkpoint or job.plan.start.adapter_use == "train":
        model = load_adapter(model, checkpoint or job.start_adapter(), trainable=True)
    else:
        token_ids = vocabulary.trained_token_ids
        model = add_adapter(model, job.spec.lora, token_ids, on_vision_tower=trains_tower)
    if job.images and not trains_tower:  # A parent's adapter, or `lora.bias`, may reach into it.
        for weight in vision_parameters(model):
            weight.requires_grad_(False)
    trained = trained_weights(model)
    if not trained:
        raise TuneryError("No parameter would train. Check lora.targets.", code="nothing_trained")
    for parameter in trained.values():
        parameter.data = parameter.data.float()
    return model


def _second_model(job: Job) -> Any:
    source = job.plan.start.origin if job.spec.reference == "base" else job.base
    # It has the policy's own precision, so that the two start equal.
    dtype = job.plan.dtype if job.spec.lora else "float32"
    model = job.load(source, dtype=dtype, device=job.placement).eval().requires_grad_(False)
    grow_embedding(model, job.plan.vocabulary.embedding_rows)
    return model
