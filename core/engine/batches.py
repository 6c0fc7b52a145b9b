"""Padding sequences into a batch, and cutting a batch into micro-batches by a token budget.

A batch's tensors are [sequences] or [sequences, positions], padded on the right. A value for each
token stands at that token's own position. A batch with images also holds each row's, as `images`.
"""

from typing import Any, cast

import torch
from torch.nn.utils.rnn import pad_sequence

from core.engine.images import Images, ReadImage, RowImages, placed, told_apart

IGNORED = -100
Batch = dict[str, torch.Tensor]
Examples = list[dict[str, Any]]


def collate(examples: Examples, pad_id: int, read_image: ReadImage | None = None) -> Batch:
    """Pads all the examples' sequences into a batch. `example` numbers each one's example."""
    ids = [torch.tensor(sequence) for example in examples for sequence in example["input_ids"]]
    trained = [torch.tensor(mask) for example in examples for mask in example["trained"]]
    owners = [index for index, example in enumerate(examples) for _ in example["input_ids"]]
    input_ids = pad_sequence(ids, batch_first=True, padding_value=pad_id)
    batch = {
        "input_ids": input_ids,
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": input_ids.masked_fill(~pad_sequence(trained, batch_first=True), IGNORED),
        "example": torch.tensor(owners),
    }
    spans = [one for e in examples for one in e.get("images") or [[]] * len(e["input_ids"])]
    if any(spans):
        batch["images"] = cast(torch.Tensor, RowImages([placed(one, read_image) for one in spans]))
    return batch


def images_in(batch: Batch) -> list[Images] | None:
    """Returns each row's images, or None if no row has one."""
    rows = cast(RowImages, batch["images"]).rows if "images" in batch else []
    return rows if any(rows) else None


def is_in_image(batch: Batch) -> torch.Tensor:
    """Returns whether each token belongs to an image. No loss may predict such a token."""
    inside = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    for at, row in enumerate(images_in(batch) or []):
        for image in row:
            inside[at, image.start : image.end] = True
    return inside


def distinct_ids(batch: Batch) -> torch.Tensor:
    """Returns the ids by which rows are compared. Different images are different tokens there."""
    rows = images_in(batch)
    return told_apart(batch["input_ids"], rows)[0] if rows else batch["input_ids"]


def trained_mask(batch: Batch) -> torch.Tensor:
    return batch["labels"] != IGNORED


def at_own_position(predicted: torch.Tensor) -> torch.Tensor:
    """Moves each token's value from the position that predicts it to the token's own position."""
    return torch.nn.functional.pad(predicted.float(), (1, 0))


def take(batch: Batch, rows: list[int] | torch.Tensor) -> Batch:
    """Returns some rows of a batch, without the padding that they do not need."""
    width = int(batch["attention_mask"][rows].sum(dim=1).max())
    return {
        name: tensor[rows, :width] if tensor.dim() > 1 else tensor[rows]
        for name, tensor in batch.items()
    }


def take_runs(batch: Batch, runs: list[int], together: int) -> Batch:
    """Returns the rows of some runs, where a run is `together` consecutive rows.

    The result has every run's first row, then every run's second, and so on.
    """
    return take(batch, [run * together + place for place in range(together) for run in runs])


def split(batch: Batch, token_budget: int, together: int = 1) -> list[Batch]:
    """Cuts a batch into micro-batches of at most `token_budget` tokens, padding included.

    The longest come first, so that similar lengths share a pass, and a lack of memory shows at
    once. Each run of `together` sequences stays in one micro-batch.
    """
    lengths = batch["attention_mask"].sum(dim=1).view(-1, together).amax(dim=1).tolist()
    order = sorted(range(len(lengths)), key=lambda run: -lengths[run])
    micro_batches = []
    while order:
        count = max(1, token_budget // (together * lengths[order[0]]))
        runs, order = order[:count], order[count:]
        micro_batches.append(take_runs(batch, runs, together))
    return micro_batches


def deal(batch: Batch, ranks: int, token_budget: int, together: int) -> list[list[Batch]]:
    """Returns each rank's micro-batches. The longest run left goes to the rank with least work."""
    if ranks == 1:
        return [split(batch, token_budget, together)]
    lengths = batch["attention_mask"].sum(dim=1).view(-1, together).sum(dim=1).tolist()
    shares: list[list[int]] = [[] for _ in range(ranks)]
    work = [0] * ranks
    for run in sorted(range(len(lengths)), key=lambda run: -lengths[run]):
        rank = work.index(min(work))
        shares[rank] += range(run * together, (run + 1) * together)
        work[rank] += lengths[run]
    return [split(take(batch, rows), token_budget, together) if rows else [] for rows in shares]
