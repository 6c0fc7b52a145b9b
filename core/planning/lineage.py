"""Decides what a job starts from. A job on an earlier job starts exactly where that one ended."""

from collections.abc import Callable
from dataclasses import replace

from core.errors import unsupported
from core.fixes import propose
from core.models import sources
from core.models.config import load_config
from core.models.families import is_encoder
from core.models.labels import label_names
from core.models.lora import stored_lora
from core.models.resolving import ModelQuery, ResolvedModel, job_output, resolve_model
from core.planning import inheritance
from core.planning.inheritance import StartingWeights
from core.protocol.tasks import Parent, PlanTask
from core.spec.job import JobSpec
from core.spec.plan import Start


def resolve_lineage(spec: JobSpec, task: PlanTask, note: Callable[[str], None]) -> StartingWeights:
    """Resolves the spec's model, and settles the head, adapter and quantisation of the job."""
    query = ModelQuery(
        name=spec.model,
        parent=task.parent,
        revision=spec.revision,
        base_model=spec.base_model,
        config_overrides=spec.config_overrides,
        quantization=spec.quantization,
    )
    model = resolve_model(query, task.access)
    is_classifier = model.start.head == "labels"
    if model.is_adapter:
        lineage = _from_adapter(spec, task, model, note)
    else:
        lineage = _from_whole_model(spec, task, model)
    if spec.trains and lineage.quantization and lineage.start.holds_qlora_update:
        raise unsupported(
            "quantization",
            (
                "This job would quantise the merge of a QLoRA adapter, which erases what the "
                "adapter learnt. Start from that adapter with `lora` and `quantization` left "
                "out, so that it trains on, or set " + propose("quantization", None) + "."
            ),
        )
    if spec.reference == "base" and lineage.start.origin is None:
        raise unsupported(
            "algorithm.reference",
            'The chain in `model` does not record its first model. Use "parent".',
        )
    return replace(lineage, is_classifier=is_classifier)


def _from_whole_model(spec: JobSpec, task: PlanTask, model: ResolvedModel) -> StartingWeights:
    start = model.start
    if spec.trains:
        start.head = inheritance.head_after(spec, start.head)
        lora = inheritance.lora_after_whole_model(spec, trained_whole=model.trained_whole)
        return inheritance.settled(start, lora, model.quantization)
    # A job's whole model has nothing to merge, but it can be converted.
    converts = "gguf" in (spec.exports or []) or spec.gguf_quantization
    if not spec.makes_model:
        # A bare encoder writes no text, so it can only be measured on masked tokens.
        if start.head == "tokens" and is_encoder(load_config(start.base, {})):
            start.head = "masks"
    elif start.is_provisional and not converts:
        raise unsupported(
            "model", f"{start.parent} makes no adapter, so there is nothing to merge."
        )
    elif not (task.parent and (converts or task.parent.id.startswith("ckpt-"))):
        raise unsupported(
            "model", f"'{spec.model}' is not an adapter, so there is nothing to merge."
        )
    elif spec.quantization:
        raise unsupported("quantization", "A checkpoint is exported as it is. Leave this out.")
    return StartingWeights(start, None, model.quantization)


def _from_adapter(
    spec: JobSpec, task: PlanTask, model: ResolvedModel, note: Callable[[str], None]
) -> StartingWeights:
    start, quantized, own_head = model.start, model.quantization, model.start.head
    start.head = inheritance.head_after(spec, own_head)
    if not spec.trains:
        is_given = "quantization" in spec.model_fields_set and not start.is_provisional
        if is_given and not inheritance.is_same_quantization(spec.quantization, quantized):
            raise unsupported("quantization", "The adapter records its base's. Leave this out.")
        return StartingWeights(_merged(start), None, quantized)

    own_lora = model.lora
    if own_lora is None:  # The adapter was made elsewhere.
        assert start.adapter
        own_lora = stored_lora(sources.small_files(start.adapter))
    named = spec.objective.named_labels if spec.objective and own_head == "labels" else None
    changes_labels = named is not None and named != label_names(start)
    choice = inheritance.after_adapter(
        spec, own_lora, quantized, own_head, note, changes_labels=changes_labels
    )
    if choice.trains_on:
        start.adapter_quantization = choice.quantization
        return inheritance.settled(start, choice.lora, choice.quantization)
    start = _merged(start)
    if isinstance(task.parent, Parent) and task.parent.merged:  # The merge is on disk already.
        start.base = start.tokenizer = job_output(task.parent.merged, task.access)
        start.adapter = start.adapter_use = start.adapter_quantization = None
        start.config_overrides = spec.config_overrides
    return inheritance.settled(start, choice.lora, choice.quantization)


def _merged(start: Start) -> Start:
    """Returns the start of a job that merges the adapter into its base first."""
    start.holds_qlora_update |= bool(start.adapter_quantization)
    if start.is_provisional:  # The adapter does not exist yet, and the base has its merge's shapes.
        start.adapter = start.adapter_use = start.adapter_quantization = None
    else:
        start.adapter_use = "merge"
    return start
