"""Cuts a prefix tree into segments, and groups the segments into calls of a recurrent kernel.

A segment is a chain of nodes that starts from the final state of its parent segment. The segments
at one depth of the tree form a level, and do not depend on each other.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from core.engine.tree import Branch, PrefixTree

# A branch that forks at most this many tokens after a saved state scans them again. That costs less
# than saving one more state, which would also add a level.
MOST_RESCANNED = 16
CHUNK = 64  # the kernels keep one state for each chunk of this many tokens


@dataclass(eq=False)
class _Segment:
    nodes: np.ndarray
    rescanned: int  # how many of its first nodes belong to another segment
    parent: "_Segment | None"
    depth: int
    has_children: bool = False


@dataclass(frozen=True)
class Call:
    """Segments that one kernel call scans, as padded rows or packed into a single row."""

    shape: tuple[int, int]  # rows and columns
    starts: torch.Tensor | None  # where each packed segment starts, followed by the row's length
    parents: torch.Tensor | None  # each segment's index among the states of the level before
    continued: torch.Tensor | None  # the segments whose final states the next level needs
    is_recomputed: bool  # whether it runs again in the backward pass, to keep only its inputs


@dataclass(frozen=True)
class Schedule:
    """The calls that scan a tree. A slot is a place in the rows of all calls, laid end to end."""

    levels: list[list[Call]]
    nodes: torch.Tensor  # the node in each slot
    padding: torch.Tensor  # the slots that are padding
    slots: torch.Tensor  # the slot that computes each node's output


def schedule(
    tree: PrefixTree, device: torch.device, *, longest: int | None = None, packed: bool = False
) -> Schedule:
    """Plans a scan of the tree in segments of at most `longest` nodes."""
    levels, rows, slots = [], [], np.empty(len(tree), dtype=np.int64)
    filled, states = 0, dict[_Segment | None, int]()
    for level in _levels(_segments(tree, longest or len(tree))):
        groups = _grouped(level, max(len(tree) // CHUNK, 8), packed)
        levels.append([_call(group, states, packed, device) for group in groups])
        states = {s: at for at, s in enumerate(s for s in level if s.has_children)}
        for group in groups:
            for segment in group:
                length = len(segment.nodes)
                width = length if packed else len(group[0].nodes)
                own = np.arange(segment.rescanned, length)
                slots[segment.nodes[own]] = filled + own
                rows += [segment.nodes, np.full(width - length, -1)]
                filled += width
    nodes = np.concatenate(rows)
    arrays = np.maximum(nodes, 0), np.flatnonzero(nodes < 0), slots
    return Schedule(levels, *(torch.from_numpy(array).to(device) for array in arrays))


def _segments(tree: PrefixTree, longest: int) -> list[_Segment]:
    is_saved = _saved_states(tree)
    segments: list[_Segment] = []
    ending_at: dict[int, _Segment] = {}
    for branch in tree.branches:
        start = _last_saved(branch, is_saved)
        forks = start + 1 + np.flatnonzero(is_saved[branch.path[start:-1]])
        parent = ending_at[branch.path[start - 1]] if start else None
        for first, end in pairwise([start, *forks, len(branch.path)]):
            for at in range(first, end, longest):
                nodes = branch.path[at : min(at + longest, end)]
                if parent:
                    parent.has_children = True
                depth = parent.depth + 1 if parent else 0
                parent = _Segment(nodes, max(branch.shared - at, 0), parent, depth)
                segments.append(parent)
            assert parent
            ending_at[branch.path[end - 1]] = parent
    return segments


def _saved_states(tree: PrefixTree) -> np.ndarray:
    """Marks the nodes after which the state is saved for other branches to start from."""
    is_saved = np.zeros(len(tree), dtype=bool)
    for branch in sorted(tree.branches, key=lambda branch: branch.shared):
        if branch.shared - _last_saved(branch, is_saved) > min(branch.own // 4, MOST_RESCANNED):
            is_saved[branch.path[branch.shared - 1]] = True
    return is_saved


def _last_saved(branch: Branch, is_saved: np.ndarray) -> int:
    """Returns how many of the branch's shared nodes the nearest saved state has seen."""
    return int(np.flatnonzero(is_saved[branch.path[: branch.shared]]).max(initial=-1)) + 1


def _levels(segments: list[_Segment]) -> list[list[_Segment]]:
    """Groups segments by depth, with the longest of each level first."""
    levels: list[list[_Segment]] = [[] for _ in range(max(s.depth for s in segments) + 1)]
    for segment in sorted(segments, key=lambda segment: -len(segment.nodes)):
        levels[segment.depth].append(segment)
    return levels


def _grouped(level: list[_Segment], most: int, packed: bool) -> list[list[_Segment]]:
    """Splits a level into calls of at most `most` segments, which need little padding."""
    groups = [level[:1]]
    for segment in level[1:]:
        width = len(groups[-1][0].nodes)
        fits = packed or width - len(segment.nodes) <= max(width // 4, 8)
        if not fits or len(groups[-1]) == most:
            groups.append([])
        groups[-1].append(segment)
    return groups


def _call(
    group: list[_Segment], states: dict[_Segment | None, int], packed: bool, device: torch.device
) -> Call:
    def index(values: list[int]) -> torch.Tensor | None:
        return torch.tensor(values, device=device) if values else None

    lengths = [len(segment.nodes) for segment in group]
    shape = (1, sum(lengths)) if packed else (len(group), lengths[0])
    own = sum(lengths) - sum(segment.rescanned for segment in group)
    return Call(
        shape=shape,
        starts=index(np.cumsum([0, *lengths]).tolist()) if packed else None,
        parents=index([states[segment.parent] for segment in group if segment.parent]),
        continued=index([at for at, segment in enumerate(group) if segment.has_children]),
        # The kernel for packed rows keeps little but its inputs and a state for each segment.
        is_recomputed=not packed or own < len(group) * CHUNK,
    )
