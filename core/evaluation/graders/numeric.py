"""Reading the final number of a worked answer, exactly, in time linear in its length."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from core.evaluation.graders.answer import Answer, GraderFault
from core.evaluation.graders.rows import reference_of
from core.spec.graders import NumericGrader

MAX_CHARACTERS = 1000  # of one number, and of one box
MAX_EXPONENT = 1000

# Ways of writing that do not change a number, in the order in which they are taken out.
_DECORATIONS = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"\u2212", "-"),
        (r"\{,\}|,\\!|(?<=\d)(?:\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ","),
        (r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*+)\}", r" \1 "),
        (r"\^\{\\circ\}|\^\\circ|°|\\[,;!: ()\[\]]|\\left|\\right|\\displaystyle|~", " "),
        (r"\\?[$€£¥₹]|\*\*|`", ""),
        (r"\\%", "%"),
        (r"\b([mck]?m|ft|in|yd|mi|s|units?) *+\^(?:[23]|\{[23]\})", r"\1"),
        (r"\\[dt]?frac *+(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"\\[dt]frac", r"\\frac"),
    ]
]
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3}(?!\d))++|\d++)(?:\.\d++)?+|(?<![.\w])\.\d++)"
_NUMBER = re.compile(
    rf"""
    (?=[-+.\d\\])
    (?P<sign>(?<![0-9A-Za-z)%-])[-+])?
    (?: (?P<whole>\d++\ ?)?\\frac\{{\ *+(?P<over>-?{_DECIMAL})\ *+\}}
                             \{{\ *+(?P<under>-?{_DECIMAL})\ *+\}}
      | (?P<units>\d++\ (?=\d{{1,2}}/))?(?P<top>{_DECIMAL})\ ?/\ ?(?P<bottom>{_DECIMAL})
      | (?P<plain>{_DECIMAL})
        (?:(?:[eE]|\ ?(?:\\times|\\cdot|[\u00d7x*])\ ?10\^\{{?)(?P<exponent>[-+]?\d++)
           \}}?)?
    )
    (?P<percent>\ *+(?:%|per\ ?cent\b))?
    """,
    re.VERBOSE,
)
# "#### 2. Add them up" is a Markdown heading.
_MARKER = re.compile(r"\\boxed *+\{|(?<!#)####(?!#)\s*+(?=[-+.]?\d|-?\\frac)(?!\d++[.)] +\w)")
_UNIT = re.compile(r"(?: +[^\W\d][^\d\\^]*+|[mck]?m|k?g)?[. ]*+")
_INSIDE_A_FORMULA = re.compile(r"(?:[\^/]|\\sqrt|√|\}\{|\\frac)[{( ]{0,3}\Z")
_BEFORE_A_FORMULA = re.compile(r" ?(?:\^|\\sqrt|\\pi|[√π])")


@dataclass(frozen=True)
class Number:
    value: Fraction
    is_percent: bool = False


def numeric(grader: NumericGrader, answer: Answer) -> float:
    wanted = reference_number(grader, answer)
    given = final_number(answer.text, require_marker=grader.require_marker)
    if given is None:
        return 0.0
    pairs = [(given.value, wanted.value)]
    if given.is_percent != wanted.is_percent:  # "50%" answers both 50 and 0.5
        pairs.append((given.value * (Fraction(1, 100) if given.is_percent else 100), wanted.value))
    absolute, relative = Fraction(str(grader.tolerance)), Fraction(str(grader.relative_tolerance))
    return float(any(abs(a - b) <= max(absolute, relative * abs(b)) for a, b in pairs))


def reference_number(grader: NumericGrader, answer: Answer) -> Number:
    reference = reference_of(grader, answer)
    if number := final_number(reference):
        return number
    raise GraderFault(
        f"The reference ends in no plain number: {reference[-80:]!r}. End it with '#### ' and the "
        "number, or set `reference` to a column that holds one."
    )


def final_number(text: str, *, require_marker: bool = False) -> Number | None:
    """The number at the last marker, else the last number. None if that is no plain number."""
    for decoration, plain in _DECORATIONS:
        text = decoration.sub(plain, text)
    marker = _last(_MARKER.finditer(text))
    if marker and marker[0].endswith("{"):
        return _boxed(text[marker.end() : marker.end() + MAX_CHARACTERS])
    if marker:
        return _standing_alone(_NUMBER.match(text, marker.end()))
    return None if require_marker else _standing_alone(_last(_NUMBER.finditer(text)))


def _last(matches: Iterator[re.Match[str]]) -> re.Match[str] | None:
    return next(iter(deque(matches, maxlen=1)), None)


def _boxed(rest: str) -> Number | None:
    """A box holds one number, perhaps after "x =" or before a unit: "3 or 7" is no answer."""
    depth = 1
    for end, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            inside = rest[:end].rpartition("=")[2].strip()
            while inside.startswith("{") and inside.endswith("}"):
                inside = inside[1:-1].strip()
            found = _NUMBER.match(inside := re.sub(r"^- +", "-", inside))
            return _value(found) if found and _UNIT.fullmatch(inside, found.end()) else None
    return None


def _standing_alone(found: re.Match[str] | None) -> Number | None:
    """The 2 of "\\sqrt{2}" or "x^2" is not the answer 2."""
    if found is None or _BEFORE_A_FORMULA.match(found.string, found.end()):
        return None
    before = found.string[max(0, found.start() - 10) : found.start()]
    return None if _INSIDE_A_FORMULA.search(before) else _value(found)


def _value(found: re.Match[str]) -> Number | None:
    if len(found[0]) > MAX_CHARACTERS or abs(int(found["exponent"] or 0)) > MAX_EXPONENT:
        return None
    whole, top, bottom = (
        Fraction(digits.replace(",", ""))
        for digits in (
            found["whole"] or found["units"] or "0",
            found["over"] or found["top"] or found["plain"],
            found["under"] or found["bottom"] or "1",
        )
    )
    if bottom == 0:
        return None
    value = (whole + top / bottom) * Fraction(10) ** int(found["exponent"] or 0)
    return Number(-value if found["sign"] == "-" else value, bool(found["percent"]))
