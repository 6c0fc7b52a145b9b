"""Plans a job's memory: what it must hold, and the fastest settings with which that fits."""

from core.data.prepare import PreparedData
from core.planning.draft import Draft
from core.planning.frozen_models import find_frozen_models, weight_bytes
from core.planning.teacher import teacher_bytes
from core.planning.vision import plan_tower
from core.sizing import precision
from core.sizing.fitting import check_host_fits, fit, on_fast_path, warn_of_estimate
from core.sizing.memory import Adapter, Load
from core.sizing.shape import Shape
from core.spec.plan import FrozenModel, loads_second_model
from core.spec.resources import Strategy


def describe_load(
    draft: Draft, adapter: Adapter | None, data: PreparedData, frozen: list[FrozenModel]
) -> Load:
    """Returns what the job would hold if each batch ran in one pass, with no saving of memory."""
    spec, device = draft.spec, draft.device
    assert spec.dtype != "auto" and spec.attention != "auto"
    group_size = spec.sampling.group_size if spec.sampling and spec.trains else 0
    sampled = group_size * spec.training.batch_size
    if spec.objective and spec.objective.sampled_tokens and not spec.sampling:
        sampled = spec.training.batch_size  # one completion for each prompt
    if spec.best_needs_completions:  # `plan_evaluation` samples more at once if there is room.
        sampled = sampled or 1
        frozen = [*frozen, *find_frozen_models(spec, draft.task, "report")]
    load = Load(
        kind=device.kind,
        dtype=spec.dtype,
        attention=spec.attention,
        quantization=spec.quantization,
        adapter=adapter,
        optimizer=spec.training.optimizer,
        checkpointing=False,
        has_flash_kernel=device.capability >= precision.AMPERE and spec.dtype != "float32",
        tokens=data.padded_batch_tokens,
        batch_tokens=data.padded_batch_tokens,
        longest=data.longest_sequence,
        rows_together=spec.objective.rows_together if spec.objective else 1,
        maskable_share=data.maskable_share,
        reference=(
            "model" if loads_second_model(spec, draft.start) else spec.reference and "adapter"
        ),
        reward_model_bytes=weight_bytes(frozen, spec.dtype) + teacher_bytes(draft, frozen, data),
        sampled_at_once=sampled,
        kept_tokens=data.longest_sequence + spec.max_new_tokens if spec.environment else 0,
        tower=plan_tower(draft, data.summary.images),
        devices=spec.resources.devices,
    )
    return on_fast_path(load, data.sharing) if spec.trains and spec.training.fast_path else load


def fit_to_device(draft: Draft, shape: Shape, load: Load, strategies: list[Strategy]) -> Load:
    """Returns the fastest load that fits, and records its strategy in the spec."""
    spec, training = draft.spec, draft.spec.training
    if not spec.makes_model:  # It keeps no activations, and checkpointing is the nearest to that.
        training = training.model_copy(update={"activation_checkpointing": True})
    load = fit(shape, load, training, draft.device, strategies)
    spec.resources = spec.resources.model_copy(update={"strategy": load.strategy})
    check_host_fits(spec, shape, draft.device)
    warn_of_estimate(shape, load, draft.device, draft.note)
    return load
