"""The commands that manage the team: users, keys, workers and the queue."""

import sys
import time
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from tunery.rest import call, everything

users = typer.Typer(help="Users, their limits and their usage.", no_args_is_help=True)
keys = typer.Typer(help="API keys.", no_args_is_help=True)
workers = typer.Typer(help="Live workers.", no_args_is_help=True)
Limit = Annotated[
    str | None, typer.Option(metavar="N", help="A number, or `default` for the team's limit.")
]


@users.command("add")
def add_user(
    name: str,
    admin: Annotated[bool, typer.Option("--admin", help="Let them manage everything.")] = False,
    max_queued_jobs: Limit = None,
    max_running_devices: Limit = None,
    max_stored_bytes: Limit = None,
) -> None:
    """Add a user, and print their first key."""
    limits = _limits(max_queued_jobs, max_running_devices, max_stored_bytes)
    user = call("POST", "users", json={"name": name, "is_admin": admin, "limits": limits})
    create_key(user["id"])


@users.command("set")
def change_user(
    name: str,
    admin: Annotated[bool | None, typer.Option(help="Whether they manage everything.")] = None,
    active: Annotated[bool | None, typer.Option(help="Whether their keys work.")] = None,
    max_queued_jobs: Limit = None,
    max_running_devices: Limit = None,
    max_stored_bytes: Limit = None,
) -> None:
    """Change a user's role or limits."""
    flags = {"is_admin": admin, "is_active": active}
    change: dict[str, Any] = {field: value for field, value in flags.items() if value is not None}
    change["limits"] = _limits(max_queued_jobs, max_running_devices, max_stored_bytes)
    _show_users([call("PATCH", "users", name, json=change)])


@users.command("list")
def list_users() -> None:
    """Show usage against limits."""
    _show_users(everything("users"))


@users.command("remove")
def remove_user(name: str) -> None:
    """Remove a user who owns no job and no file."""
    call("DELETE", "users", name)
    print(f"Removed {name}.")


@keys.command("create")
def create_key(
    user: Annotated[str, typer.Option(help="Whose it is.")] = "me",
    name: Annotated[str, typer.Option(help="What it is for.")] = "default",
) -> None:
    """Make a key, and print it alone on standard output."""
    key = call("POST", "keys", json={"user": user, "name": name})
    print(f"Made {key['id']} for {key['user']}. It is not shown again:", file=sys.stderr)
    print(key["secret"])


@keys.command("list")
def list_keys() -> None:
    """Show keys, without their secrets."""
    rows = (
        [k["id"], k["user"], k["name"], k["ending"], _time(k["created_at"]), _time(k["revoked_at"])]
        for k in everything("keys")
    )
    _table(["ID", "USER", "NAME", "ENDS IN", "MADE", "REVOKED"], rows)


@keys.command("revoke")
def revoke_key(key_id: str) -> None:
    """Revoke a key, by the id that `keys list` shows."""
    print(f"Revoked {call('DELETE', 'keys', key_id)['id']}.")


@workers.command("list")
def list_workers() -> None:
    """Show each device, and its jobs."""
    rows = (
        [w["id"], w["hostname"], w["is_draining"], d["name"], " ".join(d["job_ids"]) or None]
        for w in everything("workers")
        for d in w["devices"]
    )
    _table(["ID", "HOST", "DRAINING", "DEVICE", "JOBS"], rows)


@workers.command("drain")
def drain_worker(
    worker_id: str,
    now: Annotated[bool, typer.Option("--now", help="Checkpoint and requeue its jobs.")] = False,
) -> None:
    """Start no more jobs on a worker."""
    call("POST", "workers", worker_id, "drain", params={"now": now})
    print(f"{worker_id} starts no more jobs.")


@workers.command("resume")
def resume_worker(worker_id: str) -> None:
    """Let a drained worker start jobs again."""
    call("POST", "workers", worker_id, "resume")
    print(f"{worker_id} starts jobs again.")


def queue() -> None:
    """Show who runs, who waits and why."""
    fields = ["position", "id", "owner", "name", "status", "priority", "devices"]
    rows = (
        [*map(job.get, fields), _time(job["estimated_start"]), (job["reason"] or {}).get("message")]
        for job in everything("queue")
    )
    _table([*map(str.upper, fields), "STARTS ABOUT", "WHY"], rows)


def _limits(*given: str | None) -> dict[str, int | None]:
    names = ("max_queued_jobs", "max_running_devices", "max_stored_bytes")
    limits = {name: text for name, text in zip(names, given, strict=True) if text is not None}
    for name, text in limits.items():
        if text != "default" and not text.isdecimal():
            sys.exit(f"--{name.replace('_', '-')} takes a whole number, or `default`.")
    return {name: None if text == "default" else int(text) for name, text in limits.items()}


def _show_users(found: list[dict[str, Any]]) -> None:
    def row(user: dict[str, Any]) -> list[object]:
        used = []
        for name in ("queued_jobs", "running_devices", "stored_bytes"):
            most = user["limits"][f"max_{name}"]
            used.append(f"{user['usage'][name]:,}" + ("" if most is None else f" of {most:,}"))
        hours = f"{user['usage']['device_hours']:.2f}"
        return [user["name"], user["is_admin"], user["is_active"], hours, *used]

    _table(
        ["NAME", "ADMIN", "ACTIVE", "DEVICE-HOURS", "QUEUED", "DEVICES", "BYTES"], map(row, found)
    )


def _time(seconds: int | None) -> str | None:
    return None if seconds is None else time.strftime("%F %H:%M", time.localtime(seconds))


def _table(header: list[str], rows: Iterable[list[Any]]) -> None:
    lines = [header, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _cell(value: object) -> str:
    """Names are other people's text, and must not reach the terminal as control codes."""
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "no"}[value]
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
