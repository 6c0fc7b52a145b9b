"""Plug-ins that wait on something: concurrency, retries and the hash of their code."""

import hashlib

import pytest

from core.graders.answer import GraderFault
from core.graders.concurrent import run_concurrently
from tests.support.graders import grader_set, rewards

IN_THREADS = """
import threading
together = threading.Barrier(8, timeout=30)

def grade(answer):
    together.wait()
    return int(answer.text)
"""
ASYNC = """
import asyncio
together = asyncio.Barrier(8)

async def grade(answer):
    await asyncio.wait_for(together.wait(), 30)
    return int(answer.text)
"""
# A connection to SQLite refuses every thread but its own.
KEEPS_STATE = """
import sqlite3
from _flaky import fail_once

database = sqlite3.connect(":memory:")
database.execute("CREATE TABLE seen (text)")

def grade(answer):
    fail_once(answer.text)
    return database.execute("INSERT INTO seen VALUES (?)", [answer.text]).lastrowid
"""
FLAKY = """
waiting = {"b"}

def fail_once(text):
    if text in waiting:
        waiting.remove(text)
        raise ConnectionError
"""


def plugin(folder, source, report=None, **options):
    (folder / "mine.py").write_text(source)
    grader = {"type": "python", "plugin": "mine"} | options
    return grader_set(grader, roots=[folder], report=report)


@pytest.mark.parametrize(
    ("source", "options"),
    [(IN_THREADS, {"concurrency": 8}), (IN_THREADS + "TUNERY_CONCURRENCY = 8", {}), (ASYNC, {})],
    ids=["by the spec", "by the plug-in", "async"],
)
def test_a_plugin_grades_several_completions_at_once(tmp_path, source, options):
    notes = []
    with plugin(tmp_path, source, notes.append, retries=0, **options) as graders:
        for _ in range(2):
            assert rewards(graders, *map(str, range(16))) == list(range(16))
    sha256 = hashlib.sha256(source.encode()).hexdigest()
    assert [note.data for note in notes] == [{"name": "plug-in/mine", "sha256": sha256}]


def test_a_plain_plugin_keeps_its_state_and_order_through_a_retry(tmp_path):
    (tmp_path / "_flaky.py").write_text(FLAKY)
    notes = []
    with plugin(tmp_path, KEEPS_STATE, notes.append) as graders:
        assert rewards(graders, "a", "b", "c") == [1, 2, 3]
    sha256 = hashlib.sha256((KEEPS_STATE + FLAKY).encode()).hexdigest()
    assert notes[0].data["sha256"] == sha256


def test_only_a_graders_fault_is_tried_again(monkeypatch):
    monkeypatch.setattr("core.graders.concurrent.FIRST_PAUSE_SECONDS", 0)
    tries = []

    def call(item):
        tries.append(item)
        if tries.count(item) <= item:
            raise GraderFault("Not yet.")
        return 10 // item

    assert run_concurrently(call, [2, 1], concurrency=2, retries=2) == [5, 10]
    with pytest.raises(GraderFault):
        run_concurrently(call, [3], concurrency=2, retries=2)
    with pytest.raises(ZeroDivisionError):
        run_concurrently(call, [0], concurrency=2, retries=2)
    assert [tries.count(item) for item in range(4)] == [1, 2, 3, 3]
