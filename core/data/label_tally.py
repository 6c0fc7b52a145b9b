"""Counts a classifier's labels as its examples stream past."""

from array import array

import numpy as np

from core.errors import TuneryError
from core.spec.classification import MOST_LABELS
from core.spec.labels import LabelCount


class LabelTally:
    """Holds each example's label. It stays empty for examples that have none."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._of_example = array("i")

    def add(self, name: str | None) -> None:
        if name is None:
            return
        self._of_example.append(self._numbers.setdefault(name, len(self._numbers)))
        if len(self._numbers) > MOST_LABELS:
            raise TuneryError(
                f"The rows have more than {MOST_LABELS:,} different labels, which is the limit. "
                "Check that data.columns.label names the right column.",
                code="invalid_data",
            )

    def with_every_label_trained(self, held_out: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """Returns a random held-out mask, without the labels of which it would take every row.

        `texts` holds a hash of each example's text, since equal texts stay together.
        """
        if not self._numbers:
            return held_out
        labels = np.asarray(self._of_example)
        is_lost = ~np.isin(labels, labels[~held_out])
        return held_out & ~np.isin(texts, texts[is_lost])

    def counts(self, held_out: np.ndarray, repeats: np.ndarray) -> list[LabelCount]:
        """`repeats` is how often an epoch has each example."""
        if not self._numbers:
            return []
        labels, size = np.asarray(self._of_example), len(self._numbers)
        train, held = (np.bincount(labels, times, minlength=size) for times in (repeats, held_out))
        return [
            LabelCount(name=name, train=int(train[number]), eval=int(held[number]))
            for name, number in self._numbers.items()
        ]
