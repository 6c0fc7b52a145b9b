"""The command doctor, which checks the box and then the connection to the service."""

import json
import os
import subprocess
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from tunery import installation
from tunery.commands import base, output, tables
from tunery.commands.service import module
from tunery.connection import find_url, home, is_loopback, named_url
from tunery.errors import AuthenticationError, TuneryError

Check = dict[str, Any]
_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


def doctor(
    box: Annotated[
        bool | None,
        typer.Option(help="Check this machine too. By default yes, unless it is only a client."),
    ] = None,
    self_test: Annotated[
        bool,
        typer.Option(
            "--self-test", help="Instead, run a few minutes of real jobs on a random model."
        ),
    ] = False,
    devices: Annotated[
        str | None, typer.Option(help="With --self-test: `cpu`, or GPU numbers such as 0,2.")
    ] = None,
) -> None:
    """Check the box and the service, and suggest fixes.

    The box: its settings, database, broker, storage, GPUs and access to the hub. The service: its
    URL, your key, and its workers. The exit code is 1 if a check fails.

    --self-test proves that the box trains: it runs LoRA, QLoRA, DPO, GRPO, a resume, an export and
    two GPUs if there are two, and shows their speed and their estimated and real memory.
    """
    if self_test:
        from tunery.commands.self_test import run_self_test

        raise typer.Exit(0 if run_self_test(devices) else base.REFUSED)
    if devices is not None:
        raise typer.BadParameter("It needs --self-test.", param_hint="--devices")
    with output.busy("Checking"):
        checks = _check_box() if (_is_box() if box is None else box) else []
        if installation.has_both():
            checks.append(_check("install", "warn", installation.OVERLAP, installation.OVERLAP_FIX))
        checks += _check_service()
    tables.table([], (row for check in checks for row in _rows(check)))
    is_ok = all(check["status"] != "fail" for check in checks)
    output.emit({"ok": is_ok, "checks": checks})
    raise typer.Exit(0 if is_ok else base.REFUSED)


def _rows(check: Check) -> Iterator[list[str]]:
    status = check["status"] if check["status"] == "ok" else check["status"].upper()
    yield [output.styled(status, fg=_COLOURS.get(check["status"])), check["name"], check["detail"]]
    if check["mend"]:
        yield ["", "", check["mend"]]


def _is_box() -> bool:
    if not installation.has_service():
        return False
    try:
        is_here = is_loopback(find_url())
    except TuneryError:
        is_here = False
    return is_here or home().exists() or bool(os.environ.get("TUNERY_DATABASE_URL"))


def _check_box() -> list[Check]:
    done = subprocess.run(module("worker.doctor"), capture_output=True, text=True)
    try:
        return list(json.loads(done.stdout)["checks"])
    except (ValueError, KeyError):
        said = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        return [_check("box", "fail", f"Its checks did not run: {said}", "Install Tunery anew.")]


def _check_service() -> Iterator[Check]:
    try:
        client = base.connect(timeout=10, retry_seconds=0)
        user = client.request("GET", "/users/me")
        workers = list(client.pages("/workers"))
    except TuneryError as error:
        name = "key" if isinstance(error, AuthenticationError) else "service"
        # Only a warning, because a box may be checked before its service has ever started.
        is_unstarted = error.code in ("not_running", "no_api_key") and not named_url()
        cause, _, fix = error.message.partition(". ")
        yield _check(name, "warn" if is_unstarted else "fail", f"{cause.rstrip('.')}.", fix)
        return
    yield _check("service", "ok", f"Tunery answers at {client.url}.")
    yield _check("key", "ok", f"It is {user['name']}'s, from {client.connection.key_source}.")
    devices = [d["name"] for w in workers if not w["is_draining"] for d in w["devices"]]
    if devices:
        yield _check("workers", "ok", f"{len(workers)} live, with {', '.join(devices)}.")
    elif workers:
        yield _check("workers", "warn", "All are draining.", "Run `tunery workers resume ID`.")
    else:
        yield _check("workers", "fail", "None is running.", "Start `tunery worker` on the box.")


def _check(name: str, status: str, detail: str, fix: str | None = None) -> Check:
    return {"name": name, "status": status, "detail": detail, "mend": fix or None}
