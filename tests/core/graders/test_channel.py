import threading
from dataclasses import fields
from functools import partial

import pytest
from pydantic import ValidationError

import tunery
from core.errors import TuneryError
from core.graders import Answer
from core.graders.channel import Channel
from core.graders.client import score_on_client
from core.graders.failures import CallFailed, CallTimedOut, ClientGone
from tests.support.client_side import connect, post, serving, take_calls
from tests.support.graders import GRADERS, grader_set, rewards
from tests.support.servers import wait_for

SHOP = "environment/shop"


def client(name="sql", **options):
    return {"type": "client", "name": name} | options


def with_channel(folder, *graders):
    return grader_set(*graders, score_on_client=partial(score_on_client, Channel(folder)))


def test_a_session_stays_with_its_process_and_other_calls_move_on(tmp_path):
    old, new, channel = tmp_path / "old", tmp_path / "new", Channel(tmp_path)
    connect(tmp_path, SHOP, old)
    reset = channel.submit(SHOP, "reset", {"row": 1}, session="a")
    [call] = wait_for(lambda: take_calls(old), "the call")
    for _ in range(2):  # a result may arrive twice
        post(old, {"id": call["id"], "result": [call["payload"]]})
    assert reset.result(30) == [{"row": 1}]
    plain = channel.submit(SHOP, "look", None)
    wait_for(lambda: take_calls(old), "the call")

    connect(tmp_path, SHOP, new, old)
    step = channel.submit(SHOP, "step", None, session="a")
    assert [call["method"] for call in wait_for(lambda: take_calls(old), "the call")] == ["step"]
    connect(tmp_path, SHOP, new)
    assert isinstance(step.exception(30), ClientGone)
    [call] = wait_for(lambda: take_calls(new), "the call to be sent again")
    post(new, {"id": call["id"], "error": "It raised X."})
    assert (call["method"], type(plain.exception(30))) == ("look", CallFailed)

    connect(tmp_path, SHOP)
    assert channel.submit(SHOP, "look", None).exception(30).code == "client_gone"


def test_a_process_that_takes_calls_and_never_answers_does_not_hold_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr("core.graders.channel.SILENCE_SECONDS", 0)
    connect(tmp_path, SHOP, tmp_path / "stuck")
    future = Channel(tmp_path).submit(SHOP, "look", None, timeout_seconds=0.01)
    assert isinstance(future.exception(30), CallTimedOut)


def test_a_clients_answer_has_every_attribute_that_a_plugins_has(tmp_path):
    answer = Answer(
        messages=[{"role": "user", "content": "Größe?"}],
        completion='so</think><tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>',
        opened_thinking=True,
        columns={"size": float("inf"), "tags": ["\ud800"]},
        line=7,
    )
    got = []
    with (
        serving(tmp_path, "sql", lambda answer, points: got.append(answer) or points),
        with_channel(tmp_path, client(args={"points": 2}, weight=0.5)) as graders,
    ):
        assert graders.grade([answer]).rewards == [1]
    public = {name for name in dir(answer) if not name.startswith("_")} - {"reply_format"}
    assert {each.name for each in fields(tunery.Answer)} == public
    assert vars(got[0]) == {name: getattr(answer, name) for name in public}
    assert (got[0].reasoning, got[0].tool_calls[0]["name"]) == ("so", "f")


def test_all_of_a_steps_completions_are_graded_at_once_and_keep_their_order(tmp_path):
    together = threading.Barrier(64, timeout=30)

    def grade(answer):
        together.wait()
        return int(answer.text)

    with serving(tmp_path, "sql", grade), with_channel(tmp_path, client(retries=0)) as graders:
        assert rewards(graders, *map(str, range(64))) == list(range(64))


def test_a_failure_names_the_grader_and_the_line(tmp_path):
    answers = [Answer(completion=text, line=line) for line, text in enumerate("101", 1)]
    with (
        serving(tmp_path, "sql", lambda answer: 1 / int(answer.text)),
        with_channel(tmp_path, "json", client(retries=0)) as graders,
        pytest.raises(TuneryError, match="'sql' failed on line 2. It raised ZeroDiv") as caught,
    ):
        graders.grade(answers)
    assert (caught.value.code, caught.value.param) == ("grader_failed", "algorithm.graders.1")


def test_a_client_grader_needs_a_job_and_a_name_of_its_own():
    with pytest.raises(TuneryError, match="only a job can call it"):
        grader_set(client())
    for graders in ([{"type": "client"}], [client(), client()]):
        with pytest.raises(ValidationError, match="name"):
            GRADERS.validate_python(graders)
