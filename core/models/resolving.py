"""Resolves a model's name to pinned files: a base, perhaps an adapter, and a tokenizer.

Plans, chat and graders all come here, so a name means the same weights to each of them. Nothing in
this module knows what the model will be used for.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from core.errors import TuneryError, unsupported
from core.models import hub_access, integrity, sources
from core.models.config import load_config, load_tokenizer, skeleton
from core.models.families import DENOISER_FILE, reads_both_ways
from core.models.heads import sequence_head
from core.models.lora import adapter_head, adapter_settings, outline_adapter
from core.models.provenance import Provenance
from core.models.quantization import stored_quantization
from core.models.tokenizer import has_tokenizer
from core.protocol.tasks import Access, Parent, PendingParent
from core.spec.plan import Ancestor, Head, ModelSource, Start
from core.spec.weights import EightBit, FourBit, LoraSpec


@dataclass(frozen=True)
class ModelQuery:
    """A model's name and the settings that qualify it. They mean what they do in a job's spec."""

    name: str
    parent: Parent | PendingParent | None = None  # set if the name is a job's or a checkpoint's id
    revision: str | None = None
    base_model: str | None = None
    config_overrides: dict[str, Any] = field(default_factory=dict)
    quantization: FourBit | EightBit | None = None  # used where the files record none


@dataclass(frozen=True)
class ResolvedModel:
    """A model as it is stored. `start` has the model's own head, and its adapter is not merged."""

    start: Start
    quantization: FourBit | EightBit | None
    lora: LoraSpec | None = None  # the adapter's settings, if Tunery trained it
    trained_whole: bool = False  # whether the parent job trained every weight

    @property
    def is_adapter(self) -> bool:
        """Also true of a job that has not yet written its adapter."""
        return self.start.adapter_use is not None


def resolve_model(query: ModelQuery, access: Access) -> ResolvedModel:
    """Finds and pins the model's files, and checks that they are whole. Loads no weights."""
    parent = query.parent
    for setting in ("revision", "base_model"):
        if parent and getattr(query, setting) is not None:
            raise unsupported(setting, f"{parent.id} has its own base. Leave `{setting}` out.")
    if parent and parent.plan:  # Its weights may be a copy of a model that is not open to all.
        hub_access.check_start(parent.plan.start)
    if isinstance(parent, PendingParent):
        return _unfinished_job(query, parent)
    if parent:
        integrity.check_still_there(parent.weights, parent.id)
        source = job_output(parent.weights, access)
    else:
        source = sources.resolve(query.name, query.revision, access, "model")
    folder = sources.small_files(source)
    provenance = Provenance.read(folder)
    if sources.is_adapter(folder):
        return _adapter(query, access, source, provenance)
    integrity.check_not_half_an_adapter(folder)
    return _whole_model(query, access, source, provenance)


def resolve_reward_model(query: ModelQuery, access: Access) -> Start:
    """Resolves a model that must have a trained head that gives one score."""
    start = resolve_model(query, access).start
    if start.head != "score":
        raise TuneryError(
            f"'{query.name}' has no trained head that gives one score, so its rewards would be "
            'random. Train one with "algorithm": "reward", and name that job.',
            code="unsupported_model",
        )
    model = skeleton(start.base, load_config(start.base, start.config_overrides), "score")
    if start.adapter:
        outline_adapter(model, sources.with_weights(start.adapter))
    load_tokenizer(start.tokenizer)
    return start


def job_output(folder: Path, access: Access) -> ModelSource:
    """Pins a folder that Tunery wrote. Its code runs only if its repository is still allowed."""
    provenance = Provenance.read(folder)
    code_of = provenance.remote_code_of if provenance else None
    return sources.local(folder, remote_code=code_of in access.remote_code)


def _whole_model(
    query: ModelQuery, access: Access, model: ModelSource, provenance: Provenance | None
) -> ResolvedModel:
    if query.base_model is not None:
        raise unsupported(
            "base_model", f"'{query.name}' is not an adapter. Leave `base_model` out."
        )
    start = _start_on(model, query, access, provenance)
    start.head = _head_of(model)
    return ResolvedModel(
        start,
        _stored_quantization(query, model) or query.quantization,
        trained_whole=bool(query.parent and provenance and provenance.full_weights),
    )


def _adapter(
    query: ModelQuery, access: Access, adapter: ModelSource, provenance: Provenance | None
) -> ResolvedModel:
    folder = sources.with_weights(adapter)
    integrity.check_adapter_files(folder)
    adapter_settings(folder)  # An unusable adapter is refused before its base is looked for.
    base = _base_of(query, access, folder, provenance)
    integrity.check_own_base(provenance, base)
    start = _start_on(base, query, access, provenance)
    start.adapter, start.adapter_use, start.head = adapter, "train", adapter_head(folder, base)
    recorded = provenance.quantization if provenance else query.quantization
    start.adapter_quantization = _stored_quantization(query, base) or recorded
    if has_tokenizer(folder):
        start.tokenizer = adapter
    if provenance:
        start.config_overrides = provenance.config_overrides | query.config_overrides
    return ResolvedModel(start, start.adapter_quantization, provenance.lora if provenance else None)


