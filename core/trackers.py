"""Checks which trackers are installed and configured for this process."""

import os
from collections.abc import Sequence
from importlib.util import find_spec

from core.errors import unsupported
from core.spec.trackers import Tracker


def is_installed(kind: str) -> bool:
    return find_spec(kind) is not None


def is_configured(kind: str) -> bool:
    """Returns whether environment variables configure the tracker.

    A personal login on the box does not count, because the team's jobs must not write with it.
    """
    if kind == "wandb":
        mode = os.environ.get("WANDB_MODE")
        has_key = any(map(os.environ.get, ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")))
        return mode == "offline" or (has_key and mode != "disabled")
    return kind != "mlflow" or bool(os.environ.get("MLFLOW_TRACKING_URI"))


def missing_step(kind: str) -> str | None:
    """Returns what the operator must still do to enable a tracker, or None."""
    settings = {
        "wandb": "WANDB_API_KEY (with WANDB_MODE unset), or WANDB_MODE=offline,",
        "mlflow": "MLFLOW_TRACKING_URI",
    }
    steps = [] if is_installed(kind) else [f"run pip install '.[{kind}]' in Tunery's clone"]
    steps += [] if is_configured(kind) else [f"set {settings[kind]} on the API"]
    return f"{', '.join(steps)} and restart the API" if steps else None


def require_trackers(trackers: Sequence[Tracker]) -> None:
    for index, tracker in enumerate(trackers):
        if step := missing_step(tracker.type):
            raise unsupported(
                f"trackers.{index}",
                f"This service is not set up for {tracker.type}. Leave it out, or ask the operator "
                f"to {step}.",
            )
