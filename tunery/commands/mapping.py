"""Stops `train` on a table such as `text,label`, and offers to map its columns."""

import copy
import json
import shlex
import sys
from functools import reduce
from operator import getitem
from typing import TYPE_CHECKING, Any

import typer

from tunery.commands import output
from tunery.errors import TuneryError

if TYPE_CHECKING:
    from tunery.commands.sweeps import Variant
    from tunery.types import Plan

Place = tuple[Any, ...]  # the keys that lead to the section of a spec that takes the mapping
_DATA = ("data",)


def suggestions(plan: "Plan") -> dict[Place, dict[str, str]]:
    """Returns the mappings that a plan suggests, for all of its data or for sources in a list."""
    found: dict[Place, dict[str, str] | None] = {_DATA: plan.suggested_columns}
    for field in ("train", "eval"):
        sources = (source for source in plan.sources if source.source == field)
        found |= {("data", field, at): each.suggested_columns for at, each in enumerate(sources)}
    return {place: columns for place, columns in found.items() if columns}


def offer(suggested: dict[str, str], place: Place = _DATA) -> None:
    """Returns if the user accepts the mapping on a terminal, or else raises with the flags."""
    prompt, completion = suggested["prompt"], suggested["completion"]
    section = ".".join(map(str, place))

    def flag(role: str, column: str) -> str:
        if place == _DATA:
            return f"--{role}-column {shlex.quote(column)}"
        return "--set " + shlex.quote(f"{section}.columns.{role}={json.dumps(column)}")

    finding = ("" if place == _DATA else f"In {section}: ") + (
        f"Without a mapping, the model would only learn to continue the column '{prompt}', and "
        f"would never see '{completion}'."
    )
    if sys.stdin.isatty() and not output.is_json:
        output.remark(finding)
        question = f"Train it to answer '{prompt}' with '{completion}'?"
        if typer.confirm(output.safe(question), default=True, err=True):
            return
        finding = ""
    raise TuneryError(
        f"{finding} Nothing was submitted.\n".lstrip()
        + f"To train it to answer, add: {flag('prompt', prompt)} "
        f"{flag('completion', completion)}\n"
        f"For language modelling on the text alone, add: {flag('text', prompt)}",
        code="mapping_needed",
        param=f"{section}.columns",
    )


def with_suggested_columns(variants: "list[Variant]", plans: "dict[str, Plan]") -> "list[Variant]":
    """Returns the variants with the columns that their plans suggest, once the user agrees."""
    agreed, mapped = [], []
    for variant in variants:
        spec = copy.deepcopy(variant.spec)
        found = suggestions(plans[variant.label]) if variant.label in plans else {}
        for path, suggested in found.items():
            if (path, suggested) not in agreed:
                offer(suggested, path)
                agreed.append((path, suggested))
            section = reduce(getitem, path, spec)
            section["columns"] = (section.get("columns") or {}) | suggested
        mapped.append(variant._replace(spec=spec))
    return mapped
