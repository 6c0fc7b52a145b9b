"""The waits between retries of a webhook or a tracker."""

_MINUTE, _HOUR = 60, 3600
_WAITS = (5, 30, 2 * _MINUTE, 10 * _MINUTE, 30 * _MINUTE, *(h * _HOUR for h in (1, 2, 4, 8, 8)))


def next_try(now: float, failures: int) -> float | None:
    """Returns when to try again after this many failures, or None after about a day of tries."""
    return now + _WAITS[failures - 1] if failures <= len(_WAITS) else None
