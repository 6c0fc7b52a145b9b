"""Choosing the held-out examples."""

import numpy as np


def hold_out(prompt_hashes: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """A seeded mask of at most `wanted` examples. Equal prompts stay on one side."""
    _, group_of, sizes = np.unique(prompt_hashes, return_inverse=True, return_counts=True)
    chosen = np.zeros(len(sizes), dtype=bool)
    for group in np.random.default_rng(seed).permutation(len(sizes)):
        if wanted == 0:
            break
        if sizes[group] <= wanted:
            chosen[group] = True
            wanted -= sizes[group]
    return chosen[group_of]
