"""`tunery doctor --self-test`: runs real jobs on a temporary service, and tabulates the results."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from tunery.client import Client
from tunery.commands import output, tables
from tunery.commands.self_test_cases import Cases, Result
from tunery.commands.service import module
from tunery.errors import TuneryError

_HEADER = ["TEST", "RESULT", "TIME", "TOKENS/S", "ESTIMATED", "REAL", "REAL/EST", "DETAIL"]


def run_self_test(devices: str | None) -> bool:
    """Runs the cases, prints their table, and returns whether all passed."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the service is stopped too
    with tempfile.TemporaryDirectory(prefix="tunery-self-test-") as name:
        folder = Path(name).resolve()
        with _own_service(folder, devices) as client:
            [worker] = client.pages("/workers")
            names = [device["name"] for device in worker["devices"]]
            output.remark(f"Running real jobs on {', '.join(names)}. This takes a few minutes.")
            is_gpu = worker["devices"][0]["kind"] == "cuda"
            with output.busy("Writing a random model"):
                _write_model(folder / "model", "large" if is_gpu else "small")
            results = []
            for title, case in Cases(client, folder, 256 if is_gpu else 16).for_devices(worker):
                with output.busy(title):
                    results.append(case())
    tables.table(_HEADER, map(_row, results))
    is_ok = all(result.ok for result in results)
    output.emit({"ok": is_ok, "devices": names, "tests": list(map(asdict, results))})
    return is_ok


@contextmanager
def _own_service(folder: Path, devices: str | None) -> Iterator[Client]:
    """Starts a service with its own home, key and port, which touches nothing of the team's."""
    key, log = secrets.token_hex(24), folder / "service.log"
    environment = {k: v for k, v in os.environ.items() if not k.upper().startswith("TUNERY_")} | {
        "TUNERY_HOME": str(folder / "home"),
        "TUNERY_MODEL_ROOTS": str(folder),
        "TUNERY_ADMIN_KEY": key,
        "HF_HUB_OFFLINE": "1",
    }
    chosen = [] if devices is None else [f"--devices={devices}"]
    command = module("tunery", "serve", "--port=0", "--json", *chosen)
    with (
        log.open("wb") as errors,
        subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=errors
        ) as service,
    ):
        try:
            assert service.stdout
            with output.busy("Starting a service for the test"):
                announced = service.stdout.readline()
                url = json.loads(announced)["url"] if announced else None
                if url is None or not _await_worker(url, key, service):
                    said = log.read_text(errors="replace").strip().splitlines()[-3:]
                    message = " ".join(["The test's service did not start.", *said])
                    raise TuneryError(message, code="self_test_failed")
            with Client(url, key) as client:
                yield client
        finally:
            service.terminate()


def _await_worker(url: str, key: str, service: subprocess.Popen[bytes]) -> bool:
    """Waits for the worker, and returns whether it started. It exits if it can use no GPU."""
    with Client(url, key, retry_seconds=0) as asking:
        for _ in range(1200):
            with suppress(TuneryError):  # the API is starting, or stopping
                if list(asking.pages("/workers")):
                    return True
            with suppress(subprocess.TimeoutExpired):
                service.wait(0.25)
                break
    return False


def _write_model(folder: Path, size: str) -> None:
    command = module("worker.doctor.random_model", str(folder), size)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2]
        message = f"The test's model could not be written: {said}. TMPDIR says where it goes."
        raise TuneryError(message, code="self_test_failed")


def _row(result: Result) -> list[str | None]:
    estimated, real = result.estimated_memory_bytes, result.peak_memory_bytes
    return [
        result.name,
        output.styled("ok" if result.ok else "FAIL", fg="green" if result.ok else "red"),
        output.duration(result.seconds),
        f"{result.tokens_per_second:,.0f}" if result.tokens_per_second else None,
        output.size(estimated) if estimated else None,
        output.size(real) if real else None,
        f"{real / estimated:.2f}" if real and estimated else None,
        result.detail,
    ]
