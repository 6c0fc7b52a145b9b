"""Refuses an adapter whose files are missing or damaged, or that was made for another base.

Such an adapter may have all the right shapes and still give a model that writes nonsense.
"""

from pathlib import Path

from core.errors import TuneryError
from core.folders import read_manifest, sha256_of
from core.models.provenance import Provenance
from core.models.sources import ADAPTER_CONFIG, has_fingerprint, is_adapter
from core.spec.plan import ModelSource

_WEIGHTS = "adapter_model.safetensors"


def check_still_there(folder: Path, name: str) -> None:
    """Raises if the folder of a job's or a checkpoint's weights no longer holds them."""
    if not is_adapter(folder) and not (folder / "config.json").is_file():
        raise _damaged(f"The adapter or model of {name} is missing from {folder}")


def check_not_half_an_adapter(folder: Path) -> None:
    """Raises if the folder has an adapter's weights but not its config.

    If it also holds a whole model, that would be loaded and the adapter silently ignored.
    """
    has_weights = (folder / _WEIGHTS).is_file() or (folder / "adapter_model.bin").is_file()
    if has_weights and not is_adapter(folder):
        raise _damaged(f"The adapter in {folder} lacks its {ADAPTER_CONFIG}")


def check_adapter_files(folder: Path) -> None:
    """Checks an adapter's weights against its manifest.

    Every adapter that Tunery wrote has a manifest, even after it has been downloaded.
    """
    try:
        expected = read_manifest(folder).files[_WEIGHTS]
    except (OSError, ValueError, KeyError):
        return  # made elsewhere: loading checks each tensor's name and shape
    if not (folder / _WEIGHTS).is_file():
        raise _damaged(f"The adapter in {folder} lacks its {_WEIGHTS}")
    if sha256_of(folder / _WEIGHTS) != expected.sha256:
        raise _damaged(
            f"The adapter in {folder} is damaged: {_WEIGHTS} does not match its checksum in "
            "manifest.json"
        )


def check_own_base(record: Provenance | None, base: ModelSource) -> None:
    """Refuses a base other than the one that the adapter records.

    A folder's fingerprint cannot be compared with a commit, so that case passes.
    """
    own = record.base if record else None
    if own is None or own.is_local != base.is_local or own.revision == base.revision:
        return
    if base.is_local and has_fingerprint(Path(base.name), own.revision):
        return  # an earlier release recorded the same files in its own form
    if own.is_local or own.name != base.name:
        raise TuneryError(
            f"The adapter was made for another base: '{own.name}' at {own.revision[:12]}, and not "
            f"'{base.name}' at {base.revision[:12]}. Give that model, or a copy, as `base_model`.",
            code="adapter_mismatch",
            param="model",
        )


def _damaged(problem: str) -> TuneryError:
    return TuneryError(
        f"{problem}. Restore it from a backup, or name another checkpoint.",
        code="model_damaged",
        param="model",
    )
