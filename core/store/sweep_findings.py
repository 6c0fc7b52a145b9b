"""Warns when a sweep's leaders are too close to call, or its grid is too narrow."""

from collections.abc import Iterator
from typing import Any

from core.protocol.tasks import TrialMeasure
from core.spec.sweep import describe
from core.store.tables import Json, Sweep, Trial

Finalist = tuple[Trial, TrialMeasure]


def findings_of(sweep: Sweep, finalists: list[Finalist]) -> list[Json]:
    """Returns findings about the winner, and the runner-up if one reached the end."""
    [(winner, _), *_] = finalists
    close = _too_close(sweep, *finalists) if len(finalists) == 2 else ()
    return [*close, *_edges(sweep, winner)]


def _too_close(sweep: Sweep, winner: Finalist, runner_up: Finalist) -> Iterator[Json]:
    # Imported here, so that an API that runs no sweep never loads numpy.
    import numpy as np

    from core.evaluation.held_out import compare_losses

    (best, first), (second_best, second) = winner, runner_up
    arrays = map(np.array, (second.sums, first.sums, first.items, first.rows))
    change = compare_losses(*arrays)
    if change.verdict == "not_shown":
        message = (
            f"The two leaders, {describe(best.settings)} and {describe(second_best.settings)}, "
            f"cannot be told apart on {change.rows} held-out examples: the 95% interval of the "
            f"difference in {sweep.metric} is {change.change_low:+.4f} to "
            f"{change.change_high:+.4f}. Either will do, or hold out more rows."
        )
        yield {"code": "leaders_tied", "message": message, "field": None}


def _edges(sweep: Sweep, winner: Trial) -> Iterator[Json]:
    for field, values in sweep.grid.items():
        value = winner.settings[field]
        if len(values) < 2 or not all(map(_is_number, values)) or value == 0:
            continue
        if value in (min(values), max(values)):
            end, further = ("lowest", "lower") if value == min(values) else ("highest", "higher")
            message = (
                f"The best {field}, {value:g}, is at the edge of the grid: it is the {end} value "
                f"that was tried. A {further} one may do better."
            )
            yield {"code": "edge_of_grid", "message": message, "field": field}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
