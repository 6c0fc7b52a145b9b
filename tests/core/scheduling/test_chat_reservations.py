"""Chat's memory in the queue."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.errors import TuneryError
from core.scheduling.chat_reservations import best_reservation
from core.scheduling.devices import SHARING_MARGIN
from core.scheduling.schedule import device_states_after
from core.scheduling.snapshot import ChatReservation, Snapshot, WorkerDevice
from core.settings import Policy
from core.spec.hardware import Device
from core.store import chats, people
from core.store.storage import Storage
from core.store.tables import OpenChat
from tests.support import store_steps as steps
from tests.support.scheduling import NOW, decide, job, on, placed


def offered_devices(*sizes, host=200, **fields):
    gpu = {"kind": "cuda", "name": "GPU", "host_memory_bytes": host}
    return [
        WorkerDevice("box", Device(id=str(n), memory_bytes=size, **gpu), **fields)
        for n, size in enumerate(sizes)
    ]


def device_for_chat(size, box, running=(), waiting=(), present=None, **fields):
    sizes = {offered.device.id: size for offered in box} | {"cpu": 2 * size}
    device_states = device_states_after(Snapshot(NOW, box, waiting, running, **fields), "box")
    return getattr(best_reservation(sizes, device_states, present), "device", None)


def test_chat_takes_an_idle_gpu_then_what_a_job_leaves_then_the_cpu_then_nothing():
    busy = [on(job("a1", 40, host_bytes=100), 0)]
    assert device_for_chat(20, offered_devices(80, 80), busy) == "1"
    assert device_for_chat(20, offered_devices(80, 80), busy, present="0") == "0"
    assert device_for_chat(29, offered_devices(80), busy) == "0"
    assert device_for_chat(30, offered_devices(80), busy) == "cpu"
    assert device_for_chat(40, offered_devices(80), busy) is None


def test_chat_keeps_off_a_gpu_that_is_not_to_be_shared():
    assert (
        device_for_chat(20, offered_devices(80), waiting=[job("a1")]) == "cpu"
    )  # it is about to start
    assert device_for_chat(1, offered_devices(80), [on(job("a1", 10, runs_alone=True), 0)]) == "cpu"
    assert (
        device_for_chat(1, offered_devices(80, 80), [on(job("a1", 10, devices=2), 0, 1)]) == "cpu"
    )
    assert (
        device_for_chat(
            1, offered_devices(80), [on(job("a1", 10), 0)], policy=Policy(jobs_per_gpu=1)
        )
        == "cpu"
    )
    assert device_for_chat(20, offered_devices(80, others_bytes=70)) == "cpu"
    assert device_for_chat(1, offered_devices(80, is_draining=True)) == "cpu"


def test_a_job_spares_chat_if_it_can_and_else_has_it_leave():
    chat_reservations = {"box": ChatReservation("0", 30)}
    spared = decide(offered_devices(80, 80), [job("a1")], chat_reservations=chat_reservations)
    assert placed(spared) == {"a1": "1"} and not spared.after_chat
    assert decide(
        offered_devices(80), [job("a1", 30)], chat_reservations=chat_reservations
    ).reasons == {"a1": "starting"}
    assert decide(
        offered_devices(80), [job("a1")], chat_reservations=chat_reservations
    ).reasons == {"a1": "making_room"}
    on_host = {"box": ChatReservation("cpu", 100)}
    assert decide(
        offered_devices(80), [job("a1", host_bytes=100)], chat_reservations=on_host
    ).after_chat == {"a1"}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 80), max_size=6), st.integers(1, 80))
def test_no_job_starts_into_chats_memory_and_none_waits_for_it_to_idle(sizes, held):
    waiting = [job(f"a{n}", size) for n, size in enumerate(sizes)]
    decision = decide(
        offered_devices(80), waiting, chat_reservations={"box": ChatReservation("0", held)}
    )
    at_once = [j.needs.memory_bytes for j in waiting if decision.reasons[j.job_id] == "starting"]
    assert not at_once or (sum(at_once) + held) * SHARING_MARGIN <= 80
    assert decision.starts == decide(offered_devices(80), waiting).starts


def test_a_claim_waits_until_chat_has_left(tx):
    steps.add_worker(tx)
    tx.flush()
    chats.reserve(tx, "worker", ChatReservation("cpu", 90), "a/b")
    waiting = steps.submit(tx)
    steps.plan_all(tx)
    assert not chats.must_leave(tx, "worker")
    assert steps.run(tx) is None and chats.must_leave(tx, "worker")
    assert chats.find_reservation(tx, "worker", {"cpu": 90}) is None
    chats.release(tx, "worker")
    assert steps.run(tx) is waiting


def test_the_worker_with_the_model_goes_first_and_users_take_turns(tx):
    for name in ("cold", "warm"):
        steps.add_worker(tx, name)
    admin, ada = steps.user(tx), people.add_user(tx, "ada")
    chats.reserve(tx, "warm", ChatReservation("cpu", 1), "a/b")
    for name, user in (("first", admin), ("second", admin), ("hers", ada)):
        chats.ask(tx, user, name, "a/b", 30)
        tx.now += 0.1
    assert chats.next_for(tx, "cold", {}) is None
    assert chats.next_for(tx, "warm", {}).id == "first"
    assert chats.next_for(tx, "warm", {admin.id: tx.now}).id == "hers"
    chats.refuse(tx, "second", "warm", {"code": "no_room"})
    assert chats.next_for(tx, "cold", {}).id == "second"
    tx.now += chats.HEAD_START_SECONDS
    assert chats.next_for(tx, "cold", {}).id == "first"

    with pytest.raises(TuneryError, match="may have 16"):
        for number in range(15):
            chats.ask(tx, admin, str(number), "a/b", 30)
    assert number == 14


def test_what_a_killed_api_left_is_removed(database, tmp_path):
    storage = Storage(tmp_path / "home")
    for name in ("lapsed", "wanted", "orphan", "opening"):
        storage.chat(name).mkdir()
    for name in ("wanted", "orphan"):
        os.utime(storage.chat(name), (0, 0))
    with database.write() as tx:
        steps.add_worker(tx)
        chats.ask(tx, steps.user(tx), "lapsed", "a/b", -1)
        chats.ask(tx, steps.user(tx), "wanted", "a/b", 30)
        chats.forget_abandoned(tx, storage)
        assert tx.query(OpenChat).one().id == "wanted"
    assert {folder.name for folder in storage.chats.iterdir()} == {"wanted", "opening"}
