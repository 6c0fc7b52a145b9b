"""Checks TUNERY_HOME: whether it is writable, its free space, and who may read its secrets."""

import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from core.settings import Settings
from worker.doctor.checks import Finding

_GIB = 2**30
_LITTLE_GIB, _TOO_LITTLE_GIB = 10, 0.1


def check_storage(settings: Settings) -> Iterator[Finding]:
    home = settings.home
    yield check_folder(home, "TUNERY_HOME", inside=("files", "jobs", "chats", "workers"))
    for file in (home / "admin.key", home / "encryption.key", home / "tunery.db"):
        if os.access(file, os.F_OK) and file.stat().st_mode & 0o077:
            fix = f"Run chmod 600 {shlex.quote(str(file))}"
            if file.name == "admin.key":
                fix += ". If others may have read it, delete it and restart the API."
            yield Finding("fail", f"Other users of this box may open {file}.", fix)


def check_folder(folder: Path, variable: str, inside: tuple[str, ...] = ()) -> Finding:
    if os.access(folder, os.F_OK) and not folder.is_dir():
        return Finding("fail", f"{folder} is not a folder.", f"Set {variable} to one.")
    for path in (folder, *(folder / name for name in inside)):
        if problem := why_not_writable(path):
            fix = f"Run as the service's user, give it the folder, or set {variable} to another."
            return Finding("fail", problem, fix)
    free = shutil.disk_usage(_nearest(folder)).free / _GIB
    state = "is writable" if folder.exists() else "will be made when it is needed"
    detail = f"{folder} {state}, with {free:,.1f} GiB free."
    if free >= _LITTLE_GIB:
        return Finding("ok", detail)
    fix = f"Free some space, or set {variable} to a folder on a larger disk."
    return Finding("fail" if free < _TOO_LITTLE_GIB else "warn", detail, fix)


def why_not_writable(path: Path) -> str | None:
    """Returns why the path cannot be written, or None. It makes no trial write, to leave no
    trace."""
    nearest = _nearest(path)
    if nearest != path and not nearest.is_dir():
        return f"{path} cannot be made, since {nearest} is not a folder."
    if not os.access(nearest, os.R_OK | os.W_OK | (os.X_OK if nearest.is_dir() else 0)):
        return f"This user cannot write {nearest}."
    return None


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.access(each, os.F_OK))
