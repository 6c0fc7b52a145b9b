"""Planning a job whose parent has not finished, on what the parent's own plan says."""

from collections.abc import Callable

from core.errors import unsupported
from core.planning import inheritance
from core.planning.inheritance import Lineage
from core.protocol.tasks import PendingParent
from core.spec.job import JobSpec
from core.spec.plan import Ancestor, ModelSource, Start


def stand_in(spec: JobSpec, parent: PendingParent, note: Callable[[str], None]) -> Lineage:
    """The parent's base has the shapes of its result, and its plan has saved the tokenizer."""
    plan = parent.plan
    quantized = plan.spec.quantization
    ancestor = Ancestor(job_id=parent.id, algorithm=plan.spec.algorithm.name, step=plan.steps)
    start = Start(
        base=plan.start.base,
        tokenizer=ModelSource(
            name=str(parent.prepared / "tokenizer"),
            revision="pending",
            remote_code=plan.start.tokenizer.remote_code,
        ),
        config_overrides=plan.start.config_overrides | spec.config_overrides,
        holds_qlora_update=plan.start.holds_qlora_update or bool(quantized),
        parent=parent.id,
        remote_code_of=plan.start.remote_code_of,
        head=inheritance.head_after(spec, plan.start.head),
        ancestors=[*plan.start.ancestors, ancestor],
        origin=plan.start.origin,
        is_provisional=True,
    )
    if spec.evaluates:
        return Lineage(start, None, quantized if plan.spec.lora else spec.quantization)
    if plan.spec.lora is None:
        if not spec.trains:
            raise unsupported(
                "model", f"{parent.id} makes no adapter, so there is nothing to merge."
            )
        lora = inheritance.lora_after_whole_model(spec, trained_whole=plan.spec.trains)
        return inheritance.settled(start, lora, spec.quantization)
    if not spec.trains:
        return Lineage(start, None, quantized)
    choice = inheritance.after_adapter(spec, plan.spec.lora, quantized, plan.start.head, note)
    if choice.trains_on:
        start.adapter_use, start.adapter_quantization = "train", choice.quantization
        start.adapter = plan.start.adapter if plan.start.adapter_use == "train" else None
        start.holds_qlora_update = plan.start.holds_qlora_update
    return inheritance.settled(start, choice.lora, choice.quantization)
