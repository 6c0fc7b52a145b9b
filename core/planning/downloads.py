"""Downloads the weights that a plan needs from the hub, and checks that the disk has room."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants

from core.errors import TuneryError
from core.models import sources
from core.protocol.tasks import PlanTask, Reporter
from core.spec.plan import ModelSource, Plan


def download_weights(plan: Plan, report: Reporter | None = None) -> None:
    """Downloads every model of the plan before the job queues, so that no device waits for it."""
    for source in _models(plan):
        sources.with_weights(source, report)
        sources.side_files(source)


def check_room_to_download(plan: Plan, task: PlanTask) -> None:
    """Refuses a plan whose download, with its checkpoints if they share a disk, does not fit."""
    hub_models = {(s.name, s.revision): s for s in _models(plan) if not s.is_local}
    download = sum(map(sources.bytes_to_download, hub_models.values()))
    if not download:
        return
    cache = Path(constants.HF_HUB_CACHE)
    shares_disk = task.home is None or task.home.stat().st_dev == cache.stat().st_dev
    free = task.free_disk_bytes if shares_disk else shutil.disk_usage(cache).free
    written = plan.disk_bytes if shares_disk else 0
    if download + written > free:
        besides = f", checkpoints and exports {written / 2**30:.2f} GiB more" if written else ""
        raise TuneryError(
            f"Downloading the weights needs {download / 2**30:.2f} GiB{besides}, and the disk of "
            f"the model cache has {free / 2**30:.2f} GiB free. Free some space (`tunery du` "
            "shows what uses it), or set HF_HOME on the worker to a larger disk.",
            code="disk_full",
        )


def _models(plan: Plan) -> Iterator[ModelSource]:
    """Yields every base model that the job loads."""
    yield plan.start.base
    for model in (*plan.frozen_models("training"), *plan.frozen_models("report")):
        yield model.start.base
    if plan.evaluation and plan.evaluation.baseline_plan:
        yield from _models(plan.evaluation.baseline_plan)
    if plan.spec.reference == "base" and plan.start.origin:
        yield plan.start.origin
