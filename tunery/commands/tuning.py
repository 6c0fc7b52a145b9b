"""Shows the ranking of a sweep that the service runs."""

from typing import TYPE_CHECKING, Any

from tunery.commands import output, tables
from tunery.commands.output import say
from tunery.commands.sweeps import shown

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.types import Sweep, Trial


def show_sweep(client: "Client", sweep: "Sweep") -> None:
    """Prints the ranking of the trials, and what the service found."""
    header = [
        "RANK",
        "JOB",
        "SETTINGS",
        "RATE",
        "STEPS",
        f"HELD-OUT {sweep.metric.upper()}",
        "OUTCOME",
    ]
    rows = ([rank, *_cells(trial)] for rank, trial in enumerate(sweep.trials, 1))
    tables.table(header, rows, spare=["RATE"])
    if sweep.full_grid_steps:
        share = sweep.steps_trained / sweep.full_grid_steps
        say(
            f"{sweep.id} ({sweep.status}) has trained {sweep.steps_trained:,} steps, {share:.0%} "
            "of the full grid's. Values compare only between trials that trained equally far."
        )
    for finding in sweep.findings:
        say(output.styled(finding.message, fg="yellow"))
    say(f"Compare the trials: {client.url}/#/compare?sweep={sweep.id}")


def _cells(trial: "Trial") -> list[Any]:
    settings = " ".join(
        f"{field.rpartition('.')[2]}={shown(value)}" for field, value in trial.settings.items()
    )
    rate = trial.learning_rate and f"{trial.learning_rate:.3g}"
    steps = trial.total_steps and f"{trial.step}/{trial.total_steps}"
    return [trial.id, settings, rate, steps, output.figure(trial.value), trial.outcome]
