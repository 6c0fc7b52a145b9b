"""From two models' scores and answers to the report's figures."""

import json
from typing import Any

import numpy as np

from core.data.measured import Measured
from core.evaluation.held_out import compare_losses, compare_means, compare_perplexities
from core.evaluation.scoring import Scored
from core.graders import Answer, Grades
from core.spec.graders import Grader
from core.spec.preferences import Dpo, Kto, Reward
from core.spec.report import HeldOutLoss, Report, ShownAnswer, SideBySide
from core.workspace.shown import shortened

Measures = dict[str, np.ndarray]


def add_scores(
    report: Report, objective: Any, held_out: Measured, sides: list[Scored], reference: Scored
) -> None:
    """`sides` are before and after. Both losses are per token of the latter, so that models with
    different tokenizers are compared on the likelihood of the same text."""
    if not isinstance(objective, Dpo | Kto | Reward):
        report.held_out = token_loss(sides)
        report.perplexity = compare_perplexities(*_summed_losses(sides))
        if sides[1].restored is not None:
            report.measures["accuracy"] = compare_means(_restored(sides[0]), _restored(sides[1]))
        return
    about = [json.loads(example["about"]) for example in held_out.examples]
    is_wanted = np.array([row["side"] == "good" for row in about])
    if not isinstance(objective, Kto):
        is_wanted = np.tile([True, False], len(held_out))
    before, after = (_judged(objective, side, reference, is_wanted) for side in sides)
    # The pairs of one ranking, or the two sides of a pair, are not independent.
    report.held_out = compare_losses(before.pop("loss"), after.pop("loss"), groups=held_out.rows)
    for name in after:
        report.measures[name] = compare_means(before[name], after[name], held_out.rows)
    if not isinstance(objective, Reward) and is_wanted.any():
        old, new = (-side.values[is_wanted] for side in sides)
        rows = held_out.rows[sides[1].example[is_wanted]]
        report.perplexity = compare_perplexities(old, new, sides[1].tokens[is_wanted], rows)


def token_loss(sides: list[Scored]) -> HeldOutLoss:
    return compare_losses(*_summed_losses(sides))


def _summed_losses(sides: list[Scored]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    before, after = (np.bincount(side.example, -side.values) for side in sides)
    return before, after, np.bincount(sides[1].example, sides[1].tokens)


def _restored(side: Scored) -> np.ndarray:
    assert side.restored is not None
    right, asked = (np.bincount(side.example, counts) for counts in side.restored)
    return right / np.maximum(asked, 1)


def _judged(
    objective: Dpo | Kto | Reward, side: Scored, reference: Scored, is_wanted: np.ndarray
) -> Measures:
    """As each trainer's `judge` does."""
    if isinstance(objective, Reward):
        margins = _margins(side.values)
        return {"loss": np.logaddexp(0, -margins), "accuracy": _wins(margins)}
    rewards = objective.beta * (side.values - reference.values)
    if isinstance(objective, Kto):
        margins = np.where(is_wanted, rewards, -rewards)
        weights = np.where(is_wanted, objective.desirable_weight, objective.undesirable_weight)
        return {"loss": weights * np.exp(-np.logaddexp(0, margins)), "accuracy": _wins(margins)}
    return {
        "loss": np.logaddexp(0, -_margins(rewards)),
        "accuracy": _wins(_margins(rewards)),
        "likelihood_accuracy": _wins(_margins(side.values / side.tokens)),
    }


def _margins(of_pairs: np.ndarray) -> np.ndarray:
    return of_pairs[0::2] - of_pairs[1::2]


def _wins(margins: np.ndarray) -> np.ndarray:
    return (np.sign(margins) + 1) / 2


def add_answers(report: Report, before: list[Answer], after: list[Answer], shown: int) -> None:
    stops = (np.array([answer.finished for answer in side], float) for side in (before, after))
    report.measures["stopped"] = compare_means(next(stops), next(stops))
    report.answers = [
        SideBySide(
            line=after[at].line or 0,
            prompt=shortened(after[at].messages[-1]["content"]),
            reference=after[at].reference and shortened(after[at].reference or ""),
            before=_as_shown(before[at]),
            after=_as_shown(after[at]),
        )
        for at in _spread(len(after), shown)
    ]


def add_grades(
    report: Report, total: str, graders: list[Grader], before: Grades, after: Grades
) -> None:
    """`total` names the weighted sum, and each grader's score is `total/NAME`."""
    old, new = (
        {total: side.rewards} | {f"{total}/{label}": s for label, s in side.scores.items()}
        for side in (before, after)
    )
    penalties = {f"{total}/{grader.label}" for grader in graders if grader.weight < 0}
    for name in new:
        report.measures[name] = compare_means(
            np.array(old[name]), np.array(new[name]), is_penalty=name in penalties
        )
    for pair, at in zip(
        report.answers, _spread(len(after.rewards), len(report.answers)), strict=True
    ):
        pair.before.scores |= {name: scores[at] for name, scores in old.items()}
        pair.after.scores |= {name: scores[at] for name, scores in new.items()}


def _spread(count: int, most: int) -> list[int]:
    """Evenly through the rows, since a file may be sorted; and not by how the answers did."""
    shown = min(count, most)
    return [at * count // shown for at in range(shown)]


def _as_shown(answer: Answer) -> ShownAnswer:
    return ShownAnswer(text=shortened(answer.completion), stopped=answer.finished, scores={})
