"""The report's figures for a classifier: macro F1, each label's results, and a caveat."""

from collections import Counter, defaultdict

from core.algorithms.measures import Measures
from core.evaluation.automatic import POOR
from core.evaluation.held_out import compare_macro_f1
from core.spec.labels import LabelResult
from core.spec.report import Report


def add_labels(report: Report, before: Measures, after: Measures) -> None:
    """Adds what follows from the labels that two classifiers chose. `accuracy` is there already."""
    assert before.labels and after.labels
    wanted, chosen = after.labels
    # Macro F1 is no mean over examples, so its interval needs a bootstrap of its own. A baseline
    # may have other names for numbered labels, so its right labels are told by `accuracy`.
    was_right = before.means["accuracy"]
    earlier = [wanted[at] if was_right[at] else name for at, name in enumerate(before.labels[1])]
    report.measures["macro_f1"] = compare_macro_f1(wanted, earlier, chosen)
    report.labels = _results(wanted, chosen)
    report.caveat = _caveat(report, wanted)


def _results(wanted: list[str], chosen: list[str]) -> list[LabelResult]:
    """Returns the figures of each label that some example has, the lowest F1 first."""
    given_to: dict[str, Counter[str]] = defaultdict(Counter)
    for label, given in zip(wanted, chosen, strict=True):
        given_to[label][given] += 1
    times_given, results = Counter(chosen), []
    for name, given_labels in given_to.items():
        rows, right = given_labels.total(), given_labels.pop(name, 0)
        result = LabelResult(
            name=name,
            rows=rows,
            precision=right / max(times_given[name], 1),
            recall=right / rows,
            f1=2 * right / (rows + times_given[name]),
            mistaken_for=given_labels.most_common(1)[0][0] if given_labels else None,
        )
        results.append(result)
    return sorted(results, key=lambda each: (each.f1, -each.rows, each.name))


def _caveat(report: Report, wanted: list[str]) -> str | None:
    """Says how the classifier is poor. Almost any beats a new head, whose labels are random."""
    accuracy, counts = report.measures["accuracy"], Counter(wanted)
    right = round(accuracy.after * accuracy.rows)
    if len(counts) > 1 and right <= max(counts.values()):
        return (
            f"Only {right} of {accuracy.rows} labels are right. Always giving the commonest label "
            "would do as well."
        )
    if accuracy.after < POOR:
        return f"Only {right} of {accuracy.rows} labels are right."
    if (f1 := report.measures["macro_f1"].after) < POOR:
        return f"Macro F1 is only {f1:.2f}, so the classifier gets the rarer labels wrong."
    return None
