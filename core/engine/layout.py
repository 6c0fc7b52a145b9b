"""Describes which nodes of a prefix tree attend to which, in the two forms that kernels take.

The model's own rule (causal, sliding or chunked) is applied to each node's position.

Gemma's rule also lets the tokens of an image see one another. It finds them by their index in the
token types, which cannot be their position, as rows have images at different positions. The model
is therefore given the types of `ids_for_token_types`: a row of text, followed by the nodes. The
rule is applied to positions in the first part, and to two slots of one image in the second.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from core.engine.tree import Branch, PrefixTree

# Short branches share a kernel call, up to this many queries.
SMALL_BLOCK = {"cpu": 96, "cuda": 1024}
SMALL_EAGER_BLOCK = 256  # smaller, as eager attention keeps every score in a block


@dataclass(frozen=True)
class Block:
    """Consecutive nodes that are the queries of one kernel call.

    Their keys are the first node's ancestors, and the nodes themselves.
    """

    queries: int
    keys: int
    mask: torch.Tensor | None  # added to the scores. None: causal, as if every key were a query


@dataclass(frozen=True)
class Blocks:
    blocks: list[Block]
    keys: torch.Tensor | None  # each block's key nodes in turn. None: all nodes, in order


@dataclass(frozen=True)
class Spans:
    """The indices for a variable-length kernel: each branch as queries, and its path as keys."""

    query_starts: torch.Tensor
    key_starts: torch.Tensor
    most_queries: int
    most_keys: int
    keys: torch.Tensor | None


def ids_for_token_types(tree: PrefixTree) -> np.ndarray:
    """Returns the ids whose token types `TreeMask` expects the model's rule to go by."""
    return np.concatenate([np.full(tree.positions.max() + 1, -1), tree.ids])


class TreeMask:
    """The attention mask of a prefix tree. It is made once for all the layers that share it."""

    def __init__(self, tree: PrefixTree, rule: Callable, device: torch.device) -> None:
        self._tree, self._rule, self._device = tree, rule, device
        self._longest = int(tree.positions.max()) + 1
        self._blocks: dict[tuple, Blocks] = {}
        self._spans: dict[torch.device, Spans] = {}

    def __getitem__(self, index: tuple[slice, ...]) -> "TreeMask":
        """Allows slices that keep everything, which Gemma 4 takes before its key-sharing layers."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("it takes a part of its attention mask")
        return self

    @cached_property
    def looks_ahead(self) -> bool:
        """Whether the slots of an image attend to its later slots."""
        if (image_of := self._tree.image_of) is None:
            return False
        nodes = np.flatnonzero((image_of[:-1] >= 0) & (image_of[:-1] == image_of[1:]))[:1]
        first = torch.from_numpy(nodes + self._longest).to(self._device)
        return bool(self._allowed(first, first + 1).any())

    @cached_property
    def window(self) -> int | None:
        """The sliding window's size in keys, or None if the rule is neither causal nor sliding."""
        if self.looks_ahead:
            return None
        keys = torch.arange(self._longest, device=self._device)
        queries = keys[-2:]
        seen = self._allowed(queries, keys)
        window = int(seen[-1].sum())
        behind = queries[:, None] - keys
        return window if seen.equal((behind >= 0) & (behind < window)) else None

    @property
    def is_causal(self) -> bool:
        return self.window == self._longest

    @cached_property
    def copies(self) -> float:
        """How many times each key appears in `spans`, on average."""
        return sum(len(branch.path) for branch in self._tree.branches) / len(self._tree)

    def spans(self, device: torch.device) -> Spans:
        if device not in self._spans:
            paths = [branch.path for branch in self._tree.branches]
            lengths = [[branch.own for branch in self._tree.branches], list(map(len, paths))]
            starts = torch.tensor(lengths).cumsum(dim=1, dtype=torch.int32)
            queries, keys = torch.nn.functional.pad(starts, (1, 0)).to(device)
            most = max(lengths[0]), max(lengths[1])
            self._spans[device] = Spans(queries, keys, *most, self._index(paths, device))
        return self._spans[device]

    def blocks(self, like: torch.Tensor, *, needs_masks: bool) -> Blocks:
        key = (like.device, like.dtype, needs_masks)
        if key not in self._blocks:
            blocks, keys = [], []
            small = small_block(like.device.type, is_eager=needs_masks)
            for group in _grouped(self._tree.branches, small):
                first = group[0]
                own = np.arange(first.path[first.shared], group[-1].path[-1] + 1)
                keys.append(np.concatenate([first.path[: first.shared], own]))
                # Without a mask the kernel skips half the scores, which pays for a short prefix.
                is_plain = len(group) == 1 and self.is_causal and 4 * first.shared <= first.own
                mask = None if is_plain and not needs_masks else self._mask(own, keys[-1], like)
                blocks.append(Block(len(own), len(keys[-1]), mask))
            self._blocks[key] = Blocks(blocks, self._index(keys, like.device))
        return self._blocks[key]

    def _mask(self, queries: np.ndarray, keys: np.ndarray, like: torch.Tensor) -> torch.Tensor:
        tree = self._tree
        arrays = queries, keys, tree.ends[keys], tree.positions[queries], tree.positions[keys]
        query, key, end, *places = (torch.from_numpy(a).to(self._device) for a in arrays)
        seen = (key <= query[:, None]) & (query[:, None] < end) & self._allowed(*places)
        if self.looks_ahead:  # No branch forks inside an image, so a block holds all its slots.
            assert tree.image_of is not None
            image_of = torch.from_numpy(tree.image_of).to(self._device)
            in_one = (image_of[query, None] == image_of[key]) & (image_of[key] >= 0)
            seen = self._allowed(query + self._longest, key + self._longest).where(in_one, seen)
        mask = torch.zeros(1, 1, *seen.shape, dtype=like.dtype, device=like.device)
        return mask.masked_fill_(~seen.to(like.device), torch.finfo(like.dtype).min)

    def _allowed(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        zero = keys.new_zeros(1, 1)
        allowed = self._rule(zero, zero, queries[:, None], keys[None])
        return allowed.expand(len(queries), len(keys))

    def _index(self, keys: list[np.ndarray], device: torch.device) -> torch.Tensor | None:
        index = np.concatenate(keys)
        return None if len(index) == len(self._tree) else torch.from_numpy(index).to(device)


def small_block(device: str, *, is_eager: bool) -> int:
    """Returns how many queries of short branches may share one kernel call."""
    return min(SMALL_BLOCK[device], SMALL_EAGER_BLOCK) if is_eager else SMALL_BLOCK[device]


def _grouped(branches: list[Branch], small: int) -> list[list[Branch]]:
    """Groups branches into blocks, so that the keys of a long prefix are copied few times."""
    groups: list[list[Branch]] = []
    room = 0
    for branch in branches:
        if branch.own > room:
            groups.append([])
            room = max(small, branch.shared)
        groups[-1].append(branch)
        room -= branch.own
    return groups
