"""The main program of a grader's own process: it loads the grader, then scores each request."""

import fcntl
import functools
import json
import os
import pickle
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import regex

from core.graders.answer import Answer, GraderFault
from core.graders.json_text import schema_test, valid_json
from core.graders.plugin_calls import fault_of
from core.graders.plugins import load_plugin
from core.graders.process import STOP_SIGNALS
from core.graders.rows import graded_text, pattern_of
from core.spec.grader_texts import pattern_problem, schema_problem
from core.spec.graders import JsonGrader, MathGrader, RegexGrader

MAX_BYTES = 2**29  # the memory limit for a pattern, a schema or an expression
LOAD_SECONDS = 20.0
_ONE_OF_EACH_TYPE: list[Any] = [None, True, 0, "", [], {}]
Score = Callable[[Answer], Any]


def become_child(lifeline: int) -> None:
    """Makes a process that `spawn` started end with its caller, and outlast a request to stop."""
    _end_with_caller(lifeline)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to a plug-in's children
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS | {signal.SIGPROF})
    signal.signal(signal.SIGPROF, signal.SIG_DFL)


def main(channel: socket.socket, lifeline: int) -> None:
    become_child(lifeline)
    channel.set_inheritable(False)
    requests = channel.makefile("rb")

    def reply(**message: Any) -> None:
        channel.sendall(json.dumps(message).encode() + b"\n")

    try:
        grader, source = pickle.load(requests)
        handle, about = load_plugin(grader, source) if source else (_load(grader), None)
        reply(result=about)
        while requests.peek(1):
            reply(result=handle(pickle.load(requests)))
    except BaseException as error:  # a plug-in may call sys.exit
        reply(fault=fault_of(error))


def _end_with_caller(lifeline: int) -> None:
    """Has the kernel kill this process when the `lifeline` pipe closes, even if a plug-in hangs.

    PR_SET_PDEATHSIG does not suit: it fires as soon as the thread that started the process ends.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(lifeline)
    if closed.poll(0):
        sys.exit()


def _load(grader: RegexGrader | JsonGrader | MathGrader) -> Callable[[Any], Any]:
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    most = MAX_BYTES if hard == resource.RLIM_INFINITY else min(MAX_BYTES, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
    with _processor_limit(LOAD_SECONDS):
        if isinstance(grader, MathGrader):
            handle = _load_expressions()
        elif isinstance(grader, RegexGrader):
            handle = _load_pattern(grader)
        else:
            handle = _load_schema(grader)
    return _processor_limit(grader.timeout_seconds)(handle)


def _load_expressions() -> Callable[[Any], Any]:
    """Returns the `math` grader's handler.

    Each request is the name of a function in `expressions`, followed by its arguments.
    """
    from core.graders import expressions  # SymPy is slow to import

    # The parser and the simplifier set themselves up on first use. Do that now, so that it does not
    # count against a completion's time limit.
    expressions.are_equal(r"\frac{(x+1)^2}{\sqrt{2}}", "x")
    return lambda request: getattr(expressions, request[0])(*request[1:])


def _load_pattern(grader: RegexGrader) -> Score:
    if problem := pattern_problem(grader.pattern):
        raise GraderFault(problem)

    @functools.lru_cache(maxsize=1)  # a row's completions arrive together
    def matcher(pattern: str) -> Callable[[str], Any]:
        flags = regex.IGNORECASE if grader.ignore_case else 0
        compiled = regex.compile(pattern, flags, cache_pattern=False)
        return compiled.fullmatch if grader.full_match else compiled.search

    return lambda answer: bool(matcher(pattern_of(grader, answer))(graded_text(grader, answer)))


def _load_schema(grader: JsonGrader) -> Score:
    assert grader.json_schema is not None
    if problem := schema_problem(json.dumps(grader.json_schema)):
        raise GraderFault(problem)
    sys.setrecursionlimit(3000)  # a schema that refers to itself takes many frames for each level
    fits = schema_test(grader.json_schema)
    try:
        for sample in _ONE_OF_EACH_TYPE:
            fits(sample)
    except RecursionError:
        raise GraderFault("A $ref leads back to itself without end. Fix the schema.") from None
    return functools.partial(valid_json, grader, fits=fits)


@contextmanager
def _processor_limit(seconds: float) -> Iterator[None]:
    """Ends the process with SIGPROF after `seconds` of processor time.

    A limit on wall time would fail good graders on a busy box.
    """
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
