"""Comparing expressions with math-verify. This runs in the `math` grader's own process."""

import functools
import logging
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

# math-verify rounds to six decimals, which would make all numbers below a millionth equal.
RELATIVE_ERROR = 1e-4
_WHOLE_LATEX = LatexExtractionConfig(
    boxed_match_priority=-1,
    normalization_config=LatexNormalizationConfig(
        units=False, malformed_operators=True, nits=True, boxed="none"
    ),
)
# It warns that its own time limit is off. That limit cannot interrupt arithmetic on huge numbers,
# so the process is limited instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def are_equal(reference: str, answer: str) -> bool:
    wanted, given = _parsed(reference), _parsed(answer)
    if wanted is None or given is None or wanted.has(sympy.zoo, sympy.nan):
        return False
    is_equal = verify(wanted, given, allow_set_relation_comp=True, timeout_seconds=None)
    return is_equal and not _differ_in_size(wanted, given)


def restated(reference: str) -> str | None:
    """Returns the expression as SymPy writes it, or None if it cannot be parsed."""
    if (expression := _parsed(reference)) is None:
        return None
    try:
        return _written(expression.replace(_is_log_with_base, lambda log: sympy.log(*log.args)))
    except Exception:  # SymPy cannot print every tree that the parser builds unevaluated
        return ""


def _is_log_with_base(part: Any) -> bool:
    """Whether this is a logarithm with an explicit base, which SymPy would print without it."""
    return isinstance(part, sympy.log) and len(part.args) == 2


def _written(expression: Any) -> str:
    if isinstance(expression, sympy.And):  # a chain such as 1 < x < 2
        first, *rest = getattr(expression, "_unsorted_args", expression.args)
        return _written(first) + "".join(
            f" {link.rel_op.replace('==', '=')} {_written(link.rhs)}" for link in rest
        )
    return sympy.latex(expression, ln_notation=True, inv_trig_style="full").replace(r"\ ", "")


@functools.lru_cache(maxsize=256)  # a row's completions arrive together, and many are the same
def _parsed(latex: str) -> Any:
    found = parse(
        f"$${latex}$$",
        [_WHOLE_LATEX],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _differ_in_size(wanted: Any, given: Any) -> bool:
    wanted, given = (
        side.rhs if isinstance(side, sympy.Eq) and side.lhs.is_Symbol else side
        for side in (wanted, given)
    )
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in (wanted, given)):
        return False
    if wanted.has(sympy.UnevaluatedExpr) or given.has(sympy.UnevaluatedExpr):  # 9% matches 9
        return False
    sizes = [abs(side.doit().evalf(30)) for side in (wanted, given, wanted - given)]
    if not all(size.is_Float or size.is_zero for size in sizes):  # infinite, or not worked out
        return False
    is_rounding_noise = sizes[2] < 1e-100 and min(sizes[:2]) == 0
    return bool(sizes[2] > RELATIVE_ERROR * sizes[0]) and not is_rounding_noise
