"""A batch with images as a prefix tree, in which rows share an image only if it is the same one."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from core.engine.batches import Batch
from core.engine.images import Images, told_apart
from core.engine.layout import ids_for_token_types
from core.engine.tree import PrefixTree
from core.engine.vision import ImageFeed


class ImageTree:
    """The tree of a batch's rows, each cut at its length, and what the model needs to run it."""

    def __init__(self, model: Any, batch: Batch, rows: list[Images], lengths: list[int]) -> None:
        self._feed, self._batch, self._rows = ImageFeed(model), batch, rows
        ids, distinct = told_apart(batch["input_ids"], rows)
        # The model takes an image whole or not at all.
        ends = [
            max([length, *(image.end for image in row if image.start < length)])
            for row, length in zip(rows, lengths, strict=True)
        ]
        tree = PrefixTree.of([row[:end] for row, end in zip(ids.numpy(), ends, strict=True)])
        starts = tree.ids < 0
        self._images = [distinct[-1 - mark] for mark in tree.ids[starts]]
        own_ids = np.where(starts, self._feed.slot_id, tree.ids)
        image_of = np.where(own_ids == self._feed.slot_id, starts.cumsum() - 1, -1)
        self.tree = replace(tree, ids=own_ids, image_of=image_of)

    def showing(self) -> AbstractContextManager[Any]:
        """Returns a context in which the backbone gets the tree's images and their positions."""
        ids, mask = self._batch["input_ids"], self._batch["attention_mask"]
        typed = torch.from_numpy(ids_for_token_types(self.tree)).to(ids.device)
        inputs = self._feed.token_types(typed[None])
        if (of_rows := self._feed.positions(ids.cpu(), mask.cpu(), self._rows)) is not None:
            of_nodes = of_rows.new_zeros(len(of_rows), 1, len(self.tree))
            for row, path in enumerate(self.tree.paths):
                of_nodes[:, 0, path] = of_rows[:, row, : len(path)]
            inputs["position_ids"] = of_nodes.to(ids.device)
        return self._feed.showing(self._images, inputs)
