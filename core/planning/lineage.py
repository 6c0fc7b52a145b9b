"""What a job starts from. A child starts exactly where its parent ended."""

from collections.abc import Callable
from pathlib import Path

from core.errors import TuneryError, unsupported
from core.models import integrity, sources
from core.models.config import load_config
from core.models.families import DENOISER_FILE, is_encoder, reads_both_ways
from core.models.heads import has_score_head
from core.models.lora import adapter_head, adapter_settings, stored_lora
from core.models.provenance import Provenance
from core.models.quantization import stored_quantization
from core.models.tokenizer import has_tokenizer
from core.planning import inheritance, pending
from core.planning.inheritance import Lineage
from core.protocol.tasks import Parent, PendingParent, PlanTask
from core.spec.job import JobSpec
from core.spec.plan import Head, ModelSource, Start
from core.spec.weights import EightBit, FourBit


def resolve_lineage(spec: JobSpec, task: PlanTask, note: Callable[[str], None]) -> Lineage:
    for field in ("revision", "base_model"):
        if task.parent and getattr(spec, field) is not None:
            raise unsupported(field, f"{task.parent.id} has its own base. Leave `{field}` out.")
    if isinstance(task.parent, PendingParent):
        lineage = pending.stand_in(spec, task.parent, note)
    elif task.parent:
        integrity.check_still_there(task.parent.weights, task.parent.id)
        lineage = _from_folder(spec, task, _own(task.parent.weights, task), note)
    else:
        named = sources.resolve(spec.model, spec.revision, task.access, "model")
        lineage = _from_folder(spec, task, named, note)
    if spec.trains and lineage.quantization and lineage.start.holds_qlora_update:
        raise unsupported(
            "quantization",
            "This job would quantise the merge of a QLoRA adapter, which erases what the adapter "
            "learnt. Start from that adapter with `lora` and `quantization` left out, so that it "
            'trains on, or set "quantization": null.',
        )
    if spec.reference == "base" and lineage.start.origin is None:
        raise unsupported(
            "algorithm.reference",
            'The chain in `model` does not record its first model. Use "parent".',
        )
    return lineage


def _from_folder(
    spec: JobSpec, task: PlanTask, named: ModelSource, note: Callable[[str], None]
) -> Lineage:
    folder = sources.small_files(named)
    provenance = Provenance.read(folder)
    if sources.is_adapter(folder):
        return _from_adapter(spec, task, named, provenance, note)
    integrity.check_not_half_an_adapter(folder)
    return _from_model(spec, task, named, provenance)


def _own(folder: Path, task: PlanTask) -> ModelSource:
    """A folder that Tunery wrote. Its code, if any, is that of a repository that must be listed."""
    provenance = Provenance.read(folder)
    code_of = provenance.remote_code_of if provenance else None
    return sources.local(folder, remote_code=code_of in task.access.remote_code)


def _from_model(
    spec: JobSpec, task: PlanTask, model: ModelSource, provenance: Provenance | None
) -> Lineage:
    if spec.base_model is not None:
        raise unsupported(
            "base_model", f"'{spec.model}' is not an adapter. Leave `base_model` out."
        )
    is_checkpoint = bool(task.parent and task.parent.id.startswith("ckpt-"))
    if not (spec.trains or spec.evaluates or is_checkpoint):
        raise unsupported(
            "model", f"'{spec.model}' is not an adapter, so there is nothing to merge."
        )
    if not (spec.trains or spec.evaluates) and spec.quantization:
        raise unsupported("quantization", "A checkpoint is exported as it is. Leave this out.")
    trained_whole = bool(task.parent and provenance and provenance.full_weights)
    lora = inheritance.lora_after_whole_model(spec, trained_whole=trained_whole)
    start = Start(
        base=model,
        tokenizer=model,
        config_overrides=spec.config_overrides,
        holds_qlora_update=bool(provenance and provenance.holds_qlora_update),
        parent=task.parent.id if task.parent else None,
        remote_code_of=_code_of(model, provenance),
        head=inheritance.head_after(spec, _own_head(spec, model)),
        ancestors=provenance.lineage if provenance else [],
        origin=_origin(model, task, provenance),
    )
    quantization = _quantization(spec, model, spec.quantization)
    if not spec.trains:
        return Lineage(start, None, quantization)
    return inheritance.settled(start, lora, quantization)


