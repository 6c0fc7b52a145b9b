"""From measured losses to each setting's best rate, the rule's exponents, and the table."""

import math
from collections.abc import Iterator

import numpy as np

from benchmarks.defaults.tasks import TASKS
from benchmarks.defaults.trials import Setting, Trials
from core.planning.learning_rate import default_learning_rate
from core.spec.job import JobSpec

WIDTHS = {"135M": 576, "360M": 960}


def default_rate(setting: Setting) -> float:
    """Returns the rate that a plan would choose."""
    fields = setting.spec() | {"data": {"train": "file-" + "0" * 24}}
    spec = JobSpec.model_validate(fields)
    return default_learning_rate(spec, width=WIDTHS[setting.model], steps=setting.steps)


def best_rate(losses: dict[float, float]) -> float | None:
    """Returns the low point of a parabola in log rate, through the best rate and its neighbours.

    Returns None while the best rate has no neighbour on one side.
    """
    rates = sorted(losses)
    at = rates.index(min(losses, key=losses.__getitem__))
    if at in (0, len(rates) - 1):
        return None
    near = rates[at - 1 : at + 2]
    curvature, slope, _ = np.polyfit(np.log(near), [losses[rate] for rate in near], 2)
    return math.exp(-slope / (2 * curvature))


def exponents(trials: Trials, settings: list[Setting]) -> dict[str, float]:
    """Fits log best rate by least squares, with a level of its own for each task."""
    best = {each: best_rate(trials.losses.get(each, {0: 0})) for each in settings if each.rank}
    known = {each: rate for each, rate in best.items() if rate}
    columns = {
        "width": [WIDTHS[each.model] for each in known],
        **{name: [getattr(each, name) for each in known] for name in ("alpha", "batch", "steps")},
    }
    tasks = sorted({each.task for each in known})
    levels = [[each.task == task for each in known] for task in tasks]
    design = np.column_stack([*np.log(list(columns.values())), *levels])
    solution = np.linalg.lstsq(design, np.log(list(known.values())))[0]
    return dict(zip(columns, solution.tolist(), strict=False))


def table(trials: Trials, settings: list[Setting]) -> Iterator[str]:
    """Yields a Markdown table of the default against the best rate."""
    yield (
        "| Algorithm | Task | Model | Setting | Default | Best rate | Loss before | At the default "
        "| Lowest | Share of the best improvement |"
    )
    yield "|---" * 10 + "|"
    for setting in settings:
        losses = trials.losses.get(setting, {0: 0})
        if (best := best_rate(losses)) is None:
            continue
        default, before, lowest = (
            default_rate(setting),
            trials.before[setting],
            min(losses.values()),
        )
        rates = sorted(losses)
        loss = np.interp(math.log(default), np.log(rates), [losses[rate] for rate in rates])
        mark = "" if default in losses else "~"
        cells = [TASKS[setting.task][1]["name"], setting.task, setting.model, _changes(setting)]
        cells += [f"{default:.1e}", f"{best:.1e}", f"{before:.3f}"]
        if rates[0] <= default <= rates[-1]:
            share = (before - loss) / (before - lowest)
            cells += [f"{mark}{loss:.3f}", f"{lowest:.3f}", f"{mark}{share:.1%}"]
        else:
            cells += ["not measured", f"{lowest:.3f}", ""]
        yield f"| {' | '.join(cells)} |"


def _changes(setting: Setting) -> str:
    """Returns how a setting differs from the usual one."""
    usual = vars(Setting(setting.task, setting.model))
    changes = [f"{name} {value}" for name, value in vars(setting).items() if value != usual[name]]
    return ", ".join(changes) if setting.rank else "all weights"
