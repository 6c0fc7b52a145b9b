"""The `merged` export: the published model, with new values in its weights."""

from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from core.export.card import python_snippet
from core.export.check import check_model, check_placement, failed, loading_options
from core.export.entry import ExportFormat, ModelSizes, Usage
from core.export.layout_check import layout_faults
from core.models import sources
from core.models.config import load_config
from core.models.heads import model_class
from core.models.loading import load_base
from core.models.provenance import Provenance
from core.sizing.memory import SHARE_OF_BOX
from core.spec.job import JobSpec
from core.spec.plan import Plan
from core.spec.report import ExportCheck
from core.spec.weights import DTYPE_BYTES
from core.workspace.evidence import Evidence
from core.workspace.job import Job
from core.workspace.loading import fits_unquantized


def write(job: Job, weights: Path, folder: Path) -> None:
    if job.spec.trains or not sources.is_adapter(weights):
        record = Provenance.read(weights) if job.spec.trains else None
        job.write_merged(weights, folder, record.step if record else 0)
    else:
        job.write_start_merged(folder, job.plan.export_dtype)


def check(job: Job, folder: Path, start: Evidence, trained: Evidence) -> ExportCheck:
    """Checks the files against the base's, and the outputs against the trained model's.

    The model runs on the GPU if it fits, else on the CPU, and else layer by layer from the disk.
    """
    plan = job.plan
    export = job.own(folder)
    for fault in layout_faults(job.base, export, plan):
        raise failed("merged", fault)
    device = job.device if fits_unquantized(plan, job.device) else "cpu"
    with TemporaryDirectory(prefix="offloaded-", dir=folder.parent) as scratch:
        offload_to = Path(scratch) if device == "cpu" and not _fits_the_box(plan) else None
        options = loading_options(plan, device)
        model = load_base(export, dtype=plan.export_dtype, offload_to=offload_to, **options)
        if not offload_to:
            check_placement("merged", model, device)
        return check_model("merged", export, plan, model, start, trained)


def _fits_the_box(plan: Plan) -> bool:
    needed = plan.parameters * DTYPE_BYTES[plan.export_dtype]
    return plan.device.kind == "cpu" or needed < SHARE_OF_BOX * psutil.virtual_memory().total


def size(spec: JobSpec, sizes: ModelSizes) -> int:
    assert spec.export_dtype != "auto"
    bytes_each, host = DTYPE_BYTES[spec.export_dtype], sizes.host_memory_bytes
    total = sizes.whole_model(bytes_each)
    if host and bytes_each * sizes.shape.parameters > SHARE_OF_BOX * host:
        # The check runs from the disk, and writes the experts out again, stacked.
        total += bytes_each * sizes.shape.expert_parameters
    return total


def usage(job: Job) -> Usage:
    trust = ", trust_remote_code=True" if job.base.remote_code else ""
    loader = model_class(job.plan.start.head, load_config(job.base, {})).__name__
    loading = [
        f"from transformers import {loader}, AutoTokenizer",
        "",
        'folder = "."',
        f"model = {loader}.from_pretrained(folder{trust})",
    ]
    summary = f"A whole model in {job.plan.export_dtype}"
    return Usage(summary, "transformers", python_snippet(job, loading))


def advice(spec: JobSpec) -> str:
    if spec.export_dtype == "float32":
        return "Its weights are not rounded, so training changed little. Train more."
    return 'Use the adapter, if there is one, or export again with "export_dtype": "float32".'


FORMAT = ExportFormat(write, check, size, usage, is_default=True, advice=advice)
