"""Sequences as a prefix tree: one node for each distinct token, given all the tokens before it."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch


@dataclass(frozen=True)
class Branch:
    """A run of nodes, each the child of the one before."""

    path: np.ndarray  # the nodes from a root to its tip
    shared: int  # how many of those belong to earlier branches

    @property
    def own(self) -> int:
        return len(self.path) - self.shared


@dataclass(frozen=True)
class PrefixTree:
    """A prefix tree, with its nodes numbered depth first.

    Node j is node i or one of its ancestors exactly if j <= i < ends[j].
    """

    ids: np.ndarray
    positions: np.ndarray
    ends: np.ndarray
    branches: list[Branch]
    paths: list[np.ndarray]  # the nodes of each sequence
    image_of: np.ndarray | None = None  # the number of the image that a node is a slot of, or -1

    @classmethod
    def of(cls, sequences: list[np.ndarray]) -> Self:
        most = sum(map(len, sequences))
        ids, positions, ends = np.empty((3, most), dtype=np.int64)
        path, count, branches = np.empty(0, dtype=np.int64), 0, []
        paths = [path] * len(sequences)
        for row, shared in zip(*side_by_side(sequences), strict=True):
            length = len(sequences[row])
            own = np.arange(count, count + length - shared)
            paths[row] = path = np.concatenate([path[:shared], own])
            ids[own], positions[own] = sequences[row][shared:], np.arange(shared, length)
            count += len(own)
            ends[path] = count
            if len(own):
                branches.append(Branch(path, shared))
        return cls(ids[:count], positions[:count], ends[:count], branches, paths)

    def __len__(self) -> int:
        return len(self.ids)


def unpadded(values: torch.Tensor, mask: torch.Tensor) -> list[np.ndarray]:
    """Returns each row without its padding, on whichever side that is."""
    rows = zip(values.cpu().numpy(), mask.bool().cpu().numpy(), strict=True)
    return [row[is_real] for row, is_real in rows]


def side_by_side(sequences: list[np.ndarray]) -> tuple[list[int], list[int]]:
    """Returns the sequences' sorted order, and how many tokens each shares with the one before."""
    order = sorted(range(len(sequences)), key=lambda row: sequences[row].tobytes())
    return order, [0, *(common_length(sequences[a], sequences[b]) for a, b in pairwise(order))]


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Returns the length of the two sequences' common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def count_distinct(sequences: list[np.ndarray]) -> int:
    """Returns how many tokens the sequences have, with shared prefixes counted once."""
    return sum(map(len, sequences)) - sum(side_by_side(sequences)[1])
