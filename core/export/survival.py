"""How much of a fine-tune an export has kept."""

import math

LITTLE = 0.5


def survived(kl_export: float, kl_start: float) -> float | None:
    """Returns the share of the way from the starting model to the trained one that an export has
    gone, from 0 to 1. It is None if the two models are the same.

    For small changes a KL is a squared distance, so an export that keeps 31% of the update gets
    0.31. Rounding noise counts as a loss too.
    """
    return max(1 - math.sqrt(kl_export / kl_start), 0.0) if kl_start > 0 else None


def warning(name: str, share: float | None, advice: str) -> str | None:
    if share is None or share >= LITTLE:
        return None
    return (
        f"Only {math.floor(share * 100)}% of the fine-tune survived in the `{name}` export: "
        f"rounding moved its outputs by much of what training did, or more. {advice}"
    )