def _unfinished_job(query: ModelQuery, parent: PendingParent) -> ResolvedModel:
    """Resolves a job that has not finished, as a provisional stand-in for its result.

    The job's base has the same shapes, and its plan has the tokenizer.
    """
    plan = parent.plan
    lora, quantization = plan.spec.lora, plan.spec.quantization
    ancestor = Ancestor(job_id=parent.id, algorithm=plan.spec.algorithm.name, step=plan.steps)
    start = Start(
        base=plan.start.base,
        tokenizer=ModelSource(
            name=str(parent.prepared / "tokenizer"),
            revision="pending",
            remote_code=plan.start.tokenizer.remote_code,
        ),
        config_overrides=plan.start.config_overrides | query.config_overrides,
        holds_qlora_update=plan.start.holds_qlora_update,
        parent=parent.id,
        remote_code_of=plan.start.remote_code_of,
        head=plan.start.head,
        ancestors=[*plan.start.ancestors, ancestor],
        origin=plan.start.origin,
        is_provisional=True,
    )
    if lora is None:
        start.holds_qlora_update |= bool(quantization)
        return ResolvedModel(start, query.quantization, trained_whole=plan.spec.trains)
    start.adapter = plan.start.adapter if plan.start.adapter_use == "train" else None
    start.adapter_use, start.adapter_quantization = "train", quantization
    return ResolvedModel(start, quantization, lora)


def _start_on(
    base: ModelSource, query: ModelQuery, access: Access, provenance: Provenance | None
) -> Start:
    """Returns the part of a start that is the same for an adapter and for a whole model."""
    recorded_code = provenance.remote_code_of if provenance else None
    return Start(
        base=base,
        tokenizer=base,
        config_overrides=query.config_overrides,
        holds_qlora_update=bool(provenance and provenance.holds_qlora_update),
        parent=query.parent.id if query.parent else None,
        remote_code_of=(recorded_code or base.name) if base.remote_code else None,
        ancestors=provenance.lineage if provenance else [],
        origin=_origin(base, query, access, provenance),
    )


def _head_of(model: ModelSource) -> Head:
    config = load_config(model, {})
    if head := sequence_head(config):
        return head
    is_diffusion = reads_both_ways(config) or (sources.small_files(model) / DENOISER_FILE).is_file()
    return "masks" if is_diffusion else "tokens"


def _origin(
    base: ModelSource, query: ModelQuery, access: Access, provenance: Provenance | None
) -> ModelSource | None:
    """Returns the model that the chain of jobs started from, or None if it was not recorded.

    Only the records of this service's jobs are trusted, since any other could name any path.
    """
    if not (query.parent and provenance):
        return base
    if provenance.origin:
        return _as_allowed_now(provenance.origin, provenance, access)
    return None if Provenance.read(sources.small_files(base)) else base


def _base_of(
    query: ModelQuery, access: Access, adapter: Path, provenance: Provenance | None
) -> ModelSource:
    if query.parent and provenance and provenance.base:
        return _as_allowed_now(provenance.base, provenance, access)
    settings = adapter_settings(adapter)
    if query.base_model is not None:
        base = sources.resolve(query.base_model, None, access, "base_model")
    else:
        name = settings.get("base_model_name_or_path") or ""
        try:
            base = sources.resolve(name, settings.get("revision"), access, "base_model")
        except TuneryError as error:
            error.message = (
                f"The base that the adapter's config names cannot be used: {error.message} "
                "Or give the base as `base_model`."
            )
            raise
    if sources.is_adapter(sources.small_files(base)):
        raise unsupported("base_model", f"'{base.name}' is itself an adapter. Give a whole model.")
    return base


def _as_allowed_now(source: ModelSource, provenance: Provenance, access: Access) -> ModelSource:
    """Returns a recorded source whose code may run only if the operator allows it today."""
    is_allowed = provenance.remote_code_of in access.remote_code
    return source.model_copy(update={"remote_code": is_allowed})


def _stored_quantization(query: ModelQuery, base: ModelSource) -> FourBit | EightBit | None:
    """Returns how the base's own files are quantised, and refuses a request for another method."""
    stored = stored_quantization(load_config(base, {}))
    if stored and query.quantization and query.quantization.method != stored.method:
        raise unsupported(
            "quantization",
            f"'{base.name}' comes quantised as {stored.method}. Leave `quantization` out.",
        )
    return stored
