"""The ranks of a job: its training processes, one for each device.

Every rank is handed the whole batch and runs its share of the micro-batches, so the order of
the data, and every statistic over several rows, are the same as in a single process.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

Item = TypeVar("Item")
_BUCKET_NUMBERS = 2**25


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, items: list[Item]) -> list[Item]:
        """Returns this rank's slice of the items. `gather` joins the slices again, in order."""
        size = -(-len(items) // self.count)
        return items[self.rank * size : (self.rank + 1) * size]

    def gather(self, items: list[Item]) -> list[Item]:
        if self.count == 1:
            return items
        gathered: list[list[Item]] = [[] for _ in range(self.count)]
        dist.all_gather_object(gathered, items)
        return [item for some in gathered for item in some]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """Returns whether the flag is set on any rank."""
        return bool(self.sum(torch.tensor(int(flag))))

    def wait_for_all(self) -> None:
        self.any(False)

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Runs the block on one rank at a time."""
        for _ in range(self.rank):
            self.wait_for_all()
        yield
        for _ in range(self.rank, self.count):
            self.wait_for_all()

    def of_the_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrites the tensor with the first rank's, and returns it."""
        if self.count > 1:
            dist.broadcast(tensor, src=0)
        return tensor

    def sum_gradients(self, parameters: list[torch.nn.Parameter]) -> None:
        """Sums the gradients of unsharded parameters. The backward pass sums the sharded ones."""
        if self.count == 1:
            return
        bucket: list[torch.Tensor] = []
        for parameter in parameters:
            if not isinstance(parameter, DTensor):
                if parameter.grad is None:  # this rank had no micro-batch
                    parameter.grad = torch.zeros_like(parameter)
                bucket.append(parameter.grad)
            is_full = sum(map(torch.numel, bucket)) >= _BUCKET_NUMBERS
            if bucket and (is_full or parameter is parameters[-1]):
                summed = self.sum(torch.cat([gradient.flatten() for gradient in bucket]))
                parts = summed.split([gradient.numel() for gradient in bucket])
                for gradient, part in zip(bucket, parts, strict=True):
                    gradient.copy_(part.view_as(gradient))
                bucket = []
