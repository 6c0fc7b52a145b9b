"""The doctor, on boxes that are well and unwell. The hub is a mock, or offline."""

import json
import os
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from core.credentials import hide_credentials
from core.service import Service
from core.settings import Settings
from core.spec.hardware import Device
from tests.support.receiver import Receiver
from worker.doctor.__main__ import run_checks
from worker.doctor.checks import Finding, gpus
from worker.doctor.checks.servers import check_database
from worker.doctor.checks.settings import check_trackers
from worker.doctor.checks.storage import check_storage

TOKEN = "a-token-of-the-hub"


def doctor(tmp_path, **settings):
    """Its exit code, its findings by name, and all that it printed."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "TUNERY_"))}
    box = {"HF_HOME": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", "-m", "worker.doctor"]
    done = subprocess.run(command, env=kept | box | settings, capture_output=True, text=True)
    answer, found = json.loads(done.stdout), {}
    assert done.returncode == (not answer["ok"])
    for check in answer["checks"]:
        assert check["status"] == "ok" or check["mend"]
        said = f"{check['status']}: {check['detail']} {check['mend']}\n"
        found[check["name"]] = found.get(check["name"], "") + said
    return done.returncode, found, done.stdout + done.stderr


@pytest.fixture
def hub():
    with Receiver() as receiver:
        yield receiver


def test_a_new_box_passes_and_is_left_as_it_was(tmp_path, hub):
    hub.answers["/api/whoami-v2"] = 200
    settings = {"TUNERY_HOME": str(tmp_path / "home"), "HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN}
    code, found, printed = doctor(tmp_path, **settings)
    assert code == 0 and list(tmp_path.iterdir()) == [] and TOKEN not in printed
    names = ["settings", "database", "broker", "storage", "gpus", "hub", "trackers", "llama.cpp"]
    assert list(found) == names
    assert found["llama.cpp"].startswith("warn") and "tunery setup llama.cpp" in found["llama.cpp"]
    assert found["gpus"].startswith("warn") and "accepts the token" in found["hub"]
    assert hub.requests[0].headers["authorization"] == f"Bearer {TOKEN}"


def test_a_running_service_on_postgresql_and_redis_passes(apart, tmp_path):
    settings = {k: v for k, v in apart.environment.items() if k.startswith("TUNERY_")}
    code, found, printed = doctor(tmp_path, HF_HUB_OFFLINE="1", **settings)
    assert code == 0 and "this release's schema" in found["database"], printed
    assert found["broker"].startswith("ok: redis") and "HF_HUB_OFFLINE" in found["hub"]


def test_every_fault_is_named_in_one_run_and_no_secret_is(tmp_path, hub):
    hub.answers["/api/whoami-v2"] = 401
    (tmp_path / "file").touch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        code, found, printed = doctor(
            tmp_path,
            TUNERY_HOME=str(tmp_path / "file" / "home"),
            TUNERY_LEASE_SECONDS="soon",
            TUNERY_MODEL_ROOT="/models",
            TUNERY_ADMINKEY="secret-one",
            TUNERY_DATA_ROOTS=str(tmp_path / "absent"),
            TUNERY_DATABASE_URL=f"postgresql://me:secret-two@{place}/db",
            TUNERY_BROKER_URL=f"redis://:secret-three@{place}/0",
            HF_ENDPOINT=hub.url,
            HF_TOKEN=TOKEN,
        )
    assert code == 1 and "secret-" not in printed and TOKEN not in printed
    for said in (
        "fail: TUNERY_LEASE_SECONDS",
        "'TUNERY_MODEL_ROOTS'",
        "absent, which is no folder",
    ):
        assert said in found["settings"]
    fixes = {"database": "DATABASE_URL", "broker": "BROKER_URL", "storage": "HOME", "hub": "TOKEN"}
    for name, variable in fixes.items():
        assert found[name].startswith("fail") and f"_{variable}" in found[name]


def test_the_schema_and_the_key_file_are_judged_and_not_touched(tmp_path):
    settings = Settings(home=tmp_path / "a b#")
    Service.open(settings).database.engine.dispose()
    file = settings.home / "tunery.db"

    def status():
        before = {path: path.stat().st_mtime_ns for path in settings.home.iterdir()}
        [finding] = check_database(settings)
        assert before == {path: path.stat().st_mtime_ns for path in settings.home.iterdir()}
        return finding.status

    assert status() == "ok"
    for revision, expected in (("0001", "warn"), ("9999", "fail")):
        with closing(sqlite3.connect(file)) as connection, connection:
            connection.execute("UPDATE alembic_version SET version_num = ?", [revision])
        assert status() == expected
    file.write_bytes(b"not a database" * 100)
    assert status() == "fail"
    (settings.home / "admin.key").touch()
    (settings.home / "admin.key").chmod(0o644)
    [_, exposed] = check_storage(settings)
    assert exposed.status == "fail" and "chmod 600" in exposed.fix


def test_a_check_that_hangs_or_breaks_is_a_failure_and_holds_up_no_other():
    released = threading.Event()
    checks = {"hangs": released.wait, "breaks": lambda: 1 / 0, "well": lambda: [Finding("ok", "")]}
    rows = run_checks(checks, {"hangs": 0, "breaks": 100, "well": 100})
    released.set()
    assert [row["status"] for row in rows] == ["fail", "fail", "ok"]


@pytest.mark.parametrize(
    ("build", "error", "bfloat16", "status", "said"),
    [
        ("12.8", None, True, "ok", "has bfloat16"),
        ("13.0", None, False, "warn", "no bfloat16"),
        ("13.0", "driver too old", True, "fail", "serves CUDA 12.4, and torch is built for 13.0"),
        ("12.8", "no kernel image", True, "fail", "no kernel image"),
        (None, "not compiled", True, "fail", "not a CUDA build"),
    ],
)
def test_torchs_build_is_judged_against_the_driver(build, error, bfloat16, status, said):
    card = Device(id="GPU-1", kind="cuda", name="Card", memory_bytes=1, fast_bfloat16=bfloat16)
    *_, last = gpus.judge([card], "550.54", 12040, build, [error])
    assert last.status == status and said in last.detail


def test_a_tracker_that_is_configured_and_not_installed_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert next(check_trackers()).status == "ok"
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert "pip install '.[wandb]'" in next(check_trackers()).fix
    assert next(check_trackers()).status == "fail"


def test_a_password_is_hidden_however_a_library_quotes_it(monkeypatch):
    monkeypatch.setenv("TUNERY_BROKER_URL", "redis://:first/second@third%21@a.invalid:1/0")
    monkeypatch.setenv("WANDB_API_KEY", "the-key")
    said = "Port 'first' of third%21@a.invalid, the-key, http://me:other@b.invalid?password=x"
    assert hide_credentials(said) == (
        "Port '[hidden]' of [hidden]@a.invalid, [hidden], http://me:[hidden]@b.invalid"
        "?password=[hidden]"
    )
    assert hide_credentials("https://a-token@c.invalid") == "https://[hidden]@c.invalid"
