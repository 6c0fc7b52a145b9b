"""Parquet files and other Arrow tables, as rows of plain JSON values. Images become data URLs."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from core.data import limits
from core.data.example import BadRow, Row
from core.data.images.data_urls import UNKNOWN_TYPE, as_data_url, media_type
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.json_values import decoded
from core.data.shapes.names import SYNONYMS, fold
from core.errors import TuneryError

BATCH_ROWS = 128
_BATCH_BYTES = 8 * limits.MIB

Convert = Callable[[Any], Any]


def read_parquet(file: IO[bytes]) -> Iterator[Row | BadRow]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Without a buffer size, each row group is read into memory whole.
        parquet = pq.ParquetFile(file, buffer_size=limits.MIB, pre_buffer=False)
        row_bytes = _checked_size(parquet.metadata) // max(parquet.metadata.num_rows, 1)
        rows = min(BATCH_ROWS, _BATCH_BYTES // (row_bytes + 1) + 1)
        yield from read_batches(parquet.iter_batches(rows, use_threads=False))
    except (pa.ArrowException, OSError) as error:
        message = f"The Parquet file is damaged or cut short ({error}). Upload it again."
        raise TuneryError(message, code="unreadable_file") from None


def _checked_size(metadata: Any) -> int:
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    if fault := limits.unpacking_fault(size, size, limits.MAX_UNPACKED_BYTES):
        raise TuneryError(f"{fault} Split it.", code="file_too_large")
    return int(size)


def read_batches(batches: Iterable[Any]) -> Iterator[Row | BadRow]:
    """Yields the rows of Arrow batches or tables, numbered from 1."""
    line = 0
    for batch in batches:
        columns = [(field.name, _converter(field.type, 1, field.name)) for field in batch.schema]
        if len(dict(columns)) < len(columns):
            message = f"Two columns have one name: {brief(batch.schema.names)}. Rename one."
            raise TuneryError(message, code="invalid_header")
        for fields in _python_rows(batch):
            line += 1
            try:
                if isinstance(fields, str):
                    raise ParseError(fields)
                yield Row(line, {name: convert(fields[name]) for name, convert in columns})
            except ParseError as error:
                yield BadRow(line, str(error))


def _python_rows(batch: Any) -> list[dict[str, Any] | str]:
    """Returns each row's values, or the reason why the row cannot be read.

    A batch that is too large or fails to convert is retried row by row.
    """
    fault = limits.TOO_LONG
    if batch.nbytes <= limits.MAX_ROW_CHARACTERS or batch.num_rows == 1:
        try:
            rows: list[Any] = batch.to_pylist()
            if batch.num_rows != 1 or _characters(rows) <= limits.MAX_ROW_CHARACTERS:
                return rows
        except (ValueError, OverflowError) as error:
            fault = f"A value cannot be read ({brief(str(error))}). Correct or remove the row."
    if batch.num_rows == 1:
        return [fault]
    return [row for i in range(batch.num_rows) for row in _python_rows(batch.slice(i, 1))]


def _characters(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _converter(kind: Any, depth: int, name: str = "") -> Convert:
    """Returns the function that converts a value of this type. `name` is its column or its key."""
    if depth > limits.MAX_NESTING:
        raise TuneryError(limits.TOO_DEEP, code="row_too_deep")
    convert = _converter_of_present(kind, depth, name)
    return lambda value: None if value is None else convert(value)


def _converter_of_present(kind: Any, depth: int, name: str) -> Convert:
    import pyarrow as pa

    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda value: decoded(value, "A JSON value")
    if pa.types.is_struct(kind):
        # Arrow gives a struct every key that any row has, and pads with nulls. Drop those.
        members = [(field.name, _converter(field.type, depth + 1, field.name)) for field in kind]
        return lambda value: {
            k: convert(value[k]) for k, convert in members if value[k] is not None
        }
    if pa.types.is_map(kind):
        item = _converter(kind.item_type, depth + 1)
        return lambda pairs: {str(key): item(value) for key, value in pairs}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _converter(kind.value_type, depth + 1, name)
        return lambda values: [item(value) for value in values]
    if pa.types.is_float32(kind):
        import numpy as np

        return lambda value: _scalar(float(str(np.float32(value))))  # 0.1, not 0.10000000149
    return _image_file if fold(name) in ("bytes", *SYNONYMS["images"]) else _scalar


def _image_file(value: Any) -> Any:
    """Keeps even a broken image, which must make a bad row and not a row without an image."""
    converted = _scalar(value)
    return as_data_url(value) if converted is None and isinstance(value, bytes) else converted


def _scalar(value: Any) -> Any:
    if isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()  # some writers do not mark their strings
        except UnicodeDecodeError:
            return None if media_type(value) == UNKNOWN_TYPE else as_data_url(value)
    return str(value)  # dates, times and decimals
