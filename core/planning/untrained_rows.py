"""Finds the tokens that a model never learnt, by looking at their rows in its weight files.

Training moves each token that it sees to a place of its own. The rest stay at zero, stay at the
mean that they were given, or all drift together. So an untrained row lies at zero, at the mean, or
on top of another row.
"""

import json
import struct
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from core.models.weight_files import Stored

# As a share of the usual distance of a row from the mean. In SmolLM2, unused tokens are within 0.03
# of another row, and the words of a sample of 3,072 are at least 0.4 from any other.
NEAR = 0.1
_COLUMNS = 256  # enough to tell rows apart, and within one page of the disk
_SAMPLED_ROWS, _MOST_SUSPECTS, _ROWS_AT_ONCE = 1024, 2048, 2048


def untrained_rows(matrix: Stored, ids: Collection[int], suspects: Collection[int]) -> set[int]:
    """Returns those of `ids` whose rows look untrained.

    An untrained row often equals another one, so each is also compared with `suspects`: rows that
    are often untrained, such as those of added tokens.
    """
    size = matrix.shape[0]
    rows = _map_rows(matrix)

    def read(chosen: list[int]) -> torch.Tensor:
        return torch.from_numpy(rows[chosen]).view(matrix.dtype).float()

    sample = sorted({*np.linspace(0, size - 1, _SAMPLED_ROWS, dtype=int).tolist()})
    sampled = read(sample)
    mean = sampled.mean(dim=0)
    near = NEAR * (sampled - mean).norm(dim=1).median()
    likely = sorted(set(suspects) & set(range(size)), key=lambda row: (row not in ids, row))
    others = sorted({*sample, *likely[:_MOST_SUSPECTS]})
    places = torch.cat([read(others), torch.stack([mean, torch.zeros_like(mean)])]) - mean
    place_ids = torch.tensor([*others, -1, -1])
    found: set[int] = set()
    for chunk in torch.tensor(sorted(row for row in ids if row < size)).split(_ROWS_AT_ONCE):
        if len(chunk):
            is_near = torch.cdist(read(chunk.tolist()) - mean, places) <= near
            found.update(chunk[(is_near & (chunk[:, None] != place_ids)).any(dim=1)].tolist())
    return found


def _map_rows(matrix: Stored) -> np.ndarray:
    """Memory-maps the bytes of each row's first columns, read-only.

    safetensors would read the whole matrix, or map its file writable, and either counts against the
    memory that a plan may use.
    """
    start = _offset(matrix.path, matrix.key)
    shape = (matrix.shape[0], matrix.shape[1] * matrix.dtype.itemsize)
    rows = np.memmap(matrix.path, np.uint8, "r", start, shape)
    return rows[:, : _COLUMNS * matrix.dtype.itemsize]


def _offset(path: Path, key: str) -> int:
    with path.open("rb") as file:
        [length] = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        return int(file.tell() + header[key]["data_offsets"][0])
