"""Answers a job's calls to an environment: a class, or a list of functions that serve as tools."""

import asyncio
import inspect
import json
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from tunery.environments.definitions import invalid_environment, tool_definition
from tunery.environments.results import as_text, read_reset, read_step, within_size_limit
from tunery.environments.threads import EpisodeThread
from tunery.handlers import Handler, HandlerFault, Json, call_function
from tunery.source_hash import source_hash

Environment = type | Sequence[Callable[..., Any]]
# The names under which a file defines its environment.
NAMES_IN_A_FILE = ("Environment", "TOOLS")
_TOOLS_OF_A_CLASS = (
    "The prompt's tools are read from the class, before any episode. Set `tools` to a list in the "
    "body of the class or, if the prompt should offer none, give that attribute another name."
)
_STOCK_TEXT = "I do not know."
_STOCK_MESSAGE = {"role": "assistant", "content": _STOCK_TEXT, "completion": _STOCK_TEXT}


def environment_tools(environment: Environment) -> list[Json]:
    """Returns the definitions of an environment's tools, for a spec's `environment.tools`."""
    if isinstance(environment, type):
        missing = [name for name in ("reset", "step") if not hasattr(environment, name)]
        if missing:
            raise invalid_environment(
                f"The class {environment.__name__} has no method `{missing[0]}`."
            )
        tools = getattr(environment, "tools", [])
        if not isinstance(tools, list | tuple):
            raise invalid_environment(_TOOLS_OF_A_CLASS)
    elif isinstance(environment, list | tuple) and environment and all(map(callable, environment)):
        tools = environment
    else:
        raise invalid_environment(
            "An environment is a class with `reset` and `step`, or a list of functions. "
            f"This is {environment!r}."
        )
    return [tool if isinstance(tool, dict) else tool_definition(tool) for tool in tools]


def environment_handler(name: str, environment: Environment) -> Handler:
    """Returns the handler that serves an environment from this process."""
    methods = EnvironmentHost(environment).methods
    return Handler(f"environment/{name}", methods, source_hash(environment))


class EnvironmentHost:
    """Holds the open episodes of one environment. `methods` are what a job calls, by name."""

    def __init__(self, environment: Environment) -> None:
        self.tools = environment_tools(environment)
        self._class = environment if isinstance(environment, type) else None
        functions = [] if isinstance(environment, type) else environment
        self._functions = {function.__name__: function for function in functions}
        if len(self._functions) < len(functions):
            raise invalid_environment("Two tools have the same name. Rename one.")
        self._open: dict[str, tuple[Any, EpisodeThread]] = {}
        self._closing: set[asyncio.Task[Json]] = set()

    @property
    def methods(self) -> dict[str, Callable[[Json], Coroutine[Any, Any, Json]]]:
        return {"reset": self.reset, "step": self.step, "close": self.close, "try": self.try_out}

    async def reset(self, call: Json) -> Json:
        self._check_fits(call)
        result = await self._timed(call, self._reset(call))
        if result["timed_out"]:
            raise HandlerFault(
                "`reset` ran out of time. Make it quicker, or raise "
                "algorithm.environment.max_seconds."
            )
        return result | {"gives_rewards": self._class is not None}

    async def step(self, call: Json) -> Json:
        step = self._step_of_class if self._class else self._step_of_tools
        return within_size_limit(await self._timed(call, step(call)))

    async def close(self, call: Json) -> Json:
        instance, thread = self._open.pop(call["episode"], (None, None))
        if thread:
            try:
                if close := getattr(instance, "close", None):
                    await thread.call(close)
            finally:
                thread.stop()
        return {}

    async def try_out(self, call: Json) -> Json:
        """Plays one turn with a stock message, and returns the result of `reset`."""
        opening = await self.reset(call)
        left = call["seconds"] - opening["seconds"]
        step = await self.step(call | {"message": dict(_STOCK_MESSAGE), "seconds": left})
        if step["is_open"]:
            await self.close(call)
        return opening

    def _check_fits(self, call: Json) -> None:
        """Raises if the job's spec does not fit this environment."""
        if self.tools and not call["tools"]:
            raise HandlerFault(
                "The environment has tools, and the job's prompts offer none. Set "
                "algorithm.environment.tools to tunery.environment_tools(your_environment)."
            )
        if self._class:
            return
        if unknown := [name for name in call["tools"] if name not in self._functions]:
            raise HandlerFault(
                f"The prompt offers the tool {unknown[0]}, and the environment has only "
                f"{', '.join(self._functions)}. Add that function, or remove its definition."
            )
        if call["args"]:
            raise HandlerFault("A list of tools takes no `args`. Remove them, or write a class.")
        if call["needs_rewards"]:
            raise HandlerFault("A list of tools gives no reward of its own. Use algorithm.graders.")

    async def _timed(self, call: Json, work: Awaitable[Json]) -> Json:
        """Returns the work's result and its time, or gives the work up at the time limit."""
        began, task = time.monotonic(), asyncio.ensure_future(work)
        is_in_time = bool((await asyncio.wait([task], timeout=call["seconds"]))[0])
        task.cancel()
        try:
            result = task.result() if is_in_time else {}
        except BaseException:
            self._close_later(call)
            raise
        if not is_in_time:
            self._close_later(call)
        elif result.get("done"):
            await self.close(call)
        return result | {
            "seconds": time.monotonic() - began,
            "timed_out": not is_in_time,
            "is_open": is_in_time and call["episode"] in self._open,
        }

    def _close_later(self, call: Json) -> None:
        """Closes an episode without waiting, since its thread may hang."""
        self._closing.add(task := asyncio.ensure_future(self.close(call)))
        task.add_done_callback(self._closing.discard)

    async def _reset(self, call: Json) -> Json:
        if self._class is None:
            return {"observation": None}
        thread = EpisodeThread()
        self._open[call["episode"]] = None, thread
        instance = await thread.call(self._class, **call["args"])
        self._open[call["episode"]] = instance, thread
        takes_seed = "seed" in inspect.signature(instance.reset).parameters
        seed = {"seed": call["seed"]} if takes_seed else {}
        observation = read_reset(await thread.call(instance.reset, call["row"], **seed))
        if getattr(instance, "tools", None) and not call["tools"]:
            raise HandlerFault(f"It sets `self.tools`, which no prompt offers. {_TOOLS_OF_A_CLASS}")
        return {"observation": observation}

    async def _step_of_class(self, call: Json) -> Json:
        instance, thread = self._open[call["episode"]]
        calls = len(call["message"].get("tool_calls", ()))
        result = read_step(await thread.call(instance.step, call["message"]), calls)
        return result | {"tool_errors": [False] * calls}

    async def _step_of_tools(self, call: Json) -> Json:
        """Runs the message's tool calls in order. A message without any ends the episode."""
        calls = call["message"].get("tool_calls", ())
        results = [await self._run_tool(**each["function"]) for each in calls]
        return {
            "observation": [{"role": "tool", "content": text} for text, _ in results],
            "tool_errors": [is_error for _, is_error in results],
            "reward": 0.0,
            "done": not calls,
        }

    async def _run_tool(self, name: str, arguments: Json) -> tuple[str, bool]:
        """Returns what the model reads as the call's result, and whether that is an error."""
        if name not in self._functions:
            return f"Error: there is no tool {json.dumps(name)}.", True
        try:
            return as_text(await call_function(self._functions[name], **arguments)), False
        except (Exception, SystemExit) as error:  # A bad call is the model's to learn from.
            return as_text(f"Error: {type(error).__name__}: {error}"), True
