"""Packing and unpacking a home folder that an earlier release made, with its model and grader.

A home names its base models by absolute path, also inside files that it keeps hashes of. So the
archive holds a placeholder, and unpacking swaps in a path of the same length and corrects those
hashes. No file changes its size, and nothing else changes at all.
"""

import hashlib
import lzma
import sqlite3
import tarfile
from contextlib import closing

PLACEHOLDER = "/released-home".ljust(180, "x")
DATABASE, DATABASE_DUMP = "home/tunery.db", "home/tunery.sql"
FINGERPRINTED = ("adapter_config.json", "adapter_model.safetensors")


def new_folder(parent):
    """Creates a folder whose path is as long as the placeholder."""
    parent = parent.resolve()
    assert len(str(parent)) < len(PLACEHOLDER) - 1, f"{parent} is too long. Use a shorter path."
    folder = parent / ("x" * (len(PLACEHOLDER) - len(str(parent)) - 1))
    folder.mkdir()
    return folder


def pack(folder, archive):
    """Packs a home into an archive, with a placeholder for its path.

    The database is stored as SQL, because SQLite may split a path across two pages.
    """
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        (folder / DATABASE_DUMP).write_text("\n".join(database.iterdump()))
    for path in folder.glob(f"{DATABASE}*"):
        path.unlink()
    _replace_path(folder, str(folder), PLACEHOLDER)

    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz", preset=9 | lzma.PRESET_EXTREME) as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=without_owner)


def unpack(archive, parent):
    """Returns a new folder in `parent` that holds `home`, `model` and what else was packed."""
    folder = new_folder(parent)
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    _replace_path(folder, PLACEHOLDER, str(folder))
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        database.executescript((folder / DATABASE_DUMP).read_text())
    (folder / DATABASE_DUMP).unlink()
    return folder


def _replace_path(folder, old, new):
    """Replaces the path, then the hashes of the files that this changed, until none changes."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    replacements, hashes = {old: new}, _hashes(files)
    while replacements:
        for path in files:
            before = after = path.read_bytes()
            for text, replacement in replacements.items():
                after = after.replace(text.encode(), replacement.encode())
            if after != before:
                path.write_bytes(after)
        earlier, hashes = hashes, _hashes(files)
        replacements = {was: now for was, now in zip(earlier, hashes, strict=True) if was != now}


def _hashes(files):
    """Returns each file's checksum, and each adapter's fingerprint."""
    checksums = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    adapters = [path.parent for path in files if path.name == "adapter_config.json"]
    return checksums + [_fingerprint(adapter) for adapter in adapters]


def _fingerprint(folder):
    """Returns the fingerprint of format version 1, for a folder whose files are under 1 MiB."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.name in FINGERPRINTED:
            content = path.read_bytes()
            digest.update(f"{path.name} {len(content)}".encode() + content + content)
    return digest.hexdigest()[:40]
