"""Adds up the sizes of files, which the service may be changing meanwhile."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


class SizeCounter:
    """Counts each file once, however many paths lead to it."""

    def __init__(self) -> None:
        self._links_seen: Counter[tuple[int, int]] = Counter()

    def new_bytes(self, *paths: Path, follow_links: bool = False) -> int:
        """Returns the size of the files at or under the paths that were not counted before."""
        return sum(each.st_size for each in _files(paths, follow_links) if self._count(each) == 1)

    def freed_bytes(self, path: Path) -> int:
        """Returns what removing the path would free, after the paths that were counted before."""
        files = _files((path,), follow_links=False)
        return sum(each.st_size for each in files if self._count(each) == each.st_nlink)

    def _count(self, file: os.stat_result) -> int:
        self._links_seen[file.st_dev, file.st_ino] += 1
        return self._links_seen[file.st_dev, file.st_ino]


def _files(paths: tuple[Path, ...], follow_links: bool) -> Iterator[os.stat_result]:
    for path in paths:
        inside = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
        for file in inside if path.is_dir() else [path]:
            with suppress(FileNotFoundError, PermissionError):
                if follow_links or not file.is_symlink():
                    yield file.stat()
