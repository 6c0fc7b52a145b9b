"""Downloading from the Hugging Face Hub: retries, progress, and errors that name the cause."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils import filter_repo_objects, tqdm, validate_repo_id

from core.errors import TuneryError, explain
from core.models.hub_records import noting_downloads
from core.protocol.tasks import Note, Reporter

# The seconds between tries. A user waits for a plan, so it gives up early, while a queued job can
# wait for an outage to end.
SHORT_WAITS = (1, 2, 4)
LONG_WAITS = (2, 4, 8, 16, 32, 60, 60, 60, 60)
PROGRESS_SECONDS = 10
ANSWER_SECONDS = 10
_TRANSIENT_STATUSES = (408, 429)
_A_TOKEN = "your token (`tunery hub-token set`) or HF_TOKEN on the worker"
logger = logging.getLogger("tunery")


@dataclass(frozen=True)
class Files:
    """Some of a repository's files, as glob patterns."""

    allow: tuple[str, ...]
    ignore: tuple[str, ...] = ()


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Returns the revision's folder in the cache, however few files it holds."""
    try:
        return Path(snapshot_download(name, revision=revision, local_files_only=True))
    except errors.IncompleteSnapshotError as error:
        return Path(error.snapshot_path)
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return None


def missing_files(name: str, snapshot: Path, files: Files) -> dict[str, int] | None:
    """Returns the size of each file that the snapshot lacks, or None if no listing is cached."""
    try:
        sizes = {f.path: f.size for f in get_cached_repo_tree(name, revision=snapshot.name)}
    except errors.CachedRepoTreeNotFoundError:
        return None
    wanted = filter_repo_objects(
        sizes, allow_patterns=list(files.allow), ignore_patterns=list(files.ignore)
    )
    return {path: sizes[path] for path in wanted if not (snapshot / path).is_file()}


def download_if_reachable(name: str, revision: str | None, files: Files) -> Path | None:
    """Tries to download once, and returns None on failure. It is for callers that have a cache."""
    try:
        # A download retries for half a minute by itself, so first see whether the hub answers.
        HfApi().repo_info(name, revision=revision, timeout=ANSWER_SECONDS)
        return _snapshot(name, revision, files, None)
    except errors.RevisionNotFoundError as error:
        raise _refusal(error, name, revision, "revision") from error
    except Exception as error:  # the library's errors have no common base
        if not constants.HF_HUB_OFFLINE:
            logger.warning("Using the cached files of %s. The hub: %s", name, cause(error))
        return None


def download(
    name: str,
    revision: str | None,
    files: Files,
    *,
    waits: tuple[float, ...],
    param: str = "model",
    report: Reporter | None = None,
) -> Path:
    """Downloads the files. After a transient error it retries, once for each of `waits`."""
    for wait in (*waits, None):
        try:
            folder = _snapshot(name, revision, files, report)
        except Exception as error:
            if wait is None or not _is_transient(error):
                raise _refusal(error, name, revision, param) from error
            pause = max(wait, min(_retry_after(error), 2 * max(waits)))
            if report:
                message = f"Downloading {name} failed ({cause(error)}). Retrying in {pause:g} s."
                report(Note(type="download_retry", level="warn", message=message))
            time.sleep(pause)
        else:
            break
    return folder


def _snapshot(name: str, revision: str | None, files: Files, report: Reporter | None) -> Path:
    bar = _progress_bar(_Progress(name, revision, files, report).add) if report else None
    validate_repo_id(name)
    with noting_downloads(name):
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(files.allow),
            ignore_patterns=list(files.ignore),
            tqdm_class=bar,
        )
    return Path(folder)


