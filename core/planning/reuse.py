"""Keeps a plan that a user asked for, with its tokens, for the job that follows it.

A kept plan is a folder among its owner's, named by a digest of everything that the plan was made
from. A job finds it only if all of that is still the same, and then takes the folder.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from core.data.readers.folder import searched_folders
from core.errors import TuneryError
from core.folders import find_damage, inside_roots, publish, read_manifest, remove, seal
from core.models import sources
from core.models.resolving import ModelQuery, resolve_model
from core.protocol.tasks import Note, PendingParent, PlanTask, Reporter
from core.spec.data import HubData, PathData
from core.spec.inputs import Input, inputs_of
from core.spec.job import JobSpec
from core.spec.plan import Plan

MOST_PLANS, MOST_BYTES = 8, 2 * 2**30  # that are kept for one user
_RECORD = "plan.json"
MakePlan = Callable[[PlanTask], Plan]


class _Record(BaseModel):
    plan_id: str
    plan: Plan


class _MayChange(Exception):
    """An input cannot be pinned, so a plan that reads it is never reused."""


def plan_with_reuse(task: PlanTask, make_plan: MakePlan, report: Reporter) -> Plan:
    """Makes a plan, and keeps it if it has no job. A job takes a kept plan if one matches."""
    if task.kept_plans is None:
        return make_plan(task)
    if task.output is None:
        return _make_and_keep(task, task.kept_plans, make_plan)
    record = _take(task, task.kept_plans, task.output)
    if record is None:
        return make_plan(task)
    message = (
        f"The job reuses {record.plan_id} and its tokens, since the spec, the data, the model and "
        "the devices have not changed."
    )
    report(Note(type="plan_reused", message=message, data={"plan": record.plan_id}))
    return record.plan


def _make_and_keep(task: PlanTask, kept: Path, make_plan: MakePlan) -> Plan:
    digest = _digest(task)
    if digest is None:
        return make_plan(task)
    staged = kept / f"{task.plan_id}.partial"
    try:
        remove(staged)  # An earlier attempt may have been killed.
        staged.mkdir(parents=True)
        with searched_folders() as searched:  # The digest leaves out the images beside a table.
            plan = make_plan(task.model_copy(update={"output": staged}))
        if not searched and _digest(task) == digest:  # No input changed while it was read.
            (staged / _RECORD).write_text(
                _Record(plan_id=task.plan_id, plan=plan).model_dump_json()
            )
            seal(staged)
            publish(staged, kept / digest)
            _keep_newest(kept)
        return plan
    except OSError as error:
        print(f"{task.plan_id} is made again without keeping its tokens: {error}")
    finally:
        remove(staged)
    return make_plan(task)


def _take(task: PlanTask, kept: Path, output: Path) -> _Record | None:
    """Moves the kept plan that matches the task into `output`, which is an empty folder."""
    digest = _digest(task) if any(kept.glob("*")) else None
    if digest is None:
        return None
    try:
        (kept / digest).replace(output)  # Of two equal jobs, only one gets it.
    except OSError:
        return None
    if not find_damage(output):
        record = _Record.model_validate_json((output / _RECORD).read_bytes())
        if record.plan.disk_bytes <= task.free_disk_bytes:  # Otherwise the planner says so.
            (output / _RECORD).unlink()
            return record
    remove(output)
    output.mkdir()
    return None


def _keep_newest(kept: Path) -> None:
    plans = []
    for folder in kept.iterdir():
        with suppress(OSError, ValueError):  # It is being written, or a job has just taken it.
            plans.append((folder.stat().st_mtime_ns, read_manifest(folder).total_bytes, folder))
    total = 0
    for count, (_, size, folder) in enumerate(sorted(plans, reverse=True), start=1):
        if count > MOST_PLANS or total + size > MOST_BYTES:
            remove(folder)
        else:
            total += size


def _digest(task: PlanTask) -> str | None:
    """Returns a digest of all that decides a plan, or None if some of it cannot be pinned.

    Devices carry the id of their worker, so a restart or an upgrade also changes the digest.
    """
    spec = JobSpec.model_validate(task.spec)
    try:
        inputs = [
            task.model_dump_json(exclude={"plan_id", "output", "free_disk_bytes"}),
            [_model_version(each, task) for each in inputs_of(spec, "model")],
            [_data_version(each.value, task) for each in inputs_of(spec, "data")],
            [_versions(root.glob("*.py")) for root in task.access.grader_roots],
            date.today().isoformat(),  # Many chat templates write it.
        ]
    except (_MayChange, TuneryError, OSError):  # The planner explains an input that is at fault.
        return None
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _model_version(named: Input, task: PlanTask) -> list[Any]:
    """Returns a model's revision, and the versions of its tokenizer's and other files."""
    parent = task.parent if named.param == "model" else task.reward_models.get(named.value)
    if isinstance(parent, PendingParent):
        raise _MayChange
    revision, base = (getattr(named.section, name, None) for name in ("revision", "base_model"))
    start = resolve_model(ModelQuery(named.value, parent, revision, base), task.access).start
    folders = [sources.small_files(each) for each in (start.base, start.adapter) if each]
    return [start.model_dump_json(), *(_versions(folder.rglob("*")) for folder in folders)]


def _data_version(source: Any, task: PlanTask) -> list[Any]:
    """Returns the versions of the files on the box. Uploads and samples never change."""
    roots, setting = task.access.data_roots, "TUNERY_DATA_ROOTS"
    if isinstance(source, PathData):
        return _versions([inside_roots(source.path, roots, setting)])
    if isinstance(source, HubData) and source.hub.startswith("/"):
        return _versions(inside_roots(source.hub, roots, setting).rglob("*"))
    if isinstance(source, HubData) and not re.fullmatch(r"[0-9a-f]{40}", source.revision or ""):
        raise _MayChange  # A branch can move.
    return []


def _versions(paths: Iterable[Path]) -> list[Any]:
    """A program can set a file's modification time back, but not its change time."""
    stats = [(str(path), path.stat()) for path in sorted(paths) if path.is_file()]
    return [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats]
