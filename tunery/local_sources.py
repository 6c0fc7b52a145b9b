"""Turns several local files, globs and folders into a list of sources, and uploads them.

Each table is a source. Text and Markdown files are uploaded together as one table, with a document
in each row. Until a source is uploaded, its `file` is a path, or a list of its documents' paths.
"""

import glob
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tunery.errors import TuneryError
from tunery.packing import files_in, is_table, names_no_image, table_with_images

Source = dict[str, Any]
Upload = Callable[[Path], str]
Warn = Callable[[str], None]
MOST_SOURCES = 1000
_DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst")
# Beside tables, these settings under `data` are meant for the tables. Each has its "off" here.
_NOT_FOR_DOCUMENTS = {
    "columns": {},
    "prompt_template": "",
    "system_prompt": "",
    "train_on": "all_turns",
}
_HELD_OUT_NAME = re.compile(r"(^|[^a-z])(test|val|valid|validation|eval|dev)([^a-z]|$)", re.I)
_TRAINING_NAME = re.compile(r"(^|[^a-z])train(ing)?([^a-z]|$)", re.I)


def names_several(name: str) -> bool:
    """Returns whether a path is a glob, or a folder other than that of a table with its images."""
    if os.path.isdir(name):  # noqa: PTH112 (Path's raises for a long name)
        folder = Path(name)
        if (table := table_with_images(folder)) is None:
            return True
        # Such as a handbook with screenshots, and one JSON file.
        return any(map(_is_document, files_in(folder))) and names_no_image(table, folder)
    return not os.path.lexists(name) and any(sign in name for sign in "*?[")


