"""The hash of a user's code, by which a job tells whether that code has changed."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

_PLAIN = (str, bytes, int, float, type(None))


def source_hash(code: Any) -> str:
    """Returns the SHA-256 of the source of a function, a class or a list of them.

    It covers the functions, classes and upper-case constants of the same file that the code names,
    but no other file. Code that has no source, as at Python's prompt, counts by its bytecode.
    """
    seen: set[int] = set()
    roots = code if isinstance(code, list | tuple) else [code]
    text = "".join(part for root in roots for part in _sources(root, seen))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _sources(code: Any, seen: set[int]) -> Iterator[str]:
    code = _definition(code)
    if id(code) in seen:
        return
    seen.add(id(code))
    members = vars(code).values() if inspect.isclass(code) else [code]
    functions = [each for each in map(inspect.unwrap, members) if inspect.isfunction(each)]
    bodies = [body for function in functions for body in _with_nested(function.__code__)]
    try:
        yield inspect.getsource(code)
    except (OSError, TypeError):
        yield code.__qualname__
        for body in bodies:
            constants = [each for each in body.co_consts if isinstance(each, _PLAIN)]
            yield repr((body.co_code, body.co_names, constants))
    module = getattr(sys.modules.get(code.__module__), "__dict__", {})
    scope = functions[0].__globals__ if functions else module
    for name in dict.fromkeys(name for body in bodies for name in body.co_names if name in scope):
        value = scope[name]
        if name.isupper() and isinstance(value, _PLAIN):
            yield f"{name} = {value!r}\n"
        elif callable(value) and _definition(value).__module__ == code.__module__:
            yield from _sources(value, seen)


def _definition(code: Any) -> Any:
    """Returns the function or the class that defines what calling `code` does."""
    while isinstance(code, functools.partial):
        code = code.func
    if inspect.isclass(code):
        return code
    code = inspect.unwrap(code.__func__ if inspect.ismethod(code) else code)
    return code if inspect.isfunction(code) else type(code)


def _with_nested(body: CodeType) -> Iterator[CodeType]:
    yield body
    for constant in body.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
