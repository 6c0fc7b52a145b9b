"""The stages after training: write the exports, then, in another process, check and seal them."""

import shutil
from pathlib import Path

from core.evaluation.contenders import free_memory
from core.evaluation.evidence import Evidence
from core.evaluation.export_check import check_export
from core.export.card import write_card
from core.folders import MANIFEST, seal
from core.models import sources
from core.models.loading import grow_embedding
from core.models.merging import cast_parameters, merge
from core.models.provenance import Provenance
from core.spec.protocol import Note, Reporter
from core.spec.report import Report
from core.training.job import Job

_TRAINING_STATE = ["*.pt", "*.pth", "trainer_state.json", "best.json"]


def write_exports(job: Job, weights: Path) -> None:
    """`weights` is the last or the best checkpoint or, for a merge, what it was given."""
    exports = job.spec.exports or []
    if "adapter" in exports:
        ignored = shutil.ignore_patterns(MANIFEST, *_TRAINING_STATE)
        shutil.copytree(weights, job.exports / "adapter", ignore=ignored)
    if "merged" not in exports:
        return
    dtype = job.plan.export_dtype
    if sources.is_adapter(weights):
        base = job.load() if job.spec.trains else job.load_under_start_adapter()
        grow_embedding(base, job.plan.vocabulary.embedding_rows)
        model = merge(base, weights, dtype)
    else:
        model = job.load(job.own(weights), dtype=dtype, device="cpu")
        cast_parameters(model, dtype)
    record = Provenance.read(weights) if job.spec.trains else None
    job.save_whole(model, job.exports / "merged", record.step if record else 0)


def check_exports(job: Job, evaluated: Report, report: Reporter) -> Report:
    """Returns the evaluation's report with the checks added, as the model cards have it."""
    start, trained = Evidence.load(job.start_evidence), Evidence.load(job.trained_evidence)
    checks = []
    for name in job.spec.exports or []:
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
