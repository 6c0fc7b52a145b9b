"""A repository on the Hugging Face Hub, written to with the user's own token."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tunery.errors import TuneryError

try:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
    from huggingface_hub.errors import HfHubHTTPError
except ModuleNotFoundError as missing:
    raise TuneryError(
        "Pushing needs the hub's library, which tunery-client leaves out for its size. Run "
        "`pip install huggingface-hub` in its environment, or push from the service's machine.",
        code="missing_package",
    ) from missing


@dataclass(frozen=True)
class Repository:
    api: HfApi
    name: str
    url: str
    held: set[str]

    @classmethod
    def prepare(cls, name: str, *, is_public: bool, replace: bool) -> Self:
        """Creates the repository, or checks the existing one, before any weights are
        transferred."""
        if not (token := get_token()):
            message = "There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN."
            raise TuneryError(message, code="no_hub_token")
        api = HfApi(token=token, library_name="tunery")
        with _hub_errors():
            made = api.create_repo(name, private=not is_public, exist_ok=True)
            info = api.model_info(made.repo_id)
        if bool(info.private) == is_public:
            state, fix = ("private", "Leave out") if is_public else ("public", "Give")
            message = f"{info.id} exists, and is {state}. {fix} --public, or change it on the hub."
            raise TuneryError(message, code="hub_conflict")
        held = {file.rfilename for file in info.siblings or []} - {".gitattributes"}
        if held and not replace:
            # An old adapter or old shards beside the new model would be loaded in its place.
            message = f"{info.id} holds {len(held)} files. Give --replace, or another name."
            raise TuneryError(message, code="hub_conflict")
        return cls(api, info.id, str(made), held)

    def commit(self, files: dict[str, Path], message: str) -> str:
        """Uploads the files in one commit, so that nobody loads half a model. Returns its hash."""
        with _hub_errors():
            gone = [CommitOperationDelete(name) for name in sorted(self.held - files.keys())]
            added = [CommitOperationAdd(name, path) for name, path in files.items()]
            return self.api.create_commit(self.name, [*gone, *added], commit_message=message).oid


@contextmanager
def _hub_errors() -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        fix = " Check that your token may write there." * (status in (401, 403))
        said = (error.server_message or error.response.reason_phrase).strip().rstrip(".")
        raise TuneryError(f"The hub answers {status}: {said}.{fix}", code="hub_error") from error
    except Exception as error:  # its transports, LFS and Xet each raise their own kinds
        cause = (
            f" ({error.__cause__})" if isinstance(error, RuntimeError) and error.__cause__ else ""
        )
        raise TuneryError(
            f"The push to the hub failed: {error}{cause}", code="hub_error"
        ) from error
