"""Finding a model on the hub or on the box, pinning it, and fetching its files."""

import hashlib
import json
from pathlib import Path

from huggingface_hub import errors, snapshot_download

from core.errors import TuneryError
from core.folders import inside_roots
from core.spec.plan import ModelSource
from core.spec.protocol import Access

ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
_SAMPLED_BYTES = 2**20


def resolve(name: str, revision: str | None, access: Access, param: str) -> ModelSource:
    """Pin a hub id to its commit, or a folder to its fingerprint."""
    if name.startswith(("/", ".", "~")):
        folder = inside_roots(name, access.model_roots, "TUNERY_MODEL_ROOTS", param)
        if revision is not None:
            raise TuneryError(
                "A folder has no revisions. Leave this out.", code="invalid_value", param="revision"
            )
        listed = {Path(entry).resolve() for entry in access.remote_code if entry.startswith("/")}
        return local(folder, param, remote_code=folder in listed)
    snapshot = _download(name, revision, _SMALL_FILES, param)
    _check_is_model(snapshot, name, param)
    return ModelSource(name=name, revision=snapshot.name, remote_code=name in access.remote_code)


def local(folder: Path, param: str = "model", *, remote_code: bool = False) -> ModelSource:
    _check_is_model(folder, str(folder), param)
    digest = hashlib.sha256()
    for path in [_config_file(folder), *_present_weights(folder, str(folder))]:
        # The size and both ends: hashing every byte of a large model would take minutes.
        with path.open("rb") as file:
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode() + file.read(_SAMPLED_BYTES))
            file.seek(max(size - _SAMPLED_BYTES, 0))
            digest.update(file.read())
    return ModelSource(name=str(folder), revision=digest.hexdigest()[:40], remote_code=remote_code)


def small_files(source: ModelSource) -> Path:
    """A folder with the source's config and tokenizer."""
    if source.is_local:
        return Path(source.name)
    return _cached(source, _SMALL_FILES) or _download(source.name, source.revision, _SMALL_FILES)


def with_weights(source: ModelSource) -> Path:
    """A folder with all of the source's files, as they were when it was pinned."""
    folder = small_files(source)
    if source.is_local:
        if local(folder).revision != source.revision:
            raise TuneryError(
                f"The files in {folder} have changed since they were pinned. Put them back, or "
                "submit a new job on the new files.",
                code="model_changed",
                param="model",
            )
        return folder
    for names in _weight_files(folder):
        if not _all_present(folder, names):
            _download(source.name, source.revision, names)
        if _all_present(folder, names):
            break
    _present_weights(folder, source.name)
    return folder


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def _config_file(folder: Path) -> Path:
    return folder / (ADAPTER_CONFIG if is_adapter(folder) else "config.json")


def _check_is_model(folder: Path, name: str, param: str) -> None:
    if not _config_file(folder).is_file():
        raise TuneryError(
            f"'{name}' has no config.json or {ADAPTER_CONFIG}. Name a model in transformers' "
            "format (not GGUF), or a PEFT adapter.",
            code="model_not_found",
            param=param,
        )


def _weight_files(folder: Path) -> list[list[str]]:
    """The sets of files that could hold the weights, the preferred one first."""
    if is_adapter(folder):
        return [["adapter_model.safetensors"], ["adapter_model.bin"]]
    sets = []
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{name}.index.json"
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else [name]
        sets.append(sorted(set(shards)))
    return sets


def _all_present(folder: Path, names: list[str]) -> bool:
    return all((folder / name).is_file() for name in names)


def _present_weights(folder: Path, name: str) -> list[Path]:
    for names in _weight_files(folder):
        if _all_present(folder, names):
            return [folder / file for file in names]
    missing = next(file for file in _weight_files(folder)[0] if not (folder / file).is_file())
    raise TuneryError(
        f"'{name}' lacks the weights file {missing}. Copy or upload the model whole.",
        code="model_not_found",
        param="model",
    )


def _cached(source: ModelSource, patterns: list[str]) -> Path | None:
    try:
        folder = _snapshot(source.name, source.revision, patterns, local_files_only=True)
    except errors.LocalEntryNotFoundError:
        return None
    return folder if _config_file(folder).is_file() else None


def _snapshot(name: str, revision: str | None, patterns: list[str], local_files_only: bool) -> Path:
    folder = snapshot_download(
        name,
        revision=revision,
        allow_patterns=patterns,
        ignore_patterns=["*/*.json", "*/*.txt", "*/*.model"],
        local_files_only=local_files_only,
    )
    return Path(folder)


def _download(name: str, revision: str | None, patterns: list[str], param: str = "model") -> Path:
    try:
        return _snapshot(name, revision, patterns, local_files_only=False)
    except errors.GatedRepoError:
        code = "model_gated"
        problem = "is gated. Accept its terms on the hub, and set HF_TOKEN on the worker."
    except errors.RevisionNotFoundError:
        code, param = "model_not_found", "revision"
        problem = f"has no revision '{revision}'. Give a branch, tag or commit that it has."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        code = "model_not_found"
        problem = (
            "is not a model on the hub. Check the spelling (owner/name). A private model needs "
            "HF_TOKEN on the worker, and a folder needs its absolute path."
        )
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        code = "model_not_found"
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = (
            f"is not in the worker's cache, and the hub did not give it ({cause}). Check the name, "
            "and the worker's network and HF_TOKEN."
        )
    raise TuneryError(f"'{name}' {problem}", code=code, param=param)
