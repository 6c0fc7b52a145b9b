"""The process behind `tunery doctor`, which checks that this box can run the service."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from core.credentials import hide_credentials
from worker.doctor.checks import Finding, first_line, gpus
from worker.doctor.checks.hub import check_hub
from worker.doctor.checks.llama_cpp import check_llama_cpp
from worker.doctor.checks.servers import check_broker, check_database
from worker.doctor.checks.settings import check_settings, check_trackers, usable_settings
from worker.doctor.checks.storage import check_storage

SECONDS = 30
Check = Callable[[], Iterable[Finding]]


def main() -> None:
    """Runs the checks and prints their results as JSON, for the command to display."""
    # Each check reads the settings under its own deadline, because resolving a path can hang.
    checks: dict[str, Check] = {
        "settings": check_settings,
        "database": lambda: check_database(usable_settings()),
        "broker": lambda: check_broker(usable_settings()),
        "storage": lambda: check_storage(usable_settings()),
        "gpus": gpus.check_gpus,
        "hub": check_hub,
        "trackers": check_trackers,
        "llama.cpp": lambda: check_llama_cpp(usable_settings()),
    }
    rows = run_checks(checks, dict.fromkeys(checks, SECONDS) | {"gpus": gpus.SECONDS})
    is_ok = all(row["status"] != "fail" for row in rows)
    print(json.dumps({"ok": is_ok, "checks": rows}), flush=True)
    os._exit(0 if is_ok else 1)  # a check may still hang


def run_checks(checks: dict[str, Check], seconds: dict[str, int]) -> list[dict[str, Any]]:
    """Runs the checks in parallel, and returns a row for each finding.

    Each check has a deadline here, because a dead mount or a stuck driver ignores timeouts.
    """
    found: dict[str, list[Finding]] = {}

    def run(name: str) -> None:
        try:
            found[name] = list(checks[name]())
        except Exception as error:
            fix = "Fix what this names, and run the doctor again."
            found[name] = [Finding("fail", f"The check broke off: {first_line(error)}.", fix)]

    began, rows = time.monotonic(), []
    threads = {name: threading.Thread(target=run, args=[name], daemon=True) for name in checks}
    for thread in threads.values():
        thread.start()
    for name, thread in threads.items():
        thread.join(max(began + seconds[name] - time.monotonic(), 0))
        fix = "Look for a server, a mount or a driver that hangs."
        late = Finding("fail", f"No answer within {seconds[name]} s.", fix)
        rows += [_row(name, finding) for finding in found.get(name, [late])]
    return rows


def _row(name: str, finding: Finding) -> dict[str, Any]:
    detail = hide_credentials(finding.detail).encode(errors="backslashreplace").decode()
    return {"name": name, "status": finding.status, "detail": detail, "mend": finding.fix}


if __name__ == "__main__":
    main()
