"""A job reuses the plan that came before it, and never a stale one."""

import json
import os
import shutil
import time

import pytest

from core.errors import TuneryError
from core.planning import reuse
from core.planning.planner import make_plan
from core.store.storage import KEPT_PLAN_SECONDS, Storage
from tests.support.images import colour_folder, drawn, saved


class Box:
    """Plans with and without a job, as a worker asks for them."""

    def __init__(self, rig, model):
        self.storage, self.model = Storage(rig.folder / "home"), rig.folder / "model"
        shutil.copytree(model, self.model)
        self.kept = self.storage.kept_plans("ann")
        self.task = rig.plan_task(self.model).model_copy(update={"kept_plans": self.kept})
        self.data, self.output = self.task.spec["data"]["train"]["path"], rig.folder / "output"

    def plan(self, make=make_plan, **changes):
        task = self.task.model_copy(update={"plan_id": "plan-1"} | changes)
        return reuse.plan_with_reuse(task, make, [].append)

    def submit(self, make=make_plan, **changes):
        shutil.rmtree(self.output, ignore_errors=True)
        self.output.mkdir()
        task, notes = self.task.model_copy(update={"output": self.output} | changes), []
        return reuse.plan_with_reuse(task, make, notes.append), [n.data["plan"] for n in notes]

    def files(self):
        files = [p for p in self.output.rglob("*") if p.is_file() and p.name != "manifest.json"]
        return {path: path.read_bytes() for path in files}


@pytest.fixture
def box(rig, tiny):
    return Box(rig, tiny())


def test_the_next_job_takes_the_plan_and_the_tokens_that_it_would_have_made(box):
    box.plan()
    reused, used = box.submit(make=None)
    assert used == ["plan-1"] and not any(box.kept.iterdir())
    files = box.files()
    fresh, used = box.submit()
    assert not used
    assert (reused.model_dump(), files) == (fresh.model_dump(), box.files())
    assert reused.spec.model_dump_json() == fresh.spec.model_dump_json()


def rewrite(path, old, new):
    """Keeps the file's size and its modification time."""
    with open(path, "r+b") as file:  # noqa: PTH123
        stat, content = os.fstat(file.fileno()), file.read()
        assert old in content
        file.seek(0)
        file.write(content.replace(old, new, 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_any_change_since_the_plan_has_the_job_planned_anew(box):
    plan, device = box.plan(), box.task.devices[0]

    def is_reused(change_files=lambda: None, **changes):
        box.plan(make=lambda _: plan)
        time.sleep(0.02)  # A file's times are this coarse.
        change_files()
        return bool(box.submit(make=lambda _: plan, **changes)[1])

    assert is_reused()
    assert not is_reused(kept_plans=box.storage.kept_plans("bob"))
    assert not is_reused(spec=box.task.spec | {"training": {"seed": 1}})
    assert not is_reused(devices=[device.model_copy(update={"memory_bytes": 2**33})])
    assert not is_reused(free_disk_bytes=plan.disk_bytes - 1)
    assert not is_reused(lambda: rewrite(box.data, b"cat", b"dog"))
    assert not is_reused(lambda: rewrite(box.model / "model.safetensors", b"\xbc", b"\xbd"))
    assert not is_reused(lambda: (box.model / "chat_template.jinja").write_text("{{ messages }}"))
    assert not is_reused(lambda: (box.model.parent / "grader.py").write_text(""))
    assert not is_reused(lambda: [path.write_text("{}") for path in box.kept.glob("*/plan.json")])
    assert not any(box.output.iterdir())


def test_a_plan_is_not_kept_if_its_inputs_may_have_moved_or_it_failed(box):
    def while_the_data_changes(task):
        plan = make_plan(task)
        rewrite(box.data, b"cat", b"dog")
        return plan

    plan = box.plan(make=while_the_data_changes)
    box.plan(make=lambda _: plan, spec=box.task.spec | {"data": {"train": {"hub": "a/b"}}})
    with pytest.raises(TuneryError):
        box.plan(spec=box.task.spec | {"lora": {"targets": ["absent"]}})
    assert not any(box.kept.iterdir())


def test_kept_plans_are_bounded_in_number_size_and_age(box, monkeypatch):
    plan = box.plan()
    monkeypatch.setattr(reuse, "MOST_PLANS", 2)
    for name in "abc":
        time.sleep(0.02)
        box.plan(make=lambda _: plan, plan_id=name, spec=box.task.spec | {"name": name})
    kept = {json.loads(p.read_text())["plan_id"]: p.parent for p in box.kept.glob("*/plan.json")}
    assert set(kept) == {"b", "c"}
    os.utime(kept["b"], (0, time.time() - KEPT_PLAN_SECONDS - 1))
    box.storage.forget_kept_plans()
    monkeypatch.setattr(reuse, "MOST_BYTES", (kept["c"] / "plan.json").stat().st_size + 1000)
    box.plan()
    assert list(box.kept.iterdir()) == [kept["c"]]


def test_a_job_gets_the_images_that_lie_beside_its_table_now(rig, published):
    box, table = Box(rig, published("qwen3.5")), colour_folder(rig.folder / "colours")
    box.task.spec["data"]["train"] = {"path": str(table)}
    assert box.plan().images.largest == (64, 48)
    (table.parent / "images/red.png").write_bytes(saved(drawn("red", (128, 128))))
    plan, used = box.submit()
    assert plan.images.largest == (128, 128) and not used
