"""The fields of a spec that may name something on the caller's own disk."""

import json
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tunery.errors import TuneryError
from tunery.local_sources import LocalSources, Upload, Warn, is_file_id, names_several

DATA_FIELDS = ("data.train", "data.eval")
MODEL_FIELDS = ("model", "base_model", "algorithm.baseline", "algorithm.teacher")
STDIN = "/dev/stdin"
"""Stands for standard input, also on Windows, which has no such file."""


def anchored(spec: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Returns a copy of the spec as plain JSON, with local paths resolved against `folder`."""
    try:
        copy: dict[str, Any] = json.loads(json.dumps(spec, default=_plain, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise TuneryError(f"The spec is not JSON: {error}.", code="invalid_value") from error
    _change(copy, DATA_FIELDS, lambda _, given: _sources(given, folder))
    _change(
        copy,
        MODEL_FIELDS,
        lambda _, name: model_name(name, folder) if isinstance(name, str) else name,
    )
    return copy


def with_listed_sources(spec: Mapping[str, Any], warn: Warn = warnings.warn) -> dict[str, Any]:
    """Returns a copy in which each glob or folder of data has become a list of its sources."""
    copy = anchored(spec, Path.cwd())

    def listed(field: str, given: Any) -> Any:
        if isinstance(given, str) and not is_file_id(given) and names_several(given):
            given = [{"file": given}]
        is_list = isinstance(given, list)
        return LocalSources(field, copy["data"], warn).listed(given) if is_list else given

    _change(copy, DATA_FIELDS, listed)
    return copy


def with_uploads(
    spec: Mapping[str, Any], upload: Upload, warn: Warn = warnings.warn
) -> dict[str, Any]:
    """Uploads the spec's local data files, and returns a copy with their ids in place of paths."""
    copy = with_listed_sources(spec, warn)

    def uploaded(field: str, given: Any) -> Any:
        def upload_if_there(path: Path) -> str:
            if path != Path(STDIN) and not path.exists():
                raise TuneryError(
                    f"{field}: there is no file {path}. Give a local file, an upload's id, "
                    "hub:NAME or sample:tickets.",
                    code="unreadable_file",
                    param=field,
                )
            return upload(path)

        if isinstance(given, list):
            return LocalSources(field, copy["data"], warn).uploaded(given, upload_if_there)
        is_path = isinstance(given, str) and not is_file_id(given)
        return upload_if_there(Path(given)) if is_path else given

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


def is_trained(name: str) -> bool:
    return re.fullmatch(r"(job|ckpt)-[0-9a-f]{24}", name) is not None


def named_source(name: str) -> dict[str, str] | None:
    kind, colon, rest = name.partition(":")
    return {kind: rest} if colon and kind in ("hub", "sample", "predictions") else None


def _sources(given: Any, folder: Path) -> Any:
    """Resolves the local paths in one source or a list. Each source in a list becomes an object."""
    if isinstance(given, dict) and "file" in given:
        given = [given]
    if not isinstance(given, list):
        return _data(given, folder) if isinstance(given, str) else given
    sources = []
    for source in ({"file": each} if isinstance(each, str) else each for each in given):
        if isinstance(source, dict) and isinstance(source.get("file"), str):
            found = _data(source.pop("file"), folder)
            source = (found if isinstance(found, dict) else {"file": found}) | source
        sources.append(source)
    return sources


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


def _change(spec: Any, fields: tuple[str, ...], change: Callable[[str, Any], Any]) -> None:
    for field in fields:
        parent, _, key = field.rpartition(".")
        section = spec.get(parent) if parent else spec
        if isinstance(section, dict) and section.get(key) is not None:
            section[key] = change(field, section[key])
