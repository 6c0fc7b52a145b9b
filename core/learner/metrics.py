"""Metrics kept as sums and counts, so that their means do not depend on how a batch was cut."""

from collections import defaultdict

import torch

from core.engine.ranks import Ranks


class Metrics:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._parts: list[tuple[str, torch.Tensor, float]] = []

    def add(self, name: str, values: torch.Tensor | float, weight: float = 1.0) -> None:
        """Adds values to a metric. Each of them counts `weight` times towards its mean."""
        values = torch.as_tensor(values).detach()
        if values.numel():
            self._parts.append((name, weight * values.double().sum(), weight * values.numel()))

    def update(self, named: dict[str, torch.Tensor]) -> None:
        """Adds values to several metrics."""
        for name, values in named.items():
            self.add(name, values)

    def take_means(self) -> dict[str, float]:
        """Returns each metric's mean over all ranks, and starts again. Every rank must call it."""
        own = [(name, float(total), count) for name, total, count in self._parts]
        self._parts = []
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for name, total, count in self._ranks.gather(own):
            totals[name] += total
            counts[name] += count
        return {name: totals[name] / counts[name] for name in totals}
