"""Cuts a batch into micro-batches by their distinct tokens, with shared prefixes kept together.

A run is `together` sequences that must share a micro-batch.
"""

import numpy as np

from core.engine.batches import Batch, distinct_ids, take_runs
from core.engine.tree import count_distinct, side_by_side, unpadded

PASS_COST = 64  # what one more pass costs, in tokens: it reads all the weights again


def deal_trees(batch: Batch, ranks: int, token_budget: int, together: int) -> list[list[Batch]]:
    """Returns each rank's micro-batches."""
    sequences = unpadded(distinct_ids(batch), batch["attention_mask"])
    runs = [sequences[at : at + together] for at in range(0, len(sequences), together)]
    order, shared = map(np.array, side_by_side([run[0] for run in runs]))
    added = np.array([count_distinct(runs[run]) for run in order]) - shared
    rank_of = np.minimum((2 * added.cumsum() - added) * ranks // (2 * added.sum()), ranks - 1)
    shares = []
    for own in (rank_of == rank for rank in range(ranks)):
        parts = np.split(order[own], _cheapest_cuts(added[own], shared[own], token_budget))[1:]
        shares.append([take_runs(batch, some.tolist(), together) for some in parts])
    return shares


def _cheapest_cuts(added: np.ndarray, shared: np.ndarray, budget: int) -> list[int]:
    """Returns where micro-batches start, so that the fewest tokens are computed twice.

    Runs i to j hold at most shared[i] + added[i] + ... + added[j] distinct tokens.
    """
    before = np.concatenate([[0], added.cumsum()])
    costs = shared + PASS_COST  # of a micro-batch that starts there, and of all before it
    last_start, first = np.zeros(len(added), dtype=int), 0
    for end in range(len(added)):
        if end:
            costs[end] += costs[last_start[end - 1]]
        while first < end and shared[first] + before[end + 1] - before[first] > budget:
            first += 1
        last_start[end] = first + costs[first : end + 1].argmin()
    cuts = [len(added)]
    while cuts[-1]:
        cuts.append(int(last_start[cuts[-1] - 1]))
    return cuts[:0:-1]