class LocalSources:
    """The local sources of one field, such as `data.train`. `data` is the spec's section."""

    def __init__(self, field: str, data: dict[str, Any], warn: Warn) -> None:
        self._field, self._data, self._warn = field, data, warn

    def listed(self, given: list[Any]) -> list[Any]:
        """Returns a source for each table, and then one for all the documents without options."""
        sources: list[Any] = []
        plain_documents: dict[str, None] = {}
        for source in given:
            if not isinstance(name := local_file(source), str):
                sources.append(source)
                continue
            options = {key: value for key, value in source.items() if key != "file"}
            files = self._matching(name) if names_several(name) else [Path(name)]
            has_format = options.get("format") or self._data.get("format")
            documents = [str(f) for f in files if _is_document(f) and not has_format]
            tables = [str(f) for f in files if not _is_document(f) or has_format]
            sources += [{"file": table} | options for table in tables]
            if documents and options:
                sources.append({"file": documents} | options)
            else:
                plain_documents |= dict.fromkeys(documents)
        sources += [{"file": [*plain_documents]}] if plain_documents else []
        self._check(sources)
        return sources

    def uploaded(self, sources: list[Any], upload: Upload) -> list[Any]:
        """Uploads the listed sources' files, and names each source after its file."""
        done: list[Any] = []
        names: set[str] = set()
        for at, source in enumerate(sources):
            if files := local_file(source):
                is_one = isinstance(files, str)
                name = source.get("name") or (Path(files).name if is_one else _name_of(files))
                name = str(name).encode(errors="replace").decode()[-200:]
                source = source | {"name": f"{name} #{at}" if name in names else name}
                names.add(name)
                if is_one:
                    source["file"] = upload(Path(files))
                else:
                    source = self._as_table(source, upload, is_alone=len(sources) == 1)
            done.append(source)
        return done

    def _as_table(self, source: Source, upload: Upload, *, is_alone: bool) -> Source:
        files = [Path(file) for file in source["file"]]
        encoding = source.get("encoding") or self._data.get("encoding")
        with tempfile.TemporaryDirectory() as scratch:
            table = Path(scratch) / f"{_name_of(source['file'])[-60:]}.jsonl"
            with table.open("w", encoding="ascii", newline="\n") as rows:
                rows.writelines(self._rows(files, encoding))
            if not table.stat().st_size:
                raise self._error(f"{files[0]} is empty, as is every text file beside it.")
            source = source | {"file": upload(table)} | ({"encoding": "utf-8"} if encoding else {})
        turned_off = {} if is_alone else _NOT_FOR_DOCUMENTS
        return {key: off for key, off in turned_off.items() if self._data.get(key)} | source

    def _rows(self, files: list[Path], encoding: str | None) -> Iterator[str]:
        root, empty = os.path.commonpath([file.parent for file in files]), []
        for file in files:
            try:
                text = _decoded(file.read_bytes(), encoding)
            except OSError as error:
                raise self._error(f"{file} cannot be read: {error.strerror}.") from error
            except (UnicodeError, LookupError) as error:
                raise self._error(
                    f"{file} is not {encoding or 'UTF-8'} text ({error}). Save it as UTF-8, or "
                    "give it as a source of its own with its `encoding`, such as cp1252."
                ) from error
            if text := re.sub(r"\r\n?", "\n", text).rstrip():
                name = file.relative_to(root).as_posix().encode(errors="replace").decode()
                yield json.dumps({"id": name, "text": text}) + "\n"
            else:
                empty.append(file)
        self._warn_of(empty, "are empty")

    def _matching(self, name: str) -> list[Path]:
        """Returns a glob's files, or a folder's tables and documents at any depth."""
        if not os.path.isdir(name):  # noqa: PTH112 (Path's raises for a long name)
            matches = map(Path, glob.glob(name, recursive=True))  # noqa: PTH207 (it is absolute)
            found = (path for path in matches if not path.name.startswith("~$"))  # Office's locks
            if not (files := sorted(path for path in found if path.is_file())):
                raise self._error(f"no file matches {name}.")
            return files
        every = sorted(files_in(Path(name)))
        files = [file for file in every if is_table(file) or _is_document(file)]
        if not files:
            raise self._error(
                f"{name} is a folder with no table, text or Markdown file in it. For text of "
                "another kind, give a glob such as 'folder/*.py', and set data.format to text."
            )
        self._warn_of(sorted({*every} - {*files}), "are neither tables nor text or Markdown")
        tables = [file.relative_to(name).as_posix() for file in files if _may_be_a_split(file)]
        held_out = [table for table in tables if _HELD_OUT_NAME.search(table)]
        if held_out and any(map(_TRAINING_NAME.search, {*tables} - {*held_out})):
            raise self._error(
                f"{name} holds training data beside {held_out[0]}, which looks held out. Name the "
                "files that you mean, or give a glob."
            )
        return files

    def _check(self, sources: list[Any]) -> None:
        """Refuses too many sources, and a table that is given twice, as by overlapping globs."""
        if len(sources) > MOST_SOURCES:
            raise self._error(
                f"these are {len(sources):,} sources, and a job takes {MOST_SOURCES:,}. Join some."
            )
        for at, source in enumerate(sources):
            if isinstance(name := local_file(source), str) and source in sources[:at]:
                raise self._error(f"{name} is given twice. To repeat its rows, set its weight.")

    def _warn_of(self, left_out: list[Path], why: str) -> None:
        if left_out:
            some = ", ".join(file.name for file in left_out[:5]) + ", …" * (len(left_out) > 5)
            self._warn(f"{self._field}: files that {why} are left out ({len(left_out)}): {some}")

    def _error(self, problem: str) -> TuneryError:
        return TuneryError(f"{self._field}: {problem}", code="unreadable_file", param=self._field)


def local_file(source: Any) -> Any:
    """Returns the path or paths of a source in a list, or None if it needs no upload."""
    file = source.get("file") if isinstance(source, dict) else None
    if isinstance(file, list):
        return file if file and all(isinstance(path, str) for path in file) else None
    return file if isinstance(file, str) and not is_file_id(file) else None


def is_file_id(name: str) -> bool:
    return re.fullmatch(r"file-[0-9a-f]{24}", name) is not None


def _is_document(file: Path) -> bool:
    return file.suffix.lower() in _DOCUMENT_SUFFIXES


def _may_be_a_split(file: Path) -> bool:
    """Returns whether a file is a table, or text that is named like `wiki.train.txt`."""
    word = file.stem.rpartition(".")[2]
    is_named_so = _HELD_OUT_NAME.fullmatch(word) or _TRAINING_NAME.fullmatch(word)
    return is_table(file) or (file.suffix.lower() == ".txt" and bool(is_named_so))


def _decoded(content: bytes, encoding: str | None) -> str:
    """Returns a document's text. As with a table, `encoding` is for a file that is not Unicode."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        if encoding is None:
            raise
        return content.decode(encoding)
    is_plain = content.isascii() and b"\0" not in content  # which ISO-2022-JP is too
    return content.decode(encoding) if encoding and is_plain else text


def _name_of(documents: list[str]) -> str:
    if len(documents) == 1:
        return Path(documents[0]).name
    return f"{len(documents)} documents in {Path(os.path.commonpath(documents)).name}"
