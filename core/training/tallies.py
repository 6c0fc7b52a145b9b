"""A step's metrics, as sums and counts, so that they do not depend on how the step was cut."""

from collections import defaultdict

import torch

from core.engine.ranks import Ranks


class Tallies:
    def __init__(self) -> None:
        self.is_on = True
        self._parts: list[tuple[str, torch.Tensor | float, float]] = []

    def add(self, name: str, values: torch.Tensor | float, weight: float = 1.0) -> None:
        """Each of the values counts `weight` times towards the mean."""
        values = torch.as_tensor(values).detach()
        if self.is_on and values.numel():
            self._parts.append((name, weight * values.double().sum(), weight * values.numel()))

    def take_means(self, ranks: Ranks) -> dict[str, float]:
        parts = ranks.gather([(name, float(total), count) for name, total, count in self._parts])
        self._parts = []
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for name, total, count in parts:
            totals[name] += total
            counts[name] += count
        return {name: totals[name] / counts[name] for name in totals}
