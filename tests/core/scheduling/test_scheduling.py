from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.scheduling.simulation import Simulation, forecast_starts
from core.scheduling.snapshot import Running, Snapshot, WorkerDevice, accrued, decayed
from core.settings import Policy
from core.spec.hardware import Device
from tests.support.scheduling import DAY, NOW, SLICE, decide, job, on, placed


def gpus(*sizes, worker="box", kind="cuda"):
    return [
        WorkerDevice(worker, Device(id=str(n), kind=kind, name="GPU", memory_bytes=size))
        for n, size in enumerate(sizes)
    ]


def test_turns_go_by_priority_then_fair_share_then_age():
    waiting = [
        job("a1"),
        job("a2"),
        job("b1"),
        job("b2"),
        job("c1", priority=1),
        job("d1", priority=-1),
    ]
    usage = {"a": 10, "b": 5, "c": DAY}
    assert list(decide(gpus(80), waiting, usage=usage).reasons) == [
        "c1",
        "b1",
        "a1",
        "b2",
        "a2",
        "d1",
    ]
    assert list(decide(gpus(80), waiting[:4]).reasons) == ["a1", "b1", "a2", "b2"]


def test_one_persons_fifty_jobs_do_not_hold_up_anothers_first():
    waiting = [*(job(f"a{n}", seconds=600) for n in range(50)), job("b1", seconds=600)]
    busy = Snapshot(NOW, gpus(80), waiting[1:], [on(waiting[0], 0)])
    assert forecast_starts(busy, {})["b1"] == NOW + 600
    assert set(decide(gpus(80, 80), waiting).starts) == {"a0", "b1"}


def test_use_fades_by_half_each_half_life():
    policy = Policy(half_life_seconds=100)
    assert decayed(8, 200, policy) == 2
    in_slices = sum(decayed(0.01, age / 100, policy) for age in range(30_000))
    assert accrued(300, policy) == pytest.approx(in_slices, rel=1e-3)


def test_a_job_takes_the_smallest_idle_card_and_shares_one_only_with_a_margin():
    waiting = [job("a1", 20), job("a2", 30), job("a3", 30), job("a4", 10), job("a5", 9)]
    assert placed(decide(gpus(80, 24), waiting)) == {"a1": "1", "a2": "0", "a3": "0", "a5": "0"}
    small = [job(f"a{n}", 1) for n in range(9)]
    assert len(decide(gpus(80), small).starts) == Policy().jobs_per_gpu
    assert (
        len(decide(gpus(80), [job("b1", 1, runs_alone=True), *small[:1]], usage={"a": 1}).starts)
        == 1
    )
    assert (
        len(
            decide(gpus(80, 80, kind="cpu"), [job(f"a{n}", 1, kind="cpu") for n in range(3)]).starts
        )
        == 2
    )


def test_the_worker_that_asks_wins_a_tie_and_a_job_stays_on_one_worker():
    offered_devices = gpus(80, worker="frozen") + gpus(80, worker="awake")
    assert decide(offered_devices, [job("a1")], asking="awake").starts == {"a1": (("awake", "0"),)}
    assert decide(offered_devices, [job("a1", devices=2)]).reasons == {"a1": "no_device"}


def test_each_job_is_told_why_it_waits():
    [offered] = gpus(80)
    waiting = [job("a1", 90), job("a2", 60), job("a3", 10, kind="cpu"), job("a4", 40)]
    reasons = decide([replace(offered, others_bytes=30)], waiting).reasons
    assert list(reasons.values()) == ["no_device", "other_programs", "no_device", "starting"]
    assert decide([replace(offered, is_draining=True)], [job("a1")]).reasons == {"a1": "draining"}
    reasons = decide([offered], [job("a2"), job("a3")], [on(job("a1"), 0)]).reasons
    assert reasons == {"a2": "devices_busy", "a3": "behind_others"}


def test_a_user_at_their_limit_reserves_nothing_and_does_not_pass_their_own_large_job():
    waiting = [job("a2", devices=2), job("a3"), job("b1", devices=3)]
    decision = decide(
        gpus(*[80] * 4), waiting, [on(job("a1"), 0)], device_limits={"a": 2}, usage={"b": DAY}
    )
    assert decision.reasons == {"a2": "device_limit", "a3": "device_limit", "b1": "starting"}


@pytest.mark.parametrize(
    ("waiting", "running", "usage", "stop"),
    [
        (job("b1"), on(job("a1"), 0, trained=SLICE), {"a": SLICE}, "time_slice"),
        (job("b1"), on(job("a1"), 0, trained=SLICE - 1), {"a": SLICE}, None),
        (job("a2"), on(job("a1"), 0, trained=SLICE), {"a": SLICE}, None),
        (job("b1"), on(job("a1"), 0, trained=SLICE), {"a": SLICE, "b": SLICE + 1}, None),
        (job("b1"), on(job("a1", seconds=60), 0, trained=SLICE), {"a": SLICE}, None),
        (job("b1"), Running(job("a1"), (("box", "0"),)), {"a": DAY}, None),
        (job("b1"), on(job("a1", priority=1), 0, trained=DAY), {"a": DAY}, None),
        (job("b1", priority=1), on(job("a1"), 0), {"b": DAY}, "priority"),
        (job("b1", priority=1), on(job("a1"), 0, can_yield=False), {}, None),
        (job("b1", 90, priority=1), on(job("a1"), 0), {}, None),
    ],
)
def test_a_job_yields_only_where_that_gives_another_its_turn(waiting, running, usage, stop):
    assert decide(gpus(80), [waiting], [running], usage=usage).stops.get("a1") == stop


