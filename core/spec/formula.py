"""Arithmetic over the scores of graders. It is parsed, and never run as code."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_OF_ONE: dict[str, Callable[..., float]] = {
    "abs": abs,
    **{name: getattr(math, name) for name in ("floor", "ceil", "exp", "sqrt", "log")},
}
_OF_SEVERAL: dict[str, Callable[..., float]] = {"min": min, "max": max}
_MAX_DEPTH = 100
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")
_ALLOWED = (
    "Use numbers, graders' names, + - * / ^, brackets, min and max, and "
    f"{', '.join(_OF_ONE)} of one value."
)


class FormulaError(ValueError):
    """A formula is invalid or has no value. The message gives the cause and the fix."""


def names_in(formula: str) -> set[str]:
    """Returns the names of the graders that the formula reads. Refuses anything but arithmetic."""
    return _checked(_parsed(formula), 0)


def work_out(formula: str, scores: Mapping[str, float]) -> float:
    """Returns the formula's value for these scores. Refuses a value that is not finite."""
    try:
        result = _value(_parsed(formula), scores)
    except (ArithmeticError, ValueError):
        result = math.nan
    if not math.isfinite(result):
        at = ", ".join(f"{name} = {scores[name]:g}" for name in sorted(names_in(formula)))
        raise FormulaError(
            f"The formula has no finite value at {at}. Guard it, as in x / max(y, 1e-9)."
        )
    return result


@functools.lru_cache(maxsize=256)
def _parsed(formula: str) -> ast.expr:
    # With an underscore before it, a name such as `pass` is no keyword of Python's.
    text = _NAME.sub(r"_\g<0>", " ".join(formula.split())).replace("^", "**")
    if re.search(r"[^\w .,()+*/-]", text):
        raise FormulaError(f"Not a formula. {_ALLOWED}")
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise FormulaError(f"Not a formula. {_ALLOWED}") from None


def _checked(node: ast.expr, depth: int) -> set[str]:
    if depth > _MAX_DEPTH:
        raise FormulaError(f"The formula is nested over {_MAX_DEPTH} deep. Simplify it.")
    if isinstance(node, ast.Name):
        return {node.id[1:]}
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return set()
    return set().union(*(_checked(part, depth + 1) for part in _step(node)[1]))


def _value(node: Any, scores: Mapping[str, float]) -> float:
    if isinstance(node, ast.Name):
        return scores[node.id[1:]]
    if isinstance(node, ast.Constant):
        return float(node.value)  # type: ignore[arg-type]
    function, parts = _step(node)
    return float(function(*(_value(part, scores) for part in parts)))


def _step(node: ast.expr) -> tuple[Callable[..., float], list[ast.expr]]:
    match node:
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [left, right]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)], [operand]
        case ast.Call(ast.Name(name), [one], []) if name[1:] in _OF_ONE:
            return _OF_ONE[name[1:]], [one]
        case ast.Call(ast.Name(name), [_, *_] as some, []) if name[1:] in _OF_SEVERAL:
            return lambda *values: _OF_SEVERAL[name[1:]](values), some
    raise FormulaError(f"The formula holds more than arithmetic. {_ALLOWED}")
