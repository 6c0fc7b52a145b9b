"""The held-out measure that a trial reports to its sweep."""

import hashlib
import json

import numpy as np

from core.algorithms.measures import Measures
from core.protocol.tasks import TrialMeasure
from core.spec.plan import Plan

# The value is over all examples. This many are enough to tell whether two trials differ.
MOST_COMPARED_EXAMPLES = 5000


def trial_measure(measures: Measures, metric: str, rows: np.ndarray, plan: Plan) -> TrialMeasure:
    """Returns the sweep's metric. `rows` holds each measured example's row in the data."""
    sums = measures.loss if metric == "loss" else measures.means[metric]
    assert sums is not None
    is_per_token = metric == "loss" and measures.tokens is not None
    items = np.asarray(measures.tokens) if is_per_token else np.ones(len(sums))
    identity = json.dumps([plan.data_sha256, rows.tolist()], sort_keys=True)
    rows_sha256 = hashlib.sha256(identity.encode()).hexdigest()
    if not np.isfinite(sums).all():
        return TrialMeasure(value=None, rows_sha256=rows_sha256)
    compared = slice(MOST_COMPARED_EXAMPLES)
    return TrialMeasure(
        value=float(sums.sum() / items.sum()),
        rows_sha256=rows_sha256,
        rows=rows[compared].tolist(),
        sums=sums[compared].tolist(),
        items=items[compared].tolist(),
    )
