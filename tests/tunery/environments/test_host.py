"""What an environment's process makes of functions, classes and what they return."""

import asyncio
import sqlite3
import threading
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from tunery.environments import EnvironmentHost, environment_tools
from tunery.errors import TuneryError
from tunery.handlers import HandlerFault

RESET = {"episode": "e", "seconds": 60, "row": {"n": 3}, "seed": 5, "args": {}, "tools": []}
RESET["needs_rewards"] = False


def divide(
    top: int, bottom: float = 1, unit: Literal["m", "kg"] = "m", tags: list[str] | None = None
):
    """Divides two numbers.

    Args:
        top: The number
            to divide.
        bottom: The divisor.
        unit: Its unit.
        tags: Any labels.
    """
    return {"result": top / bottom}


async def greet(name: str):
    return f"Hello {name} \udc80"


def calling(*calls):
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": made}


def play(environment, *messages, **changes):
    async def run():
        host = EnvironmentHost(environment)
        call = RESET | {"tools": [tool["function"]["name"] for tool in host.tools]} | changes
        results = [await host.reset(call)]
        return results + [await host.step(call | {"message": each}) for each in messages]

    return asyncio.run(run())


def returning(value):
    return type("Fixed", (), {"reset": lambda *_: None, "step": lambda *_: value})


def test_a_function_is_described_as_transformers_describes_it():
    assert environment_tools([divide]) == [get_json_schema(divide)]


@pytest.mark.parametrize(
    "environment, words",
    [
        ([lambda: 1], "not a function with a name"),
        ([play], "tool play as `environment`"),
        ([divide, divide], "same name"),
        (divide, "a list of functions"),
        (dict, "no method `reset`"),
        (type("Lazy", (returning(None),), {"tools": property(list)}), "body of the class"),
    ],
)
def test_what_is_no_environment_is_refused(environment, words):
    with pytest.raises(TuneryError, match=words):
        EnvironmentHost(environment)


def test_the_model_reads_the_results_and_the_errors_of_its_calls():
    message = calling(
        ("divide", {"top": 3, "bottom": 2}),
        ("greet", {"name": "Åsa"}),
        ("divide", {"top": 1, "bottom": 0}),
        ("divide", {"up": 1}),
        ("add", {}),
    )
    _, called, ended = play([divide, greet], message, {"role": "assistant", "content": "1.5"})
    assert [each["content"] for each in called["observation"]] == [
        '{"result": 1.5}',
        "Hello Åsa \\udc80",
        "Error: ZeroDivisionError: division by zero",
        "Error: TypeError: divide() got an unexpected keyword argument 'up'",
        'Error: there is no tool "add".',
    ]
    assert called["tool_errors"] == [False, False, True, True, True]
    assert (called["done"], ended["done"]) == (False, True)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"tools": []}, "environment_tools"),
        ({"tools": ["add"]}, "offers the tool add"),
        ({"needs_rewards": True}, "algorithm.graders"),
        ({"args": {"a": 1}}, "takes no `args`"),
    ],
)
def test_a_spec_that_does_not_fit_the_tools_is_refused(changes, words):
    with pytest.raises(HandlerFault, match=words):
        play([divide], **changes)


def test_a_class_gets_its_args_row_and_seed_keeps_one_thread_and_is_closed():
    closed = []

    class Database:
        def __init__(self, factor):
            self.factor, self.database = factor, sqlite3.connect(":memory:")

        def reset(self, row, seed):
            return f"{row['n'] * self.factor} {seed}"

        def step(self, message):
            return self.database.execute(message["content"]).fetchall(), 0.5, True

        def close(self):
            closed.append(self.database.close())

    opening, step = play(Database, {"content": "select 1 + 1"}, args={"factor": 2})
    assert (opening["observation"], opening["is_open"]) == ("6 5", True)
    assert step["observation"] == [{"role": "user", "content": "[[2]]"}]
    assert (step["reward"], step["done"], step["is_open"], len(closed)) == (0.5, True, False, 1)


@pytest.mark.parametrize(
    "value, words",
    [
        ("text", r"\(observation, reward, done\)"),
        ({"obs": "text"}, r"\(observation, reward, done\)"),
        ({"reward": 1}, "no observation"),
        (("text", float("nan"), True), "finite number"),
        (("text", "1", True), "finite number"),
        (("text", False, 0.5), "0.5 as `done`"),
        ({"observation": "text", "done": "false"}, "'false' as `done`"),
        (([{"role": "tool", "content": "a"}], 0, False), "after 0 tool calls"),
    ],
)
def test_a_step_that_returns_something_else_says_what_to_return(value, words):
    with pytest.raises(HandlerFault, match=words):
        play(returning(value), {"content": "a"})


def test_tools_that_only_an_instance_has_are_refused_unless_the_spec_offers_some():
    class Calculator(returning(None)):
        def __init__(self):
            self.tools = [divide]

    with pytest.raises(HandlerFault, match="no prompt offers"):
        play(Calculator)
    assert play(Calculator, tools=["divide"])[0]["is_open"]


def test_a_call_that_hangs_is_given_up():
    release = threading.Event()

    def hang():
        release.wait()

    _, step = play([hang], calling(("hang", {})), seconds=0.05)
    release.set()
    assert step["timed_out"]


def test_a_result_that_is_too_large_to_send_is_marked_and_fails_nothing():
    _, step = play([greet], calling(("greet", {"name": "é" * 200_000})))
    assert step["is_too_long"]
    assert len(step["observation"][0]["content"]) < 2000
