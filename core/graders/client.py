"""Graders that run in the process of a job's owner: what they are sent, and how they are called."""

from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import fields
from typing import Any

from core.graders.answer import Answer, GraderFault
from core.graders.channel import Channel
from core.protocol.calls import TrialCall
from core.spec.graders import ClientGrader

# The user's machine cannot parse a model's format, so it gets the properties ready made.
_ATTRIBUTES = [
    *(each.name for each in fields(Answer) if each.name != "reply_format"),
    *(name for name, value in vars(Answer).items() if isinstance(value, property)),
]


def score_on_client(channel: Channel, grader: ClientGrader, answers: list[Answer]) -> list[Any]:
    """Returns what the owner's function gave for each completion."""
    futures = [channel.submit(**_call_fields(grader, answer)) for answer in answers]
    wait(futures, return_when=FIRST_EXCEPTION)
    for answer, future in zip(answers, futures, strict=True):
        if future.done() and (error := future.exception()):
            if isinstance(error, GraderFault):
                error.answers = [answer]
            raise error
    return [future.result() for future in futures]


def trial_call(grader: ClientGrader, answer: Answer, *, is_made_up: bool) -> TrialCall:
    made_up = answer.completion if is_made_up else None
    return TrialCall(**_call_fields(grader, answer), line=answer.line, made_up=made_up)


def _call_fields(grader: ClientGrader, answer: Answer) -> dict[str, Any]:
    attributes = {name: getattr(answer, name) for name in _ATTRIBUTES}
    return {
        "handler": f"grader/{grader.name}",
        "method": "grade",
        "payload": {"answer": attributes, "args": grader.args},
        "timeout_seconds": grader.timeout_seconds,
        "retries": grader.retries,
        "concurrency": grader.concurrency,
    }
