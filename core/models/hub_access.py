"""Keeps what one user's token has downloaded from users whom the hub would refuse.

All users share one cache, which checks nothing. So before a user's own token downloads a repository
that is not public, the repository is recorded as restricted. From then on the hub is asked about
each user of it. While the hub cannot be reached, its last answer for that token stands.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import validate_repo_id

from core.errors import TuneryError
from core.models import hub
from core.models.hub_records import Repository, RepoType, current_user, noting_downloads
from core.protocol.hub import HubUser
from core.spec.plan import ModelSource, Start

Item = TypeVar("Item")
ANSWER_KEPT_SECONDS = 60
_REFUSED_STATUSES = (401, 403, 404)
# A gated repository shows its card and its list of files to anyone, so a file is asked for.
_GUARDED_FILE = {"model": "config.json", "dataset": ".gitattributes"}
_Token = str | bool | None  # as the hub's library takes it: None for the worker's, False for none
_answers: dict[tuple[Repository, _Token], tuple[float, Exception | None]] = {}


def admit(name: str, repo_type: RepoType = "model", param: str | None = "model") -> None:
    """Raises unless the current user may use a hub id. Call it before the cache or a download."""
    user = current_user()
    if user is None or not _is_hub_id(name):
        return
    repository = Repository(user.records, repo_type, name)
    if user.token and not repository.is_restricted and not constants.HF_HUB_OFFLINE:
        _restrict_unless_public(repository, user.token, param)
    _check(repository, user.token, param)


def check_path(path: Path, param: str | None = None, user: HubUser | None = None) -> None:
    """Raises if a path leads into, or holds, a cached repository that the user may not use."""
    user, path = user or current_user(), path.resolve()
    cache = Path(constants.HF_HUB_CACHE).resolve()
    if user is None or not (path.is_relative_to(cache) or cache.is_relative_to(path)):
        return
    for records in user.records.glob("*"):
        repository = Repository.of_folder(user.records, records.name)
        if repository and repository.is_restricted and _overlap(repository, path):
            _check(repository, user.token, param)


def check_sources(*sources: ModelSource | None, user: HubUser | None = None) -> None:
    """Raises unless the user may use these models, of which a job's weights may be a copy."""
    user = user or current_user()
    for source in filter(None, sources):
        if source.is_local:
            check_path(Path(source.name), "model", user)
        elif user and _is_hub_id(source.name):
            _check(Repository(user.records, "model", source.name), user.token, "model")


def check_start(start: Start) -> None:
    check_sources(start.base, start.adapter, start.origin)


def guarded_rows(location: str, rows: Iterator[Item]) -> Iterator[Item]:
    """Yields the rows of a data set, given by hub id or folder, if the current user may read it."""
    if location.startswith("/"):
        check_path(Path(location))
    if not _is_hub_id(location):
        yield from rows
        return
    admit(location, "dataset", None)
    with noting_downloads(location, "dataset"):
        yield from rows


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:  # the download refuses it, with the fix
        return False
    return True


def _overlap(repository: Repository, path: Path) -> bool:
    """Whether a path is in the repository or holds any of it. Its blobs may be stored elsewhere."""
    parts = [part.resolve() for part in (repository.cached, *repository.cached.glob("blobs/*"))]
    return any(path.is_relative_to(part) or part.is_relative_to(path) for part in parts)


def _restrict_unless_public(repository: Repository, token: str, param: str | None) -> None:
    for wait in (*hub.SHORT_WAITS, None):
        error = _ask(repository, False)
        if error is None:
            return
        if _is_refusal(error) and (error := _ask(repository, token)) is None:
            repository.restrict()
            return
        # If more than its card is cached already, the whole team has it.
        if any(repository.cached.glob("snapshots/*/*config.json")):
            return
        if wait is None or _is_refusal(error):
            raise _refusal(repository, token, error, param)
        time.sleep(wait)
        _answers.clear()


def _check(repository: Repository, token: str | None, param: str | None) -> None:
    if not repository.is_restricted:
        return
    error = _ask(repository, token)
    if error is None or _is_refusal(error):
        repository.note_answer(token, is_open=error is None)
    if error and not repository.was_opened_by(token):
        raise _refusal(repository, token, error, param)


def _ask(repository: Repository, token: _Token) -> Exception | None:
    """Asks the hub whether the token may download the repository, and returns its error if any.

    A refusal is not kept, so that a user who has just accepted a model's terms can go on.
    """
    asked_at, error = _answers.get((repository, token), (None, None))
    if asked_at is None or time.monotonic() - asked_at > ANSWER_KEPT_SECONDS or _is_refusal(error):
        error = _ask_now(repository, token)
        _answers[repository, token] = time.monotonic(), error
    return error


def _ask_now(repository: Repository, token: _Token) -> Exception | None:
    name, kind, seconds = repository.name, repository.type, hub.ANSWER_SECONDS
    try:
        commit = HfApi().repo_info(name, repo_type=kind, token=token, timeout=seconds).sha
        url = hf_hub_url(name, _GUARDED_FILE[kind], repo_type=kind, revision=commit)
        get_hf_file_metadata(url, token=token, timeout=seconds)
    except errors.RemoteEntryNotFoundError:  # the hub says so only to those whom it lets in
        return None
    except Exception as error:  # the library's errors have no common base
        return error
    return None


def _is_refusal(error: Exception | None) -> bool:
    is_answer = isinstance(error, errors.HfHubHTTPError)
    return is_answer and error.response.status_code in _REFUSED_STATUSES  # type: ignore[union-attr]


def _refusal(
    repository: Repository, token: str | None, error: Exception, param: str | None
) -> TuneryError:
    store = "store a token that may read it with `tunery hub-token set`"
    if not _is_refusal(error):
        code = "download_failed"
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else hub.cause(error)
        problem = (
            f"cannot be used until the hub confirms that you may read it ({cause}). Try again "
            "when the worker can reach the hub."
        )
    elif isinstance(error, errors.GatedRepoError):
        code, problem = "model_gated", f"is gated. Accept its terms on the hub, and {store}."
    else:
        code = "model_not_found"
        whom = "your token" if token else "you"
        problem = (
            f"is not on the hub, or is private, or the hub refuses {whom}. Check the spelling "
            f"(owner/name), or {store}."
        )
    if repository.type == "dataset" and code != "download_failed":
        code = "unreadable_dataset"
    return TuneryError(f"'{repository.name}' {problem}", code=code, param=param)
