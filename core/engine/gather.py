"""Picking rows of a tensor, with a gradient that is summed in the same order in every run."""

import torch


def gather_rows(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Returns `values[index]` with a deterministic gradient, even if the index repeats a row.

    On CUDA, `index_select` sums its gradient with atomic additions, while indexing sorts first. On
    a CPU it is the other way round: indexing lets its threads race.
    """
    return values[index] if values.is_cuda else values.index_select(0, index)
