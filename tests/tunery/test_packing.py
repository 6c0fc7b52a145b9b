"""Packing a table with the images that it names."""

import json
import os
import unicodedata
import zipfile

import pytest

from tests.support.images import colour_folder
from tunery.errors import TuneryError
from tunery.packing import packed, table_with_images


def members(path):
    with packed(path) as archive:
        return None if archive == path else zipfile.ZipFile(archive).namelist()


def test_only_the_named_images_are_packed_and_always_alike(tmp_path):
    table = colour_folder(tmp_path / "set", ["red", "blue"])
    (table.parent / "images/private.png").write_bytes(b"not named")
    expected = ["train.jsonl", "images/blue.png", "images/red.png"]
    assert members(table) == members(table.parent) == expected
    with packed(table) as first:
        os.utime(table, (0, 0))
        with packed(table.parent) as second:
            assert first.read_bytes() == second.read_bytes()


NAMES = ["café.png", "it's, one.JPG", "sub/b c.webp"]
TABLES = {
    "json": ("a.jsonl", json.dumps({"messages": [{"content": [{"image": n} for n in NAMES]}]})),
    "windows": ("a.json", json.dumps([name.replace("/", "\\") for name in NAMES])),
    "csv": ("a.csv", "q,image\r\n" + "".join(f'"A, b", "{name}"\r\n' for name in NAMES)),
    "semicolons": ("a.csv", "".join(f"x;{name};y\n" for name in NAMES)),
    "macos": ("a.tsv", unicodedata.normalize("NFD", "\t".join(NAMES))),
    "list in csv": ("a.csv", 'x,"' + json.dumps(NAMES).replace('"', '""') + '"'),
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_names_are_found_however_the_table_writes_them(tmp_path, kind, encoding):
    (tmp_path / "sub").mkdir()
    for name in NAMES:
        (tmp_path / name).write_bytes(b"image")
    name, text = TABLES[kind]
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert members(tmp_path / name) == [name, *NAMES]


def test_nothing_outside_the_folder_is_packed(tmp_path):
    table = colour_folder(tmp_path / "set", ["red"])
    (tmp_path / "outside.png").write_bytes(b"image")
    table.write_text(json.dumps(["../outside.png", str(tmp_path / "outside.png"), "no.png"]))
    assert members(table) is None
    (table.parent / "no.png").symlink_to(tmp_path / "outside.png")
    with pytest.raises(TuneryError, match="link that leads out"):
        members(table)


def test_a_folder_needs_one_table_and_some_images(tmp_path):
    table = colour_folder(tmp_path, ["red"]).rename(tmp_path / "rows.parquet")
    assert members(tmp_path) == ["rows.parquet", "images/red.png"] and members(table) is None
    (tmp_path / "more.csv").touch()
    assert table_with_images(tmp_path) is None and table_with_images(tmp_path / "images") is None