def _own_head(spec: JobSpec, model: ModelSource) -> Head:
    """A bare encoder may yet become a reward model, but can only be measured under masks."""
    config = load_config(model, {})
    if has_score_head(config):
        return "score"
    is_diffusion = reads_both_ways(config) or (sources.small_files(model) / DENOISER_FILE).is_file()
    return "masks" if is_diffusion or (spec.evaluates and is_encoder(config)) else "tokens"


def _from_adapter(
    spec: JobSpec,
    task: PlanTask,
    adapter: ModelSource,
    provenance: Provenance | None,
    note: Callable[[str], None],
) -> Lineage:
    folder = sources.with_weights(adapter)
    integrity.check_adapter_files(folder)
    adapter_settings(folder)  # refused before its base is looked for
    base = _base_of(spec, task, folder, provenance)
    integrity.check_own_base(provenance, base)
    own_head = adapter_head(folder, base)
    recorded = provenance.quantization if provenance else spec.quantization
    quantized = _quantization(spec, base, recorded)
    inherited = provenance.config_overrides if provenance else {}
    start = Start(
        base=base,
        adapter=adapter,
        adapter_use="merge",
        adapter_quantization=quantized,
        tokenizer=adapter if has_tokenizer(folder) else base,
        config_overrides=inherited | spec.config_overrides,
        holds_qlora_update=bool(quantized or (provenance and provenance.holds_qlora_update)),
        parent=task.parent.id if task.parent else None,
        remote_code_of=_code_of(base, provenance),
        head=inheritance.head_after(spec, own_head),
        ancestors=provenance.lineage if provenance else [],
        origin=_origin(base, task, provenance),
    )
    if not spec.trains:
        if "quantization" in spec.model_fields_set and not inheritance.is_same_quantization(
            spec.quantization, quantized
        ):
            raise unsupported("quantization", "The adapter records its base's. Leave this out.")
        return Lineage(start, None, quantized)

    own_lora = (provenance and provenance.lora) or stored_lora(folder)
    choice = inheritance.after_adapter(spec, own_lora, quantized, own_head, note)
    if choice.trains_on:
        start.adapter_use, start.adapter_quantization = "train", choice.quantization
        start.holds_qlora_update = bool(provenance and provenance.holds_qlora_update)
    elif isinstance(task.parent, Parent) and task.parent.merged:
        start.base = start.tokenizer = _own(task.parent.merged, task)
        start.adapter = start.adapter_use = start.adapter_quantization = None
        start.config_overrides = spec.config_overrides
    return inheritance.settled(start, choice.lora, choice.quantization)


def _origin(base: ModelSource, task: PlanTask, provenance: Provenance | None) -> ModelSource | None:
    """Only Tunery's own jobs are believed: any other folder's record could name any path."""
    if not (task.parent and provenance):
        return base
    if provenance.origin:
        listed = provenance.remote_code_of in task.access.remote_code
        return provenance.origin.model_copy(update={"remote_code": listed})
    return None if Provenance.read(sources.small_files(base)) else base


def _base_of(
    spec: JobSpec, task: PlanTask, adapter: Path, provenance: Provenance | None
) -> ModelSource:
    if task.parent and provenance and provenance.base:
        listed = provenance.remote_code_of in task.access.remote_code
        return provenance.base.model_copy(update={"remote_code": listed})
    settings = adapter_settings(adapter)
    if spec.base_model is not None:
        base = sources.resolve(spec.base_model, None, task.access, "base_model")
    else:
        name = settings.get("base_model_name_or_path") or ""
        try:
            base = sources.resolve(name, settings.get("revision"), task.access, "base_model")
        except TuneryError as error:
            error.message = (
                f"The base that the adapter's config names cannot be used: {error.message} "
                "Or give the base as `base_model`."
            )
            raise
    if sources.is_adapter(sources.small_files(base)):
        raise unsupported("base_model", f"'{base.name}' is itself an adapter. Give a whole model.")
    return base


def _code_of(model: ModelSource, provenance: Provenance | None) -> str | None:
    if not model.remote_code:
        return None
    return (provenance and provenance.remote_code_of) or model.name


def _quantization(
    spec: JobSpec, base: ModelSource, otherwise: FourBit | EightBit | None
) -> FourBit | EightBit | None:
    """How a base that comes quantised is quantised; for any other, `otherwise`."""
    stored = stored_quantization(load_config(base, {}))
    if stored and spec.quantization and spec.quantization.method != stored.method:
        raise unsupported(
            "quantization",
            f"'{base.name}' comes quantised as {stored.method}. Leave `quantization` out.",
        )
    return stored or otherwise
