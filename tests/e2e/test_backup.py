"""Backups of a busy queue, restored and run to their end, with both databases."""

import json
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from core.backup import rows
from core.folders import find_damage
from core.store.database import Database
from tests.support import servers
from tests.support.rig import assert_same_weights
from tests.support.stack import TUNERY, Stack
from tests.support.tiny import echo_rows, jsonl

pytestmark = pytest.mark.slow


def tunery(stack, *arguments):
    command = [*TUNERY, *map(str, arguments), "--json"]
    done = subprocess.run(command, env=stack.environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def spec_of(stack, model, steps, **fields):
    training = {"max_steps": steps, "batch_size": 4, "learning_rate": 4e-3, "checkpoint_every": 2}
    data = {"train": stack.upload(jsonl(echo_rows(40)))}
    quick = {"exports": ["adapter"], "evaluation": {"general_text": False}}
    return {"model": str(model), "data": data, "training": training} | quick | fields


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_backup_of_a_busy_queue_restores_jobs_that_finish(kind, tmp_path, model_root, tiny):
    backup = tmp_path / "backup"
    with ExitStack() as cleanup:

        def new_stack():
            url = cleanup.enter_context(servers.postgresql()) if kind == "postgresql" else ""
            return cleanup.enter_context(Stack(tmp_path, model_root, TUNERY_DATABASE_URL=url))

        old = new_stack().start("serve")
        running = old.submit(spec_of(old, tiny(), 10**5))
        old.wait_for_step(running, 3)
        queued = old.submit(spec_of(old, tiny(), 4))
        waiting = old.submit(spec_of(old, queued, 2))
        old.wait_for_status(waiting, "waiting")
        made = tunery(old, "backup", backup)
        assert (made["jobs"], made["files"], made["warnings"]) == (3, 3, [])
        assert "new or empty" in tunery(old, "backup", backup)["error"]["message"]
        assert "is running" in tunery(old, "restore", backup)["error"]["message"]
        old.stop("serve")
        assert "already has jobs" in tunery(old, "restore", backup)["error"]["message"]
        shutil.rmtree(old.home)

        new = new_stack()
        upload = next(backup.glob("home/files/*"))
        upload.rename(tmp_path / "aside")
        assert "damaged" in tunery(new, "restore", backup)["error"]["message"]
        (tmp_path / "aside").rename(upload)
        assert tunery(new, "restore", backup)["jobs"] == 3
        new.start("api")
        assert new.http.headers["authorization"] == old.http.headers["authorization"]
        saved = new.items(running, "checkpoints")
        assert saved and not any(find_damage(type(backup)(each["path"])) for each in saved)
        new.start("worker").wait_for_step(running, saved[-1]["step"] + 30)
        assert new.events(running, "resumed")[0]["data"]["step"] == saved[-1]["step"]
        new.post(f"/jobs/{running}/cancel")
        new.succeed(waiting)
        assert new.upload(b"new rows get new numbers")


def test_jobs_finish_when_the_home_was_copied_after_the_database(tmp_path, model_root, tiny):
    with Stack(tmp_path, model_root) as stack:
        stack.start("serve")
        database = Database(f"sqlite:///{stack.home}/tunery.db")
        ended = stack.submit(spec_of(stack, tiny(), 30))
        started = stack.submit(spec_of(stack, tiny(), 4))
        for job_id in (ended, started):
            stack.post(f"/jobs/{job_id}/pause")
        stack.post(f"/jobs/{ended}/resume")
        stack.wait_for_step(ended, 3)
        with rows.snapshot(database, tmp_path / "earlier.db"):
            pass
        database.engine.dispose()
        stack.succeed(ended)
        expected = shutil.copytree(stack.artifact_path(ended, "adapter"), tmp_path / "expected")
        stack.post(f"/jobs/{started}/resume")
        stack.wait_for_step(started, 1)
        stack.post(f"/jobs/{started}/cancel")
        stack.stop("serve")
        for path in stack.home.glob("tunery.db*"):
            path.unlink()
        shutil.copy(tmp_path / "earlier.db", stack.home / "tunery.db")

        stack.start("serve").post(f"/jobs/{started}/resume")
        stack.succeed(started)
        stack.succeed(ended)
        assert stack.events(ended, "started_over")
        assert_same_weights(stack.artifact_path(ended, "adapter"), expected)
