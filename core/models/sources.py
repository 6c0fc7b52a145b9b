"""Finding a model on the hub or on the box, pinning it, and fetching its files."""

import json
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from huggingface_hub import constants

from core.errors import TuneryError
from core.folders import MANIFEST, inside_roots
from core.models import fingerprint, hub, hub_access, hub_records
from core.protocol.tasks import Access, Reporter
from core.spec.plan import ModelSource

ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = hub.Files(
    allow=("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"),
    ignore=("*/*.json", "*/*.txt", "*/*.model"),
)
# Without one of these a model may still load, and would be trained on other tokens or weights.
_ESSENTIAL_FILES = hub.Files(
    allow=("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "tunery.json")
)
_WEIGHT_SUFFIXES = (
    "safetensors bin pt pth ckpt h5 keras msgpack npz ot gguf ggml llamafile onnx onnx_data "
    "tflite litertlm task mlmodel nemo zip tar tar.gz index.json"
)
_SIDE_FILES = hub.Files(
    allow=("*",),
    ignore=(
        *(f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES.split()),
        *("*/*", ".*", "README.md"),
        *(MANIFEST, "tunery.json", "trainer_state.json", "best.json"),  # of an export or checkpoint
    ),
)


def resolve(name: str, revision: str | None, access: Access, param: str) -> ModelSource:
    """Pins a hub id to its commit, or a folder to its fingerprint."""
    if name.startswith(("/", ".", "~")):
        folder = inside_roots(name, access.model_roots, "TUNERY_MODEL_ROOTS", param)
        hub_access.check_path(folder, param)
        if revision is not None:
            raise TuneryError(
                "A folder has no revisions. Leave this out.", code="invalid_value", param="revision"
            )
        listed = {Path(entry).resolve() for entry in access.remote_code if entry.startswith("/")}
        return local(folder, param, remote_code=folder in listed)
    hub_access.admit(name, param=param)
    cached = _usable_snapshot(name, revision)
    if cached and cached.name == revision:
        snapshot = _completed(name, cached, _SMALL_FILES)
    elif cached:
        snapshot = hub.download_if_reachable(name, revision, _SMALL_FILES) or cached
    else:
        snapshot = _download_small_files(name, revision, param)
    _check_is_model(snapshot, name, param)
    return ModelSource(name=name, revision=snapshot.name, remote_code=name in access.remote_code)


def local(folder: Path, param: str = "model", *, remote_code: bool = False) -> ModelSource:
    """Pins a model in a local folder to its fingerprint."""
    revision = fingerprint.fingerprint(_pinned_files(folder, param))
    return ModelSource(name=str(folder), revision=revision, remote_code=remote_code)


def has_fingerprint(folder: Path, recorded: str) -> bool:
    """Returns whether the folder holds the model that was pinned, by this or an earlier release."""
    return fingerprint.matches(_pinned_files(folder, "model"), recorded)


def _pinned_files(folder: Path, param: str) -> list[Path]:
    _check_is_model(folder, str(folder), param)
    return [_config_file(folder), *_present_weights(folder, str(folder))]


def small_files(source: ModelSource) -> Path:
    """Returns a folder with the source's config and tokenizer, downloading them if needed."""
    if source.is_local:
        hub_access.check_path(Path(source.name), "model")
        return Path(source.name)
    hub_access.admit(source.name)
    hub_records.note_use(source.name, source.revision)
    if cached := _usable_snapshot(source.name, source.revision):
        return _completed(source.name, cached, _SMALL_FILES)
    return _download_small_files(source.name, source.revision, "model")


def with_weights(source: ModelSource, report: Reporter | None = None) -> Path:
    """Returns a folder with all of the source's pinned files, downloading them if needed."""
    folder = small_files(source)
    if source.is_local:
        if not has_fingerprint(folder, source.revision):
            raise TuneryError(
                f"The files in {folder} have changed since they were pinned. Put them back, or "
                "submit a new job on the new files.",
                code="model_changed",
                param="model",
            )
        return folder
    for names in _weight_files(folder):
        if not _all_present(folder, names):
            files = hub.Files(tuple(names))
            hub.download(source.name, source.revision, files, waits=hub.LONG_WAITS, report=report)
            _completed(source.name, folder, _SIDE_FILES)
        if _all_present(folder, names):
            break
    _present_weights(folder, source.name)
    return folder


def weight_files(source: ModelSource) -> list[Path]:
    """Returns the files that the source's weights are loaded from."""
    return _present_weights(with_weights(source), source.name)


def side_files(source: ModelSource) -> list[Path]:
    """Returns the top-level files that an export copies: config, tokenizer, licence and code.

    If the hub cannot be reached, these are the ones that the cache holds.
    """
    if not source.is_local:
        _completed(source.name, small_files(source), _SIDE_FILES)
    return cached_side_files(source)


def cached_side_files(source: ModelSource) -> list[Path]:
    """Returns those of the side files that are on the box already."""
    folder = small_files(source)
    return [
        path
        for path in sorted(folder.iterdir())
        if path.is_file() and not any(fnmatch(path.name, name) for name in _SIDE_FILES.ignore)
    ]


def has_weights(source: ModelSource) -> bool:
    """Returns whether the source's weights can be read without a download."""
    folder = small_files(source)
    return any(_all_present(folder, names) for names in _weight_files(folder))


def bytes_to_download(source: ModelSource) -> int:
    """Returns the size of the source's weights that are not in the cache yet."""
    folder = small_files(source)
    choices = _weight_files(folder)
    if source.is_local or any(_all_present(folder, names) for names in choices):
        return 0
    missing = (hub.missing_files(source.name, folder, hub.Files(tuple(c))) for c in choices)
    return next((sum(sizes.values()) for sizes in missing if sizes), 0)


def weight_bytes(source: ModelSource) -> int:
    """Returns the size of the source's weights, downloaded or not."""
    folder = small_files(source)
    choices = _weight_files(folder)
    names = next((names for names in choices if _all_present(folder, names)), choices[0])
    present = [folder / name for name in names if (folder / name).is_file()]
    return sum(path.stat().st_size for path in present) + bytes_to_download(source)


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
    """Returns the sets of files that could hold the weights, the preferred one first."""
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


def _usable_snapshot(name: str, revision: str | None) -> Path | None:
    """Returns the cached folder if it has the essential files, or else None. transformers caches
    only the files that it reads, so a licence or a second copy of the vocabulary may be missing.
    """
    folder = hub.cached_snapshot(name, revision)
    if folder is None or not _config_file(folder).is_file():
        return None
    return None if hub.missing_files(name, folder, _ESSENTIAL_FILES) else folder


def _completed(name: str, snapshot: Path, files: hub.Files) -> Path:
    """Tries to download the files that the snapshot lacks, and returns it even if that fails."""
    missing = hub.missing_files(name, snapshot, files)
    if missing or missing is None:
        _try_download_once(name, snapshot, files)
    return snapshot


@cache  # a hub that does not answer costs each process one wait
def _try_download_once(name: str, snapshot: Path, files: hub.Files) -> None:
    hub.download_if_reachable(name, snapshot.name, files)


def _download_small_files(name: str, revision: str | None, param: str) -> Path:
    partial = hub.cached_snapshot(name, revision) if constants.HF_HUB_OFFLINE else None
    if partial and (missing := hub.missing_files(name, partial, _ESSENTIAL_FILES)):
        raise TuneryError(
            f"The worker's cache of '{name}' lacks {' and '.join(missing)}, and HF_HUB_OFFLINE is "
            f"set there. Run `hf download {name}` as the worker's user, or unset HF_HUB_OFFLINE.",
            code="model_not_found",
            param=param,
        )
    return hub.download(name, revision, _SMALL_FILES, waits=hub.SHORT_WAITS, param=param)
