"""The first step of a plan: find the model and the device, and resolve the spec's settings."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from core.data.images.encoding import ImageEncoder
from core.export.formats import choose_exports
from core.models import sources
from core.models.config import check_same_weights, load_config, skeleton
from core.models.labels import LABEL_FIELDS
from core.models.loading import grow_embedding
from core.models.lora import adapter_head, outline_adapter
from core.models.tokenizer import starting_tokenizer
from core.planning import placement, schedule
from core.planning.adapter import check_adapter, check_dropout, settle_quantization
from core.planning.data_settings import with_inherited_data
from core.planning.evaluate_job import with_objective
from core.planning.images import image_encoder
from core.planning.inheritance import StartingWeights
from core.planning.lineage import resolve_lineage
from core.protocol.tasks import PendingParent, PlanTask
from core.sizing import precision
from core.spec.hardware import Device
from core.spec.job import JobSpec
from core.spec.plan import Start


@dataclass(frozen=True)
class Draft:
    """What the later steps of a plan share. They go on filling in `spec`."""

    task: PlanTask
    spec: JobSpec
    device: Device
    start: Start
    model: PreTrainedModel  # a skeleton, which has shapes but no weights
    tokenizer: PreTrainedTokenizerBase
    note: Callable[[str], None]  # adds a warning to the plan
    images: ImageEncoder
    starts_as_classifier: bool = False


def start_draft(task: PlanTask, note: Callable[[str], None]) -> Draft:
    """Resolves everything that does not depend on the training data."""
    spec = JobSpec.model_validate(task.spec)
    device = placement.best_device(spec, task.devices)
    lineage = resolve_lineage(spec, task, note)
    model = _starting_skeleton(lineage.start, task)
    spec = with_inherited_data(spec, task, note)
    spec = with_objective(spec, lineage.start.head, task)
    tokenizer = starting_tokenizer(lineage.start)
    spec = _resolve_settings(spec, lineage, model, tokenizer, device, note)
    check_adapter(spec, lineage.start, model, device)
    images = image_encoder(spec, task, lineage.start, model, tokenizer)
    return Draft(
        task, spec, device, lineage.start, model, tokenizer, note, images, lineage.is_classifier
    )


def _starting_skeleton(start: Start, task: PlanTask) -> PreTrainedModel:
    """Returns the base's skeleton, with an embedding as large as the parent's."""
    model = skeleton(start.base, load_config(start.base, start.config_overrides), start.head)
    if start.config_overrides:
        labels = {name: v for name, v in start.config_overrides.items() if name in LABEL_FIELDS}
        check_same_weights(skeleton(start.base, load_config(start.base, labels), start.head), model)
    if start.adapter:
        folder = sources.with_weights(start.adapter)
        config = load_config(start.base, start.config_overrides)
        bare = skeleton(start.base, config, adapter_head(folder, start.base))
        grow_embedding(model, outline_adapter(bare, folder).config.get_text_config().vocab_size)
    if isinstance(task.parent, PendingParent):
        grow_embedding(model, task.parent.plan.vocabulary.embedding_rows)
    return model


def _resolve_settings(
    spec: JobSpec,
    lineage: StartingWeights,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    device: Device,
    note: Callable[[str], None],
) -> JobSpec:
    """Returns the spec with its inherited settings, precision, kernels and exports filled in."""
    dtype = precision.choose_dtype(spec, device, note)
    precision.check_optimizer(spec, device)
    precision.check_offloading(spec, device)
    check_dropout(spec, lineage.lora, note)
    exports = choose_exports(spec.model_copy(update={"lora": lineage.lora}))
    if spec.prediction:  # A long prompt is to be answered, not cut or left out.
        spec.training = spec.training.model_copy(update={"whole_context": True})
    length = schedule.max_length(spec, model.config, tokenizer)
    training = {"max_length": length}
    if spec.trains:
        training["fast_path"] = precision.choose_fast_path(spec, model, length, note)
        training |= precision.without_checkpointing(spec, model)
    resolved = {
        "lora": lineage.lora,
        "quantization": settle_quantization(lineage.quantization, lineage.start, model, note),
        "dtype": dtype,
        "export_dtype": dtype if spec.export_dtype == "auto" else spec.export_dtype,
        "attention": precision.choose_attention(spec, model, dtype, device),
        "exports": exports if spec.makes_model else None,
        "training": spec.training.model_copy(update=training),
    }
    return spec.model_copy(update=resolved)
