import asyncio
import functools
import hashlib
import inspect
import json
import sys
import threading
import time
from contextlib import closing

import pytest

from tunery.handler_server import _in_requests
from tunery.handlers import MAX_RESULT_BYTES, CallRunner, Handler, grader_handler
from tunery.source_hash import source_hash


def outcomes(function, texts=("a",), **settings):
    call = {"handler": "grader/g", "method": "grade", "timeout_seconds": 30, "retries": 0}
    call |= {"concurrency": 4} | settings
    with closing(CallRunner([grader_handler("g", function)])) as runner:
        running = [
            runner.start(call | {"id": text, "payload": {"answer": {"text": text}, "args": {}}})
            for text in texts
        ]
        return [future.result(60) for future in running]


def test_async_calls_share_a_loop_up_to_the_concurrency():
    together, running = asyncio.Barrier(4), []

    class Grader:
        async def __call__(self, answer):
            running.append(answer)
            await together.wait()
            at_once = len(running)
            await together.wait()
            running.remove(answer)
            await together.wait()
            return at_once

    assert [each["result"] for each in outcomes(Grader(), "abcdefgh")] == [4] * 8


def test_a_call_that_raises_is_tried_again(monkeypatch):
    monkeypatch.setattr("tunery.handlers.FIRST_PAUSE_SECONDS", 0)
    for retries, wanted in ((2, "result"), (1, "error")):
        divisors = iter([0, 0, 2])
        [outcome] = outcomes(lambda _: 1 / next(divisors), retries=retries)  # noqa: B023
        assert wanted in outcome


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _: None, "It returned None. It must return a finite number."),
        (lambda _: "1", "It returned '1'."),
        (lambda _: float("nan"), "It returned nan."),
        (lambda _: 10**400, "It must return a finite number."),
        (lambda _: sys.exit(3), "It raised SystemExit: 3."),
        (lambda _: next(iter([])), "StopIteration"),
        (lambda _: sys.exit("\0\ud800"), r"\0\ud800"),
        (lambda: 1, "takes 0 positional arguments"),
    ],
    ids=range(8),
)
def test_what_is_no_score_is_an_error_and_never_a_zero(function, words):
    [outcome] = outcomes(function)
    assert words in outcome["error"] and "result" not in outcome


def test_a_call_runs_out_of_time_even_if_it_blocks_the_event_loop():
    released = threading.Event()

    async def blocks(_):
        released.wait(30)

    for function in (blocks, lambda _: released.wait(30)):
        assert outcomes(function, timeout_seconds=0.05)[0]["timed_out"]
    released.set()


def test_closing_does_not_wait_for_a_call_that_hangs():
    began, released = threading.Event(), threading.Event()
    runner = CallRunner([Handler("h", {"m": lambda _: began.set() or released.wait(60)}, "")])
    call = {"id": "1", "handler": "h", "method": "m", "payload": None, "concurrency": 1}
    future = runner.start(call | {"timeout_seconds": 60, "retries": 5})
    began.wait(30)
    runner.close()
    assert future.done() and future.exception()
    released.set()


def test_results_are_posted_in_requests_that_the_service_accepts():
    results = [{"id": str(n), "result": "x" * (MAX_RESULT_BYTES // 3)} for n in range(5)]
    requests = _in_requests(results)
    assert [each for request in requests for each in request] == results
    assert max(len(json.dumps(request)) for request in requests) < 2**20


def test_the_hash_is_that_of_the_source_and_of_what_it_uses_in_its_file(tmp_path):
    def plain(answer):
        return time.time()

    assert source_hash(plain) == hashlib.sha256(inspect.getsource(plain).encode()).hexdigest()
    assert source_hash(functools.partial(functools.cache(plain))) == source_hash(plain)
    source = "LIMIT = 1\nother = 1\ndef helper(): return 2\ndef grade(a): return helper() + LIMIT\n"
    edits = [("", ""), ("other = 1", "other = 5"), ("T = 1", "T = 5"), ("2", "5"), ("+", "-")]
    for has_file in (True, False):
        hashes = []
        for number, edit in enumerate(edits):
            path, scope = tmp_path / f"{has_file}{number}.py", {"__name__": "mine"}
            if has_file:
                path.write_text(source.replace(*edit))
            exec(compile(source.replace(*edit), path, "exec"), scope)
            hashes.append(source_hash(scope["grade"]))
        assert hashes[0] == hashes[1] and len(set(hashes)) == 4
