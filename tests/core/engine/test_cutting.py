import itertools
import random

import pytest

from core.engine.batches import collate
from core.engine.cutting import PASS_COST, deal_trees
from core.engine.paths import needed_tokens
from core.engine.tree import PrefixTree


def batch_of(sequences):
    return collate([{"input_ids": [s], "trained": [[True] * len(s)]} for s in sequences], 0)


def distinct(sequences):
    return len({tuple(s[: end + 1]) for s in sequences for end in range(len(s))})


def nodes(batch):
    return len(PrefixTree.of(needed_tokens(batch, whole=True)))


def random_rows(draw, count):
    starts = [[1] * draw.randint(0, 90) + [n] * draw.randint(0, 90) for n in range(2, 5)]
    return [draw.choice(starts) + draw.choices([5, 6], k=draw.randint(1, 40)) for _ in range(count)]


@pytest.mark.parametrize("together", [1, 2])
def test_every_row_runs_once_within_the_budget_and_pairs_stay_whole(together):
    draw = random.Random(0)
    for _ in range(100):
        rows, budget = random_rows(draw, together * draw.randint(1, 9)), draw.randint(1, 500)
        parts = sum(deal_trees(batch_of(rows), draw.randint(1, 4), budget, together), [])  # noqa: RUF017
        assert sorted(n for part in parts for n in part["example"].tolist()) == [*range(len(rows))]
        for part in parts:
            assert nodes(part) == distinct([rows[n] for n in part["example"]])
            assert nodes(part) <= budget or len(part["example"]) == together
            assert (part["example"].view(together, -1).diff(dim=0) == 1).all()


def test_no_other_cuts_compute_fewer_tokens():
    draw = random.Random(1)
    for _ in range(10):
        rows, budget = sorted(random_rows(draw, 6)), draw.randint(220, 330)
        cuts = (c for n in range(6) for c in itertools.combinations(range(1, 6), n))
        ways = [[distinct(rows[a:b]) for a, b in itertools.pairwise([0, *c, 6])] for c in cuts]
        least = min(sum(way) + PASS_COST * len(way) for way in ways if max(way) <= budget)
        [parts] = deal_trees(batch_of(draw.sample(rows, 6)), 1, budget, 1)
        assert sum(nodes(part) + PASS_COST for part in parts) == least


def test_ranks_get_about_as_many_tokens():
    lengths = random.Random(0).choices(range(20, 400), k=256)
    hands = deal_trees(batch_of([[n] * length for n, length in enumerate(lengths)]), 4, 2000, 1)
    tokens = [sum(map(nodes, hand)) for hand in hands]
    assert sum(tokens) == sum(lengths) and max(tokens) < 1.05 * min(tokens)
