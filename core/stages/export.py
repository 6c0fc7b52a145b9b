"""The stages after training: write the exports, then, in another process, check and seal them."""

from pathlib import Path

from core.export import survival
from core.export.card import write_card
from core.export.formats import FORMATS
from core.folders import seal
from core.protocol.tasks import Note, Reporter
from core.spec.report import Report
from core.workspace.evidence import Evidence
from core.workspace.job import Job
from core.workspace.loading import free_memory


def write_exports(job: Job, weights: Path) -> None:
    """Writes each export of `weights`: the last or best checkpoint, or what a merge was given."""
    for name in job.spec.exports or []:
        FORMATS[name].write(job, weights, job.exports / name)


def check_exports(job: Job, evaluated: Report, report: Reporter) -> Report:
    """Checks and seals each export, and returns the evaluation's report with the checks added."""
    start, trained = Evidence.load(job.start_evidence), Evidence.load(job.trained_evidence)
    checks = []
    for name in job.spec.exports or []:
        check = FORMATS[name].check(job, job.exports / name, start, trained)
        check.warning = survival.warning(name, check.survived, FORMATS[name].advice(job.spec))
        if check.warning:
            report(Note(type="little_survived", level="warn", message=check.warning))
        checks.append(check)
        free_memory()
    if not all(check.conclusive for check in checks):
        message = (
            "The model moved by no more than rounding does, so the check cannot tell the export "
            'from the starting model. Train more, or use "float32" for dtype and export_dtype.'
        )
        report(Note(type="check_inconclusive", level="warn", message=message))

    result = evaluated.model_copy(update={"checks": checks})
    for check in checks:
        folder = job.exports / check.artifact
        write_card(job, folder, FORMATS[check.artifact].usage(job), check, result)
        seal(folder)
    return result
