"""The fields of a spec that may name something on the caller's own disk."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tunery.errors import TuneryError
from tunery.packing import table_with_images

DATA_FIELDS = ("data.train", "data.eval")
MODEL_FIELDS = ("model", "base_model", "algorithm.baseline")
STDIN = "/dev/stdin"
"""Stands for standard input, also on Windows, which has no such file."""


def anchored(spec: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Returns a copy of the spec as plain JSON, with local paths resolved against `folder`."""
    try:
        copy: dict[str, Any] = json.loads(json.dumps(spec, default=_plain, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise TuneryError(f"The spec is not JSON: {error}.", code="invalid_value") from error
    _change(copy, DATA_FIELDS, lambda _, name: _data(name, folder))
    _change(copy, MODEL_FIELDS, lambda _, name: model_name(name, folder))
    return copy


def with_uploads(spec: Mapping[str, Any], upload: Callable[[Path], str]) -> dict[str, Any]:
    """Uploads the spec's local data files, and returns a copy with their ids in place of paths."""

    def uploaded(field: str, name: str) -> str:
        if is_file_id(name):
            return name
        if name == STDIN or (Path(name).is_dir() and table_with_images(Path(name))):
            return upload(Path(name))
        if (is_folder := Path(name).is_dir()) or not Path(name).exists():
            fault = f"{name} is a folder" if is_folder else f"there is no file {name}"
            raise TuneryError(
                f"{field}: {fault}. Give a local file, an upload's id, hub:NAME or sample:tickets.",
                code="unreadable_file",
                param=field,
            )
        return upload(Path(name))

    copy = anchored(spec, Path.cwd())
    _change(copy, DATA_FIELDS, uploaded)
    return copy


def model_name(name: str, folder: Path) -> str:
    """Returns the absolute path if the name is a local folder, and otherwise the name.

    As in transformers, a model's folder wins over a hub id of the same spelling.
    """
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user)
    is_model = any(os.access(path / f, os.F_OK) for f in ("config.json", "adapter_config.json"))
    is_spelt_as_path = name.startswith(("./", "../", ".\\", "..\\", "~"))
    is_relative = is_spelt_as_path or (is_model and not name.startswith("/"))
    return os.path.normpath(path.absolute()) if is_relative and not is_trained(name) else name


def is_file_id(name: str) -> bool:
    return re.fullmatch(r"file-[0-9a-f]{24}", name) is not None


def is_trained(name: str) -> bool:
    return re.fullmatch(r"(job|ckpt)-[0-9a-f]{24}", name) is not None


def named_source(name: str) -> dict[str, str] | None:
    kind, colon, rest = name.partition(":")
    return {kind: rest} if colon and kind in ("hub", "sample", "predictions") else None


def _data(name: str, folder: Path) -> str | dict[str, str]:
    if source := named_source(name):
        return source
    if is_file_id(name) or name == STDIN:
        return name
    return str((folder / os.path.expanduser(name)).absolute())  # noqa: PTH111


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return str(Path(value).expanduser().absolute())
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _change(spec: Any, fields: tuple[str, ...], change: Callable[[str, str], Any]) -> None:
    for field in fields:
        parent, _, key = field.rpartition(".")
        section = spec.get(parent) if parent else spec
        if isinstance(section, dict) and isinstance(section.get(key), str):
            section[key] = change(field, section[key])
