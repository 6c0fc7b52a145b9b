"""Flattens a job's spec and result into the names and values that trackers show in tables."""

import json
from typing import Any

_FIGURES = ("verdict", "decided_by", "held_out", "perplexity", "general_text", "measures")


def summary_of(status: str, error: dict[str, Any] | None, report: Any) -> dict[str, float | str]:
    """Returns a job's status, error and main figures. Completions are user data, so stay out."""
    figures = {name: report.get(name) for name in _FIGURES} if report else None
    summary = flatten({"status": status, "error": error, "report": figures})
    return {name: value for name, value in summary.items() if value is not None}


def flatten(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = json.dumps(value) if isinstance(value, list) else value
    return flat
