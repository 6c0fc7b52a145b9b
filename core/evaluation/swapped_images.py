"""Tests whether a model uses its images, by measuring it with each row's taken from another row."""

from typing import Any

import numpy as np

from core.algorithms.measures import Measures
from core.data.images.store import ImageStore
from core.data.measured import Measured
from core.engine.batches import Examples
from core.evaluation.held_out import MIN_ROWS_FOR_VERDICT, compare_losses, compare_means
from core.graders import Grades
from core.protocol.tasks import Note, Reporter
from core.spec.report import Change, Report, SwappedImages

# A figure that gets worse by less than this share counts as unchanged, however sure the change is.
LEAST_CHANGE = 0.01


def with_images_swapped(examples: Any, store: ImageStore, seed: int) -> Examples | None:
    """Returns the examples with each image replaced by another, or None if there is no other.

    The other is resized to fill the same tokens. It is drawn at random, since in a sorted file the
    next row's image would often mean the same.
    """
    examples = list(examples)
    rows = (row for example in examples for row in example.get("images") or [])
    keys = list(dict.fromkeys(span["key"] for row in rows for span in row))
    if len(keys) < 2:
        return None
    ring = [keys[at] for at in np.random.default_rng(seed).permutation(len(keys))]
    sizes = {key: store.picture(key).size for key in keys}
    others = {
        key: other if sizes[other] == sizes[key] else store.in_size_of(other, key)
        for key, other in zip(ring, ring[1:] + ring[:1], strict=True)
    }

    def swapped(spans: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [span | {"key": others[span["key"]]} for span in spans]

    return [example | {"images": list(map(swapped, example["images"]))} for example in examples]


def add_swapped_loss(
    report: Report, scored: Measured, own: Measures, swapped: Measures, say: Reporter
) -> None:
    """Adds the algorithm's loss with the images swapped, on the examples that have one."""
    assert own.loss is not None and swapped.loss is not None
    chosen = _has_images(scored)
    tokens = None if own.tokens is None else own.tokens[chosen]
    change = compare_losses(own.loss[chosen], swapped.loss[chosen], tokens, scored.rows[chosen])
    _add(report, "loss", change, say)


def add_swapped_grades(
    report: Report, metric: str, prompts: Measured, own: Grades, swapped: Grades, say: Reporter
) -> None:
    """Adds the reward or the grade with the images swapped, for a job that has no loss."""
    chosen = _has_images(prompts)
    before, after = (np.array(grades.rewards)[chosen] for grades in (own, swapped))
    _add(report, metric, compare_means(before, after), say)


def _has_images(measured: Measured) -> np.ndarray:
    return np.array([any(example["images"]) for example in measured.examples], dtype=bool)


def _add(report: Report, metric: str, change: Change, say: Reporter) -> None:
    """Adds the change in a figure from the rows' own images to swapped ones, and what it means."""
    own, swapped = change.before, change.after
    worse_by = swapped - own if metric == "loss" else own - swapped
    is_sure = change.verdict == "worse" or change.rows < MIN_ROWS_FOR_VERDICT
    uses_images = is_sure and worse_by > LEAST_CHANGE * abs(own)
    report.swapped_images = SwappedImages(
        metric=metric,
        rows=change.rows,
        own=own,
        swapped=swapped,
        change_low=change.change_low,
        change_high=change.change_high,
        uses_images=uses_images,
    )
    figures = f"With the images swapped between rows, the {metric} goes from {own:.4g} to "
    figures += f"{swapped:.4g}"
    if uses_images:
        report.notes.append(f"{figures}, so the model uses its images.")
        return
    warning = (
        f"{figures}, which is not clearly worse: the model does not seem to use its images. Check "
        "that the text does not give the completion away, and that the images are legible at "
        "data.max_image_side. Then train for longer, or set training.train_vision_tower."
    )
    report.notes.append(warning)
    say(Note(type="images_unused", level="warn", message=warning))
