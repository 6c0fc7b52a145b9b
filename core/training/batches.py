"""Padding sequences into a batch, and cutting a batch into micro-batches by a token budget."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100
Batch = dict[str, torch.Tensor]


def collate(examples: list[dict[str, Any]], pad_id: int) -> Batch:
    """All of the examples' sequences, padded on the right. `example` says whose each is."""
    ids = [torch.tensor(sequence) for example in examples for sequence in example["input_ids"]]
    trained = [torch.tensor(mask) for example in examples for mask in example["trained"]]
    owners = [index for index, example in enumerate(examples) for _ in example["input_ids"]]
    input_ids = pad_sequence(ids, batch_first=True, padding_value=pad_id)
    return {
        "input_ids": input_ids,
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": input_ids.masked_fill(~pad_sequence(trained, batch_first=True), IGNORED),
        "example": torch.tensor(owners),
    }


def split(batch: Batch, token_budget: int) -> list[Batch]:
    """Longest first, so that like lengths share a pass and memory runs out at once if at all."""
    lengths = batch["attention_mask"].sum(dim=1).tolist()
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    micro_batches = []
    while order:
        width = lengths[order[0]]
        count = max(1, token_budget // width)
        rows, order = order[:count], order[count:]
        micro_batches.append(
            {
                name: tensor[rows, :width] if tensor.dim() > 1 else tensor[rows]
                for name, tensor in batch.items()
            }
        )
    return micro_batches
