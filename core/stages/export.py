"""The stages after training: write the exports, then, in another process, check and seal them."""

import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from core.export.card import write_card
from core.export.check import check_export, check_layout
from core.folders import MANIFEST, seal
from core.models import sources
from core.models.config import load_config, skeleton
from core.models.lora import fitted_config, renamed_key
from core.models.provenance import Provenance
from core.protocol.tasks import Note, Reporter
from core.spec.report import Report
from core.workspace.evidence import Evidence
from core.workspace.job import Job
from core.workspace.loading import free_memory

_TRAINING_STATE = ["*.pt", "*.pth", "trainer_state.json", "best.json"]


def write_exports(job: Job, weights: Path) -> None:
    """`weights` is the last or the best checkpoint or, for a merge, what it was given."""
    exports = job.spec.exports or []
    if "adapter" in exports:
        ignored = shutil.ignore_patterns(MANIFEST, *_TRAINING_STATE)
        shutil.copytree(weights, job.exports / "adapter", ignore=ignored)
        _rename_for_published_class(job, job.exports / "adapter")
    if "merged" not in exports:
        return
    if job.spec.trains or not sources.is_adapter(weights):
        record = Provenance.read(weights) if job.spec.trains else None
        job.write_merged(weights, job.exports / "merged", record.step if record else 0)
    else:
        job.write_start_merged(job.exports / "merged", job.plan.export_dtype)


def _rename_for_published_class(job: Job, folder: Path) -> None:
    """Renames the tensors of a checkpoint that was trained on a multimodal model's text-only class.

    On the published class, peft would load none of them and only warn.
    """
    model = skeleton(job.base, load_config(job.base, {}), job.plan.start.head)
    config, _, renames = fitted_config(model, folder)
    if renames:
        path = folder / "adapter_model.safetensors"
        tensors = {renamed_key(key, renames): t.clone() for key, t in load_file(path).items()}
        save_file(tensors, path, metadata={"format": "pt"})
        config.save_pretrained(str(folder))


def check_exports(job: Job, evaluated: Report, report: Reporter) -> Report:
    """Returns the evaluation's report with the checks added, as the model cards have it."""
    start, trained = Evidence.load(job.start_evidence), Evidence.load(job.trained_evidence)
    checks = []
    for name in job.spec.exports or []:
        if name == "merged":
            check_layout(job.base, job.exports / name, job.plan)
        checks.append(check_export(name, job.exports / name, job.plan, start, trained, job.device))
        free_memory()
    if not all(check.conclusive for check in checks):
        message = (
            "The model moved by no more than rounding does, so the check cannot tell the export "
            'from the starting model. Train more, or use "float32" for dtype and export_dtype.'
        )
        report(Note(type="check_inconclusive", level="warn", message=message))

    result = evaluated.model_copy(update={"checks": checks})
    for check in checks:
        write_card(job, check, result)
        seal(job.exports / check.artifact)
    return result
