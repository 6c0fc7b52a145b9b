"""Sweeps in the store: the rounds, who goes on, and what is said of the winner."""

import random

import pytest

from core.errors import TuneryError
from core.protocol.tasks import HeldOutMeasured, TrialMeasure
from core.spec.sweep import SweepSpec
from core.store import halving, jobs, progress, states, sweeps
from core.store.storage import Storage
from core.store.tables import Sweep
from tests.support import store_steps as steps

RATE = "training.learning_rate"
STEPS = 40


@pytest.fixture
def play(tx, tmp_path, monkeypatch):
    """Runs a sweep as a worker would. `loss` gives a trial's held-out loss by its rate and step."""
    plan_result = steps.plan_result
    changes = {"steps": STEPS, "rows": {"train": 100, "eval": 50}}
    monkeypatch.setattr(steps, "plan_result", lambda spec: plan_result(spec) | changes)

    def train(job, loss):
        if not (orders := sweeps.orders_for(tx, job)):
            return states.succeed(tx, job, {"checks": []})
        value = loss(job.spec["training"]["learning_rate"], orders.pause_at)
        if value == "fails":
            return states.fail(tx, job, steps.ERROR)
        noise = random.Random(job.spec["training"]["learning_rate"])
        sums = [] if value is None else [value + noise.gauss(0, 0.1) for _ in range(50)]
        rows = {"rows": list(range(len(sums))), "items": [1] * len(sums), "rows_sha256": "same"}
        measure = TrialMeasure(value=value, sums=sums, **rows)
        states.set_progress(job, step=orders.pause_at)
        measured = HeldOutMeasured(step=orders.pause_at, loss=value, for_sweep=measure)
        progress.record(tx, None, job, measured, 2)
        steps.save(tx, Storage(tmp_path), job, orders.pause_at)
        assert sweeps.pause_if_round_is_over(tx, job)

    def play(rates, loss, rounds=10, **plan):
        changes.update(plan)
        sweep = sweeps.submit(tx, steps.user(tx), SweepSpec(spec=steps.SPEC, grid={RATE: rates}))
        steps.plan_all(tx)
        for _ in range(rounds):
            while job := steps.run(tx):
                train(job, loss)
            for decide in halving.due_decisions(tx):
                decide()
        return sweep

    return play


def reached(sweep):
    return {t.settings[RATE]: t.job.progress["step"] for t in halving.ranking(sweep)}


def test_the_worse_half_stops_after_each_round_and_only_the_winner_finishes(play):
    sweep = play([1, 2, 3, 4, 5, 6], lambda rate, step: abs(rate - 3.2) + 1 / step)
    assert list(reached(sweep).items()) == [(3, 40), (4, 40), (2, 20), (5, 10), (1, 10), (6, 10)]
    winner, *losers = (trial.job for trial in halving.ranking(sweep))
    assert (sweep.status, sweep.best_id, winner.status) == ("succeeded", winner.id, "succeeded")
    assert {job.status for job in losers} == {"cancelled"} and sweep.findings == []
    assert {trial.job.spec["metadata"]["sweep"] for trial in sweep.trials} == {sweep.id}


def test_a_slow_starter_that_survives_can_win(play):
    sweep = play([1, 2, 3, 4], lambda rate, step: 0.1 if (rate, step) == (2, STEPS) else rate)
    assert list(reached(sweep)) == [2, 1, 3, 4]


def test_close_leaders_and_a_winner_at_the_edge_are_named(play):
    sweep = play([1, 2, 3], lambda rate, step: {1: 2.0, 2: 1.001, 3: 1.0}[rate])
    tied, edge = sweep.findings
    assert (
        tied["code"] == "leaders_tied" and "learning_rate=3 and learning_rate=2" in tied["message"]
    )
    assert (edge["code"], edge["field"]) == ("edge_of_grid", RATE) and "higher" in edge["message"]


def test_trials_that_fail_or_diverge_lose(play):
    sweep = play([1, 2, 3], lambda rate, step: {1: "fails", 2: None, 3: 9.0}[rate])
    assert sweep.status == "succeeded" and list(reached(sweep)) == [3, 2, 1]


@pytest.mark.parametrize(
    ("loss", "plan", "words"),
    [
        ("fails", {}, "No trial is left"),
        (None, {}, "finite"),
        (1.0, {"rows": {"train": 9, "eval": 0}}, "this data has none"),
    ],
)
def test_a_sweep_that_can_have_no_winner_fails_with_the_cause(play, loss, plan, words):
    sweep = play([1, 2], lambda rate, step: loss, **plan)
    assert sweep.status == "failed" and words in sweep.error["message"]
    assert all(trial.job.status in states.ENDED for trial in sweep.trials)


def test_rounds_of_a_short_job_that_end_at_one_step_are_decided_without_a_device(play):
    sweep = play([1, 2, 3, 4, 5, 6], lambda rate, step: rate, steps=3)
    assert sweep.status == "succeeded"
    assert [trial.job.attempt for trial in sweep.trials] == [2, 1, 1, 1, 1, 1]


def test_cancelling_ends_the_trials_and_spares_a_loser_that_was_retried(play, tx, tmp_path):
    sweep = play([1, 2, 3, 4], lambda rate, step: rate, rounds=1)
    loser = sweep.trials[-1].job
    jobs.retry(tx, loser)
    assert sweeps.orders_for(tx, loser) is None
    sweeps.cancel(tx, sweep)
    assert [trial.job.status for trial in sweep.trials] == ["cancelled"] * 3 + ["queued"]
    states.cancel(tx, loser)
    for trial in sweep.trials:
        jobs.delete_job(tx, Storage(tmp_path), trial.job)
    sweeps.forget_empty(tx)
    assert tx.query(Sweep).count() == 0


def test_an_idempotency_key_gives_the_same_sweep_again(tx):
    request = SweepSpec(spec=steps.SPEC)
    first = sweeps.submit(tx, steps.user(tx), request, "once")
    assert sweeps.submit(tx, steps.user(tx), request, "once") is first
    with pytest.raises(TuneryError, match="differs"):
        sweeps.submit(tx, steps.user(tx), SweepSpec(spec=steps.SPEC, stop_early=False), "once")