class _Progress:
    """Reports the bytes that the download threads have written, every few seconds."""

    def __init__(self, name: str, revision: str | None, files: Files, report: Reporter) -> None:
        snapshot = cached_snapshot(name, revision)
        missing = missing_files(name, snapshot, files) if snapshot else None
        self._total = sum(missing.values()) if missing else 0
        self._name, self._report, self._lock = name, report, threading.Lock()
        self._done, self._reported_at = 0, 0.0
        self.add(0)

    def add(self, size: int) -> None:
        with self._lock:
            self._done += size
            is_due = time.monotonic() - self._reported_at >= PROGRESS_SECONDS
            if not self._total or not (is_due or (size and self._done >= self._total)):
                return
            self._reported_at = time.monotonic()
            done, total = min(self._done, self._total), self._total
            message = f"Downloading {self._name}: {done / total:.0%} of {total / 2**30:.2f} GiB."
            data = {"model": self._name, "bytes": done, "total_bytes": total}
            self._report(Note(type="download", message=message, data=data))


def _progress_bar(add: Callable[[int], None]) -> type[tqdm]:
    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            # The download's other two bars count files, and bytes on the network.
            self._counts_written = options.get("name") == "huggingface_hub.snapshot_download"
            super().__init__(*args, **options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            if self._counts_written:
                add(int(n or 0))

    return Bar


def _root(error: BaseException) -> BaseException:
    """Returns the hub's own error, which the library reports as a file missing from the cache."""
    return (
        (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    )


def _is_transient(error: Exception) -> bool:
    root = _root(error)
    if isinstance(root, errors.HfHubHTTPError):
        return root.response.is_server_error or root.response.status_code in _TRANSIENT_STATUSES
    return not (
        constants.HF_HUB_OFFLINE or isinstance(root, errors.HFValidationError) or _is_local(root)
    )


def _is_local(error: BaseException) -> bool:
    """Whether the error comes from the cache's disk. A failed file operation has a file name."""
    is_of_file = isinstance(error, OSError) and error.filename is not None
    return is_of_file or explain(error).code == "disk_full"


def _retry_after(error: Exception) -> float:
    root = _root(error)
    is_answer = isinstance(root, errors.HfHubHTTPError)
    seconds = root.response.headers.get("retry-after", "") if is_answer else ""  # type: ignore[attr-defined]
    return int(seconds) if seconds.isdecimal() else 0


def cause(error: BaseException) -> str:
    """Says in a few words why a request to the hub failed."""
    root = _root(error)
    if isinstance(root, errors.HfHubHTTPError):
        return f"HTTP {root.response.status_code} {root.response.reason_phrase}"
    return str(root).strip().partition("\n")[0][:200].rstrip(".") or type(root).__name__


def _refusal(error: Exception, name: str, revision: str | None, param: str) -> TuneryError:
    root, code = _root(error), "model_not_found"
    if explain(error).code == "disk_full":
        return explain(error)
    if isinstance(root, errors.GatedRepoError):
        code = "model_gated"
        problem = f"is gated. Accept its terms on the hub. It also needs {_A_TOKEN}."
    elif isinstance(root, errors.RevisionNotFoundError):
        param = "revision"
        problem = f"has no revision '{revision}'. Give a branch, tag or commit that it has."
    elif isinstance(root, errors.RepositoryNotFoundError | errors.HFValidationError):
        problem = (
            "is not a model on the hub, nor an alias. Check the spelling (owner/name). A private "
            f"model needs {_A_TOKEN}, and a folder needs its absolute path."
        )
    elif constants.HF_HUB_OFFLINE:
        problem = (
            "is not in the worker's cache, and HF_HUB_OFFLINE is set there. Check the name, and "
            f"run `hf download {name}` as the worker's user, or unset HF_HUB_OFFLINE."
        )
    elif _is_local(root):
        code = "download_failed"
        problem = f"cannot be written to the worker's cache ({cause(error)}). Check HF_HOME."
    elif _is_transient(error):
        code = "download_failed"
        problem = (
            f"could not be downloaded in several tries ({cause(error)}). Check the worker's "
            "network and the hub's status, and retry. The files that arrived whole are kept."
        )
    else:
        problem = (
            f"is not in the worker's cache, and the hub refused it ({cause(error)}). Check the "
            "name, and your stored token or else the worker's HF_TOKEN."
        )
    return TuneryError(f"'{name}' {problem}", code=code, param=param)