def test_no_more_jobs_yield_than_must():
    urgent, low = job("c1", priority=1), job("b1", priority=-1)
    assert decide(gpus(80, 80), [urgent], [on(job("a1"), 0), on(low, 1)]).stops == {
        "b1": "priority"
    }
    again = decide(gpus(80, 80), [urgent], [on(job("a1"), 0), on(low, 1, is_leaving=True)])
    assert (again.stops, again.reasons) == ({}, {"c1": "making_room"})
    sharing = [on(job("a1", 5, priority=-1), 0), on(job("a2", 50), 0)]
    assert set(decide(gpus(80), [urgent], sharing).stops) == {"a2"}
    wide = job("c2", devices=2, priority=1)
    assert not decide(gpus(80, 80), [wide], [on(low, 0), on(job("a1", priority=1), 1)]).stops


def test_reserved_devices_are_lent_for_a_long_wait_and_held_for_a_short_one():
    wide, small = job("b1", devices=2), job("c1")
    short = decide(gpus(80, 80), [wide, small], [on(job("a1", seconds=60), 0)])
    assert (short.starts, short.reserving) == ({}, {"b1"})
    long = decide(gpus(80, 80), [wide, small], [on(job("a1"), 0)])
    assert (placed(long), long.borrowing, long.reserving) == ({"c1": "1"}, {"c1"}, {"b1"})
    due = decide(
        gpus(80, 80),
        [replace(wide, is_reserving=True)],
        [on(small, 1, is_borrowing=True)],
        usage={"b": DAY},
    )
    assert due.stops == {"c1": "reservation"}


@pytest.mark.parametrize("seconds", [20, 1000, DAY])
def test_a_stream_of_small_jobs_from_lighter_users_does_not_starve_a_wide_one(seconds):
    running = [on(job(f"{n}", seconds=seconds + 3 * n), n) for n in range(3)]
    arrivals = [(NOW + 1 + n * 4, job(chr(300 + n), seconds=seconds)) for n in range(150)]
    start = Snapshot(NOW, gpus(*[80] * 4), [job("a1", devices=4)], running, usage={"a": DAY})
    began = next(
        at.now for at, decision in Simulation(start, arrivals).rounds() if "a1" in decision.starts
    )
    assert began - NOW <= min(seconds, SLICE) + 15


def test_the_forecast_follows_slices_chains_and_the_tail_of_a_long_queue():
    running = [on(job("a1"), 0, trained=0)]
    waiting = [job("b1", seconds=100), job("b2", seconds=100), job("c1", 90)]
    starts = forecast_starts(Snapshot(NOW, gpus(80), waiting, running), {"b2": {"b1"}})
    assert starts == {"b1": NOW + SLICE + 5, "b2": NOW + SLICE + 105}
    many = [job(f"a{n}", seconds=100) for n in range(1000)]
    starts = forecast_starts(Snapshot(NOW, gpus(80), many), {})
    assert [starts[each.job_id] for each in many] == [NOW + 100 * n for n in range(1000)]


JOBS = st.tuples(
    st.integers(0, 5000),
    st.sampled_from("abc"),
    st.sampled_from([5, 20, 35, 70]),
    st.sampled_from([1, 1, 1, 2, 3]),
    st.integers(-1, 1),
    st.sampled_from([30, 900, 7000]),
)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(JOBS, max_size=14))
def test_every_job_ends_and_no_card_or_limit_is_ever_overfilled(drawn):
    offered_devices = gpus(80, 80, 80) + [
        replace(offered, others_bytes=10) for offered in gpus(40, 80, worker="b")
    ]
    arrivals = [(at, job(f"{who}{n}", *rest)) for n, (at, who, *rest) in enumerate(sorted(drawn))]
    simulation = Simulation(Snapshot(0, offered_devices, [], device_limits={"a": 3}), arrivals)
    for moment, _ in simulation.rounds():
        assert moment.now < 5000 + 1.2 * sum(each.seconds + 20 for _, each in arrivals)
        memory, devices = Counter(), Counter()
        for each in moment.running:
            assert len({worker for worker, _ in each.device_ids}) == 1
            assert len(set(each.device_ids)) == each.job.needs.count
            memory.update(dict.fromkeys(each.device_ids, each.job.needs.memory_bytes))
            devices[each.job.owner] += len(each.device_ids)
        assert all(
            memory[c.device_id] + c.others_bytes <= c.device.memory_bytes for c in offered_devices
        )
        assert devices["a"] <= 3
    assert len(simulation.ended_at) == len(arrivals)


def test_the_time_until_a_job_yields_is_known_beforehand():
    running = [on(job("a1"), 0, trained=SLICE - 40)]
    assert decide(gpus(80), [job("b1")], running, usage={"a": SLICE}).yields_in == {"a1": 40}
    assert decide(gpus(80), [job("a2")], running, usage={"a": SLICE}).yields_in == {}
