"""Choosing the held-out examples, and then how often each of the others is trained on."""

import numpy as np

from core.protocol.tasks import Parent, PlanTask
from core.spec.job import JobSpec

HELD_OUT = "held_out.npy"  # the mask: beside a plan's tokens, and kept in a job's own folder
FEW_HELD_OUT = 20


def hold_out(
    prompt_hashes: np.ndarray, wanted: int, seed: int, source_sizes: list[int] | None = None
) -> np.ndarray:
    """Returns a seeded mask that holds out at most `wanted` examples, a share from each source.

    Examples with equal prompts are either all held out or all trained on, even across sources.
    """
    _, first, group_of, sizes = np.unique(
        prompt_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    source_of = np.searchsorted(np.cumsum(source_sizes or len(prompt_hashes)), first, side="right")
    wanted_of = _shares(wanted, np.bincount(source_of, weights=sizes))
    chosen = np.zeros(len(sizes), dtype=bool)
    for group in np.random.default_rng(seed).permutation(len(sizes)):
        if wanted == 0:
            break
        if sizes[group] <= wanted_of[source_of[group]]:
            chosen[group] = True
            wanted_of[source_of[group]] -= sizes[group]
            wanted -= sizes[group]
    return chosen[group_of]


def _shares(wanted: int, sizes: np.ndarray) -> np.ndarray:
    """Shares `wanted` among sources by their size.

    A small source comes first, with enough examples for figures of its own, as far as a tenth of it
    and half of `wanted` allow. No source gives all that it has.
    """
    least = np.minimum(sizes // 10, min(FEW_HELD_OUT, wanted // (2 * max(len(sizes), 1))))
    shares, most = least.astype(int), np.maximum(sizes - 1, 0) if len(sizes) > 1 else sizes
    for _ in range(min(wanted, int(most.sum())) - shares.sum()):
        shares[np.where(shares < most, sizes / (shares + 0.5), 0).argmax()] += 1
    return shares


def repeats_of(is_trained: np.ndarray, weight: float, seed: tuple[int, ...]) -> np.ndarray:
    """Returns how often an epoch has each of one source's examples: 0 for those held out.

    A fraction of the weight goes to a seeded choice of the examples. At least one is trained on.
    """
    trained, repeats = np.flatnonzero(is_trained), np.zeros(len(is_trained), dtype=np.int64)
    if len(trained):
        each, more = divmod(max(round(weight * len(trained)), 1), len(trained))
        repeats[trained] = each
        repeats[np.random.default_rng(seed).choice(trained, more, replace=False)] += 1
    return repeats


def split_to_repeat(task: PlanTask, sha256: str, examples: int) -> np.ndarray | None:
    """Returns the parent job's held-out mask, if this job evaluates it on its training file.

    The seed alone would not reproduce the split: it depends on the tokens, and many templates write
    today's date.
    """
    parent = task.parent
    if not (isinstance(parent, Parent) and parent.plan and parent.job_folder):
        return None
    is_same_file, kept = (
        parent.plan.data_sha256.get("train") == sha256,
        parent.job_folder / HELD_OUT,
    )
    if not (is_same_file and kept.is_file() and JobSpec.model_validate(task.spec).evaluates):
        return None
    mask = np.load(kept)
    return mask if len(mask) == examples else None
