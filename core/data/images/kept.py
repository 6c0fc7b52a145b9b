"""Keeps the images that a `predict` job's rows name by a path, for jobs that train on its output.

They are one zip in the job's artifact. It has each image under its key, and a line for each row
that maps the row's paths to keys, since two sources may use one path for different images.
"""

import json
import zipfile
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from pathlib import Path

from core.data.example import ReadFile
from core.data.images.store import IMAGES
from core.data.planned_rows import read_planned_rows
from core.data.shapes.faults import brief
from core.data.shapes.images import NotSupplied

KEPT_IMAGES = "images.zip"
_PATHS = "paths.jsonl"


def keep_images(prepared: Path, artifact: Path) -> None:
    """Copies the images from the plan's folder, if any row names one by a path."""
    keys = {key for row in read_planned_rows(prepared) for key in row.image_paths.values()}
    if not keys:
        return
    with zipfile.ZipFile(artifact / KEPT_IMAGES, "w") as archive:
        with archive.open(_PATHS, "w", force_zip64=True) as paths:
            for row in read_planned_rows(prepared):
                paths.write(json.dumps(row.image_paths).encode() + b"\n")
        for key in sorted(keys):
            archive.writestr(zipfile.ZipInfo(key), (prepared / IMAGES / key).read_bytes())


def kept_images(artifact: Path) -> Iterator[ReadFile]:
    """Yields, for each row of the predictions in turn, a function that reads its images."""
    if not (artifact / KEPT_IMAGES).exists():
        yield from repeat(partial(_read, None, {}))
        return
    archive = zipfile.ZipFile(artifact / KEPT_IMAGES)  # It stays open while a row may read.
    with archive.open(_PATHS) as paths:
        for line in paths:
            yield partial(_read, archive, json.loads(line))


def _read(archive: zipfile.ZipFile | None, keys: dict[str, str], path: str) -> bytes:
    if archive is None or path not in keys:
        raise NotSupplied(
            f"The image {brief(path)} is not kept with the predictions, since their model was not "
            "shown it."
        )
    return archive.read(keys[path])
