"""Shows what a `predict` job has found."""

from itertools import islice
from typing import TYPE_CHECKING

from tunery.commands import tables
from tunery.commands.output import say

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.types import Job, Report

SHOWN_CONFUSIONS = 5


def show_predictions(client: "Client", job: "Job", report: "Report", wrong_rows: int) -> None:
    """Prints the totals, the commonest confusions, and the first of the wrong rows."""
    for note in report.notes:
        say(note)
    if confusions := client.prediction_summary(job).confusions[:SHOWN_CONFUSIONS]:
        say()
        rows = ([each.reference, each.answer or "(nothing)", each.rows] for each in confusions)
        tables.table(["WANTED", "ANSWERED", "ROWS"], rows)
    for row in islice(client.predictions(job, wrong=True), wrong_rows):
        say()
        texts = {"Row": row.number, "Prompt": row.prompt, "Wanted": row.reference}
        tables.fields(
            texts | {"Answered": not row.error and (row.answer or " "), "Error": row.error}
        )


def next_steps(job: "Job") -> list[list[str]]:
    return [
        [f"  tunery report {job.id}", "see the wrong rows"],
        [f"  tunery download {job.id} -o predictions.csv", "get the rows (or .jsonl)"],
        [f"  tunery train MODEL predictions:{job.id}", "train on them"],
    ]
