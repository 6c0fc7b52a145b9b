"""The stages after training: write the exports, then, in another process, check and seal them."""

import gc
import shutil
from pathlib import Path

import torch

from core.evaluation import held_out
from core.evaluation.evidence import Evidence
from core.evaluation.export_check import check_export
from core.export.card import write_card
from core.folders import MANIFEST, seal
from core.models import sources
from core.models.loading import grow_embedding
from core.models.merging import cast_parameters, merge
from core.spec.protocol import Note, Reporter
from core.spec.report import Report
from core.training.job import Job

_TRAINING_STATE = ["*.pt", "*.pth", "trainer_state.json"]


def write_exports(job: Job, weights: Path) -> None:
    """`weights` is the last checkpoint or, for a merge, the adapter."""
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
    job.save_whole(model, job.exports / "merged", job.plan.steps)


def check_exports(job: Job, report: Reporter) -> Report:
    start, trained = Evidence.load(job.start_evidence), Evidence.load(job.trained_evidence)
    checks = []
    for name in job.spec.exports or []:
        checks.append(check_export(name, job.exports / name, job.plan, start, trained, job.device))
        gc.collect()  # a model is full of cycles, and the next must not load beside it
        torch.cuda.empty_cache()
    if not all(check.conclusive for check in checks):
        message = (
            "The model moved by no more than rounding does, so the check cannot tell the export "
            'from the starting model. Train more, or use "float32" for dtype and export_dtype.'
        )
        report(Note(type="check_inconclusive", level="warn", message=message))

    loss = None
    measures = [start.held_out_losses, trained.held_out_losses, trained.held_out_tokens]
    if arrays := [measure.numpy() for measure in measures if measure is not None]:
        loss = held_out.compare(*arrays)
    others = {
        name: held_out.compare_means(start.measures[name].numpy(), after.numpy())
        for name, after in trained.measures.items()
    }
    verdict = held_out.verdict(loss, others.get("reward"))
    result = Report(verdict=verdict, held_out=loss, measures=others, checks=checks)
    for check in checks:
        write_card(job, check, result)
        seal(job.exports / check.artifact)
    return result
