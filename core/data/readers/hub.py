"""Hub data sets, and folders laid out like them.

`datasets` resolves the configuration, split and revision, and fetches the files. Its JSON and CSV
parsers retype text ("007", "NA", dates) and stop at one broken line, so ours read those files.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from core.data.example import BadRow, Row
from core.data.readers.arrow import BATCH_ROWS, read_batches
from core.data.readers.files import read_records
from core.data.readers.hub_files import REMOTE, HubFiles
from core.data.shapes.faults import listed
from core.errors import TuneryError, did_you_mean
from core.fixes import propose
from core.spec.data import DataSpec, HubData

_HUB_ID = re.compile(r"(?!buckets/)\w[\w.-]*/\w[\w.-]*")
_OWN_FORMATS = {"json": "json", "csv": "csv", "text": "lines"}
_BUILDERS = (*_OWN_FORMATS, "parquet", "arrow", "imagefolder", "cache")
_PLAIN_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt)(\.gz)?$", re.IGNORECASE)
# If a data set's card sets one of these options, only `datasets` can read its files.
_CARD_OPTIONS = (
    "field column_names names header skiprows skipfooter nrows usecols quotechar quoting "
    "escapechar comment sample_by keep_linebreaks"
)


def read_hub(
    source: HubData, location: str, note: Callable[[str], None], data: DataSpec | None = None
) -> Iterator[Row | BadRow]:
    """Yields the rows of one split.

    `location` is a hub id, or the absolute path of a folder that has already been checked against
    the allowed roots.
    """
    root = Path(location).resolve() if Path(location).is_absolute() else None
    _check_request(source, location, root)
    try:
        builder = _builder(source, root or REMOTE + location)
        files = _split_files(builder, source, root)
        if (
            builder.name == "text"
            and builder.config.sample_by == "line"
            and not (data and data.format)
        ):
            note(
                "Each line of the text files is read as a document of its own, and blank "
                "lines are dropped. To keep each file whole, set "
                + propose("data.format", "text", '"format": "text" under "data"')
                + '; to confirm lines, set "lines".'
            )
        if files and _is_plain(builder, files):
            rows = _read_files(builder, files, root, data or DataSpec(train=source), note)
        else:
            rows = _read_streamed(builder, source.split)
            rows = HubFiles(root, files[0]).given_to(rows) if files else rows
        yield from _with_class_names(rows, builder.info.features or {}, note)
    except TuneryError:
        raise
    except Exception as error:  # the loader has no base class for its errors
        cause = str(error).partition("\nExample of usage")[0].strip() or type(error).__name__
        raise TuneryError(
            f"The data set '{source.hub}' cannot be read: {cause.rstrip('.')}. Check hub, config, "
            "data_dir and revision.",
            code="unreadable_dataset",
        ) from error


def _check_request(source: HubData, location: str, root: Path | None) -> None:
    if root is None and not _HUB_ID.fullmatch(location):
        # A bare name could be a builder such as `json`, which reads any path on the box.
        raise _refusal(f"'{location}' is not a hub id. Give it as owner/name: openai/gsm8k.")
    if root and source.revision:
        raise _refusal("A local folder has no revisions. Remove `revision`.")
    folder = PurePosixPath(source.data_dir or "")
    escapes = folder.is_absolute() or ".." in folder.parts or re.search(r"[:*?\[\\]", str(folder))
    if escapes or (root and not (root / folder).resolve().is_relative_to(root)):
        raise _refusal(f"data_dir must name a folder inside the data set, not '{folder}'.")


def _builder(source: HubData, path: Path | str) -> Any:
    import datasets

    builder = datasets.load_dataset_builder(
        str(path), source.config, data_dir=source.data_dir, revision=source.revision
    )
    if builder.name not in _BUILDERS:
        kind = builder.name.removesuffix("folder")
        raise _refusal(f"'{source.hub}' holds {kind} data, and only text and images are supported.")
    configs = builder.builder_configs
    if source.config and builder.name != "cache" and source.config not in configs:
        raise _refusal(f"There is no config '{source.config}'. Configs: {listed(configs)}.")
    return builder


def _split_files(builder: Any, source: HubData, root: Path | None) -> list[str]:
    splits = {str(name): files for name, files in (builder.config.data_files or {}).items()}
    if splits and source.split not in splits:
        raise _refusal(
            f"There is no split '{source.split}'.{did_you_mean(source.split, splits)} "
            f"Splits: {listed(splits)}. For a part of one, set data.max_rows."
        )
    # A data set's card or a symlink can point anywhere. Check every split, because the loader opens
    # the first one whichever is asked for.
    for file in (file for files in splits.values() for file in files):
        if not _is_inside(file, root):
            raise _refusal(
                f"'{source.hub}' refers to a file outside itself. Copy the file into it."
            )
    return list(splits.get(source.split, ()))


def _is_inside(file: str, root: Path | None) -> bool:
    if "::" in file:
        return False
    if root is None:
        return file.startswith(REMOTE)
    return Path(file).is_absolute() and Path(file).resolve().is_relative_to(root)


def _is_plain(builder: Any, files: list[str]) -> bool:
    config, default = builder.config, type(builder.config)()
    return (
        builder.name in _OWN_FORMATS
        and all(_PLAIN_FILE.search(file) for file in files)
        and all(
            getattr(config, o, None) == getattr(default, o, None) for o in _CARD_OPTIONS.split()
        )
    )


def _read_files(
    builder: Any, files: list[str], root: Path | None, data: DataSpec, note: Callable[[str], None]
) -> Iterator[Row | BadRow]:
    """Yields the rows of a split's files.

    A single file keeps its line numbers. The rows of several files are numbered consecutively.
    """
    from datasets import DownloadManager

    data, number = _with_card_options(data, builder), 0
    for file in files:
        name = PurePosixPath(file).name
        try:
            rows = read_records(Path(DownloadManager().download(file)), data, note)
            for row in HubFiles(root, file).given_to(rows, file):
                number += 1
                if len(files) > 1 and isinstance(row, BadRow):
                    row = replace(row, reason=f"{name}, line {row.line}: {row.reason}")
                yield replace(row, line=number) if len(files) > 1 else row
        except TuneryError as error:
            message = f"{name}: {error.message}"
            raise TuneryError(message, code=error.code, param=error.param) from None


def _with_card_options(data: DataSpec, builder: Any) -> DataSpec:
    delimiter = getattr(builder.config, "sep", ",")
    encoding = getattr(builder.config, "encoding", None)
    options = {
        "format": data.format or _OWN_FORMATS[builder.name],
        "delimiter": data.delimiter or (None if delimiter == "," else delimiter),
        "encoding": data.encoding or (None if encoding == "utf-8" else encoding),
    }
    return data.model_copy(update=options)


def _read_streamed(builder: Any, split: str) -> Iterator[Row | BadRow]:
    if builder.name == "csv":
        builder.config.converters = dict.fromkeys(range(16_384), str)  # keep cells as text
        builder.config.na_filter = False
    stream = builder.as_streaming_dataset(split)
    return read_batches(stream.with_format("arrow").iter(BATCH_ROWS))


def _with_class_names(
    rows: Iterator[Row | BadRow], features: dict[str, Any], note: Callable[[str], None]
) -> Iterator[Row | BadRow]:
    """Replaces class numbers with their names, so that the model learns what the hub shows."""
    classes = {
        column: dict(enumerate(feature.names))
        for column, feature in features.items()
        if hasattr(feature, "names")
    }
    if classes:
        note(f"The class numbers in {listed(classes)} are read as their names.")
    for row in rows:
        if isinstance(row, Row):
            for column, class_names in classes.items():
                if isinstance(row.fields.get(column), int):
                    row.fields[column] = class_names.get(row.fields[column])  # -1 is unlabelled
        yield row


def _refusal(message: str) -> TuneryError:
    return TuneryError(message, code="invalid_dataset")
