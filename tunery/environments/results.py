"""Checks what an environment returns, and puts it in the form that travels to the job."""

import json
import math
import reprlib
from typing import Any

from tunery.handlers import MAX_RESULT_BYTES, HandlerFault, Json

_SHOWN_CHARACTERS = 1000
_STEP_KEYS = ("observation", "reward", "done")


def as_text(value: Any) -> str:
    """Returns a text as it is, and any other value as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    # Lone surrogates, as in a file name that is not UTF-8, cannot be tokenised.
    return text.encode(errors="backslashreplace").decode()


def read_reset(returned: Any) -> str | list[Json] | None:
    """Returns what `reset` adds to the prompt, or the messages that replace it."""
    if returned is None or isinstance(returned, str):
        return returned and as_text(returned)
    if _are_messages(returned):
        return [each | {"content": as_text(each.get("content") or "")} for each in returned]
    raise HandlerFault(
        f"`reset` returned {reprlib.repr(returned)}. It must return None, a text or a list of "
        "messages."
    )


def read_step(returned: Any, calls: int) -> Json:
    """Returns a step's observation as messages, its reward, and whether the episode is done.

    `calls` is the number of tool calls in the message that the step answers.
    """
    if isinstance(returned, tuple) and len(returned) == len(_STEP_KEYS):
        returned = dict(zip(_STEP_KEYS, returned, strict=True))
    if not isinstance(returned, dict) or not returned.keys() <= set(_STEP_KEYS):
        raise HandlerFault(
            f"`step` returned {reprlib.repr(returned)}. It must return (observation, reward, "
            "done), or a dict with some of those keys."
        )
    observation, done = returned.get("observation"), _as_done(returned.get("done"))
    messages = _as_messages(observation, calls)
    if not messages and not done:
        raise HandlerFault("`step` returned no observation. Give one, or set `done`.")
    return {"observation": messages, "reward": _as_reward(returned.get("reward")), "done": done}


def within_size_limit(step: Json) -> Json:
    """Marks a step whose observation is too large to send, and keeps only its beginning to show.

    The job ends such an episode as it would at its limit on tokens.
    """
    if len(json.dumps(step)) < 0.99 * MAX_RESULT_BYTES:
        return step | {"is_too_long": False}
    first = step["observation"][0]
    shown = first | {"content": first["content"][:_SHOWN_CHARACTERS] + " […]"}
    return step | {"observation": [shown], "tool_errors": [], "is_too_long": True}


def _as_done(done: Any) -> bool:
    """Refuses a float or a text, which is probably the reward or the observation out of place."""
    if isinstance(done, float | str):
        raise HandlerFault(
            f"`step` returned {reprlib.repr(done)} as `done`. Give True or False, in the order "
            "(observation, reward, done)."
        )
    return bool(done)


def _as_reward(reward: Any) -> float:
    if reward is None:
        return 0.0
    if not hasattr(type(reward), "__float__") or not math.isfinite(reward):
        raise HandlerFault(
            f"`step` returned the reward {reprlib.repr(reward)}. Give a finite number."
        )
    return float(reward)


def _as_messages(observation: Any, calls: int) -> list[Json]:
    if observation is None:
        return []
    if not _are_messages(observation):
        return [{"role": "tool" if calls else "user", "content": as_text(observation)}]
    roles = [each["role"] for each in observation]
    results = roles.count("tool")
    if results > calls or roles[results:] not in ([], ["user"]):
        raise HandlerFault(
            f"`step` returned messages with the roles {roles} after {calls} tool calls. Give at "
            "most one `tool` message for each call, and then at most one `user` message."
        )
    return [{"role": each["role"], "content": as_text(each["content"])} for each in observation]


def _are_messages(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(each, dict) and {"role", "content"} <= each.keys() for each in value)
