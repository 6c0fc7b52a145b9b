import numpy as np
import pytest

from core.evaluation.held_out import compare_losses, compare_means, compare_perplexities
from core.spec.report import Report

TRIALS = 600


def losses(generator, rows):
    """Replies of unequal length, whose loss a token falls by 0.1."""
    tokens = generator.integers(5, 60, rows)
    before = generator.gamma(4, 0.5, rows)
    after = before + generator.normal(-0.1, 0.3, rows)
    return compare_losses(before * tokens, after * tokens, tokens), -0.1


def exact_matches(generator, rows):
    """A fifth of the rows turn right, and a tenth wrong."""
    kinds = generator.choice(4, rows, p=[0.4, 0.3, 0.2, 0.1])
    return compare_means(np.array([0, 1, 0, 1])[kinds], np.array([0, 1, 1, 0])[kinds]), 0.1


def rankings(generator, rows):
    """Six pairs from each row, which move together."""
    groups = np.repeat(np.arange(rows), 6)
    change = generator.normal(0.2, 1, rows)[groups] + generator.normal(0, 0.3, len(groups))
    return compare_means(np.zeros(len(groups)), change, groups), 0.2


@pytest.mark.parametrize(
    ("simulate", "rows"), [(losses, 8), (losses, 50), (exact_matches, 100), (rankings, 20)]
)
def test_intervals_cover_the_truth_at_their_stated_rate(simulate, rows):
    generator = np.random.default_rng(0)
    found = (simulate(generator, rows) for _ in range(TRIALS))
    covered = np.mean([change.change_low <= truth <= change.change_high for change, truth in found])
    print(f"{simulate.__name__}, {rows} rows: {covered:.1%}")
    assert covered == pytest.approx(0.95, abs=0.03)  # over three standard errors


def test_the_verdict_follows_the_direction_of_the_figure_and_needs_eight_rows():
    low, high = np.arange(8.0), np.arange(8.0) + 1
    assert [compare_losses(*pair).verdict for pair in ((high, low), (low, high), (low, low))] == [
        "better",
        "worse",
        "not_shown",
    ]
    assert compare_means(low, high).verdict == "better"
    assert compare_means(low[:7], high[:7]).verdict == "not_shown"
    assert compare_means(low, high, groups=np.arange(8) // 2).verdict == "not_shown"


def test_a_perplexity_too_large_for_a_float_is_still_json():
    change = compare_perplexities(np.full(8, 1e4), np.full(8, 2.0), np.full(8, 2))
    assert np.isfinite(change.before) and change.after == pytest.approx(np.e)


def test_a_report_stored_by_an_earlier_version_opens():
    figure = {"rows": 9, "before": 2.0, "after": 1.0, "change_low": -1.2, "change_high": -0.8}
    report = Report(verdict="better", held_out=figure, measures={"accuracy": figure}, checks=[])
    assert report.held_out.model_dump(exclude_none=True) == figure
    assert (report.answers, report.error, report.measures["accuracy"].after) == ([], None, 1.0)
