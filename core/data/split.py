"""Choosing the held-out examples."""

import numpy as np

from core.protocol.tasks import Parent, PlanTask
from core.spec.job import JobSpec

HELD_OUT = "held_out.npy"  # the mask: beside a plan's tokens, and kept in a job's own folder


def hold_out(prompt_hashes: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """Returns a seeded mask that holds out at most `wanted` examples.

    Examples with equal prompts are either all held out or all trained on.
    """
    _, group_of, sizes = np.unique(prompt_hashes, return_inverse=True, return_counts=True)
    chosen = np.zeros(len(sizes), dtype=bool)
    for group in np.random.default_rng(seed).permutation(len(sizes)):
        if wanted == 0:
            break
        if sizes[group] <= wanted:
            chosen[group] = True
            wanted -= sizes[group]
    return chosen[group_of]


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
