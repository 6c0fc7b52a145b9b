"""The held-out examples that are measured, and the row of the data that each comes from."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from core.data.split import FEW_HELD_OUT
from core.data.token_file import read_tokens

PROMPTS = "prompts"  # the folder, beside a plan's tokens, of the prompts to sample from
_FILE = "measured.npz"


@dataclass(frozen=True)
class Origins:
    """The source row of each example, and whether that row is incomplete."""

    rows: np.ndarray  # the number of its row in its source, from 0
    is_cut: np.ndarray  # whether max_length, or the random draw, left out part of the row


@dataclass(frozen=True)
class Measured(Origins):
    examples: Any

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, chosen: np.ndarray) -> "Measured":
        examples = self.examples.select(chosen, keep_in_memory=True)
        return Measured(self.rows[chosen], self.is_cut[chosen], examples)


def draw_lots(
    rows: np.ndarray, most: int, seed: int, source_of: np.ndarray | None = None
) -> np.ndarray:
    """Returns the indices of a random sample of at most `most` examples.

    A row's rank in the draw depends only on its number and the seed. So jobs on one file draw the
    same rows, and a smaller sample is a subset of a larger one. If `source_of` gives each example's
    source, up to half of the sample goes to giving every source enough for figures of its own.
    """
    if len(rows) <= most:
        return np.arange(len(rows))
    digests = (hashlib.blake2b(b"%d %d" % (seed, row), digest_size=8).digest() for row in rows)
    lots = np.frombuffer(b"".join(digests), dtype="<u8")
    order = np.argsort(lots, kind="stable")
    if source_of is not None:
        sources, is_later = np.unique(source_of), np.ones(len(rows), dtype=bool)
        least = min(FEW_HELD_OUT, most // (2 * len(sources)))
        for source in sources:
            is_later[order[source_of[order] == source][:least]] = False
        order = np.lexsort([lots, is_later])
    return np.sort(order[:most])


def write_measured(folder: Path, held_out: Origins, chosen: np.ndarray) -> None:
    """Stores which held-out examples were drawn to be measured, and the row of each."""
    is_drawn_in_part = np.isin(held_out.rows, np.delete(held_out.rows, chosen))
    is_cut = held_out.is_cut | is_drawn_in_part
    np.savez(folder / _FILE, chosen=chosen, rows=held_out.rows, is_cut=is_cut)


def read_measured(folder: Path) -> Measured:
    examples = read_tokens(folder)["eval"]
    if not (folder / _FILE).is_file():  # planned by a version that measured all of them
        return Measured(np.arange(len(examples)), np.zeros(len(examples), dtype=bool), examples)
    with np.load(folder / _FILE) as stored:
        return Measured(stored["rows"], stored["is_cut"], examples).only(stored["chosen"])


def in_common(first: Measured, second: Measured) -> tuple[Measured, Measured]:
    """Restricts two models' held-out examples to the rows on which they can be compared.

    Those are the rows that both tokenizers kept whole, and split into equally many examples.
    """
    if _tokens(first) == _tokens(second) and np.array_equal(first.rows, second.rows):
        return first, second
    counts = [
        set(zip(*np.unique_counts(side.rows[~side.is_cut]), strict=True))
        for side in (first, second)
    ]
    shared = [row for row, _ in counts[0] & counts[1]]
    kept = [side.only(np.flatnonzero(np.isin(side.rows, shared))) for side in (first, second)]
    return kept[0], kept[1]


def _tokens(side: Measured) -> list[Any]:
    return [example["input_ids"] for example in side.examples]
