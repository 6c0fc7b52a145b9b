"""Shows the figures of each source of a data mix."""

from typing import TYPE_CHECKING

from tunery.commands import tables
from tunery.commands.output import say

if TYPE_CHECKING:
    from tunery.types import Change, Plan, Report

_HEADER = ["SOURCE", "NAME", "ROWS USED", "WEIGHT", "IN AN EPOCH", "HELD OUT", "TRAINED TOKENS"]


def show_planned(plan: "Plan") -> None:
    """Prints a line for each source. Its first cell is what `--set` calls the source."""
    rows = []
    for field in ("train", "eval"):
        for at, each in enumerate(source for source in plan.sources if source.source == field):
            trained = each.tokens.trained
            rows.append(
                [
                    f"data.{field}" + f".{at}" * isinstance(plan.spec["data"][field], list),
                    each.name,
                    f"{each.read - each.rejected:,} of {each.read:,}",
                    f"{each.weight:g}" if field == "train" else None,
                    f"{each.train:,}",
                    f"{each.eval:,}",
                    f"{trained:,} ({trained / plan.tokens.trained:.0%})" if trained else None,
                ]
            )
    if rows:
        say()
        tables.table(_HEADER, rows, spare=["WEIGHT", "HELD OUT"])


def figures_of(report: "Report") -> "dict[str, Change]":
    """Returns each source's figures, by a title that names the source."""
    return {
        f"{source.name}: {name}": change
        for source in report.sources
        for name, change in ({"loss": source.held_out} | source.measures).items()
        if change
    }
