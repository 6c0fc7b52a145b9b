"""The `TUNERY_*` variables, and the trackers' own."""

import os
from collections.abc import Iterator
from typing import get_args

from pydantic import ValidationError

from core import trackers
from core.errors import did_you_mean
from core.settings import Settings
from core.spec.trackers import TrackerType
from worker.doctor.checks import Finding

_PREFIX = "TUNERY_"
_READ_ELSEWHERE = ("URL", "API_KEY", "LISTEN")  # by clients, and by the compose file


def usable_settings() -> Settings:
    """Returns the settings with each bad value replaced by its default, so other checks can run."""
    fields = Settings.model_fields
    return Settings(**{n: fields[n].get_default(call_default_factory=True) for n in _bad_values()})


def check_settings() -> list[Finding]:
    fix = "Correct it, or unset it for the default. The service will not start with it."
    findings = [
        Finding("fail", f"{_PREFIX}{name.upper()}: {problem}.", fix)
        for name, problem in _bad_values().items()
    ]
    findings += [*_unknown_names(), *_missing_roots(usable_settings())]
    return findings or [Finding("ok", "Every TUNERY_* variable is known and valid.")]


def _bad_values() -> dict[str, str]:
    try:
        Settings()
    except ValidationError as error:
        return {str(e["loc"][0]): e["msg"].removeprefix("Value error, ") for e in error.errors()}
    return {}


def _unknown_names() -> Iterator[Finding]:
    known = [*(name.upper() for name in Settings.model_fields), *_READ_ELSEWHERE]
    for variable in sorted(os.environ):
        name = variable.upper().removeprefix(_PREFIX)
        if variable.upper().startswith(_PREFIX) and name not in known:
            # Compare without the prefix, which would make any two names look alike.
            nearest = did_you_mean(name, known).strip().replace("'", f"'{_PREFIX}", 1)
            fix = nearest or "Unset it. docs/guides/deployment.md lists the settings."
            yield Finding("warn", f"{variable} is no setting, and is ignored.", fix)


def _missing_roots(settings: Settings) -> Iterator[Finding]:
    for name in ("model_roots", "data_roots", "grader_roots"):
        for folder in getattr(settings, name):
            if not os.path.isdir(folder):  # noqa: PTH112  (Path's raises if it may not look)
                detail = f"{_PREFIX}{name.upper()} names {folder}, which is no folder."
                yield Finding("warn", detail, "Mount it, or correct the path.")


def check_trackers() -> Iterator[Finding]:
    """Reports on each tracker. One that is not installed fails only if it has been configured."""
    for kind in get_args(TrackerType):
        step = trackers.missing_step(kind)
        if step is None:
            yield Finding("ok", f"{kind} is ready for jobs to name.")
        elif kind != "tensorboard" and trackers.is_configured(kind):
            yield Finding("fail", f"{kind} is configured and not installed.", f"To use it, {step}.")
        else:
            yield Finding("ok", f"{kind} is off.", f"To use it, {step}.")
