"""Reading one number from text, exactly, in time linear in the length of the text.

A number counts only where it stands alone. The 1 of `2x+1` and the 30 of `3:30` are not answers.
"""

import re
import unicodedata
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice

from core.graders.markers import MAX_CHARACTERS, Marked, last_marked

MAX_EXPONENT = 1000
UNIT_SYMBOLS = "[mckd]m|[mk]g|m[lL]|ft|in|yd|mi|lbs?|oz|mph|kph|km/h|m/s|hrs?|mins?|secs?|kWh?"
CALCULATION = r"<<[^<>]*+>>"  # GSM8K's notes for a calculator
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}


def _spelled_out(fraction: re.Match[str]) -> str:
    return " " + unicodedata.normalize("NFKC", fraction[1]).replace("\u2044", "/")


# Ways of writing that do not change a number, in the order in which they are taken out.
_DECORATIONS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"[\u2212\u2013\uff0d]", "-"),
    (r" ?([¼-¾⅐-⅞])", _spelled_out),
    (CALCULATION, ""),
    (r"</?[A-Za-z_]++>", " "),
    (r"[-=]>|[→⇒≈]|\\(?:approx|[Rr]ightarrow|implies)\b", "="),
    (r"\{,\}|,\\!|(?<=\d)(?:\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"\\(?:text|textbf|mathrm|mathbf|mbox) *+\{([^{}]*+)\}", r" \1 "),
    (r"\^ *+\{ *+\\circ *+\}|\^ *+\\circ|°[CF]?|\\[,;!: ()\[\]]|~", " "),
    (r"\\(?:left|right|displaystyle|q?quad)\b", " "),
    (r"(?<=[\d)])\*\*(?=[\d(])", "^"),
    (r"\\?[$€£¥₹]|\*\*|`", ""),
    (r"\\%", "%"),
    (r"[ \t\u00a0]++", " "),
    (r"\b([mck]?m|ft|in|yd|mi|s|units?) ?(?:\^(?:[23]|\{[23]\})|[²³])", r"\1"),
    (r"\\[dt]?frac ?(?:(\d)|\{([^{}]*+)\}) ?(?:(\d)|\{([^{}]*+)\})", r"\\frac{\1\2}{\3\4}"),
    (r"(?<=\{) ?- ", "-"),
]
_DECIMAL = (
    r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3}(?!\d))++|(?:\ \d{3}(?![\d/-]))++)|\d++)(?:\.\d++)?+"
    r"|(?<![.\w])\.\d++)"
)
_NUMBER = re.compile(
    rf"""
    (?=[.\d\\])
    (?: (?P<whole>\d++\ ?)?\\frac\{{\ ?(?P<over>-?{_DECIMAL})\ ?\}}
                             \{{\ ?(?P<under>-?{_DECIMAL})\ ?\}}
      | (?P<units>\d++\ (?=\d{{1,2}}/))?(?P<top>{_DECIMAL})\ ?/\ ?(?P<bottom>{_DECIMAL})
      | (?P<plain>{_DECIMAL})
        (?:(?:[eE]|\ ?(?:\\times|\\cdot|[\u00d7x*])\ ?10\ ?\^\ ?(?P<brace>\{{\ ?)?)
           (?P<exponent>[-+]?\d++)(?(brace)\ ?\}}))?
    )
    (?:\ (?P<scale>{"|".join(_SCALES)})\b)?
    (?P<percent>\ ?(?:%|per\ ?cent\b))?
    """,
    re.VERBOSE,
)

_NEAR = 40  # how many characters on each side of a number can make it part of something larger
_LETTER = r"[A-Za-z\u0370-\u03ff]"
_VARIABLE = rf"(?<!{_LETTER})(?<!['\u2019]){_LETTER}(?!{_LETTER})"
_OPERAND = rf"(?:[\d)\]}}%²³]|{_VARIABLE}|\d{_LETTER}{{2,3}}|\\[a-z]+)"
_OPERATOR = r"(?:[-+*/<>\u00d7÷·]|\b(?:plus|minus|times|over|divided by|mod)\b)"
_SIGN = re.compile(r"(?:(?P<minus>-|\b[Nn]egative\b|\b[Mm]inus\b)|\+) ?\Z")
_BULLET = re.compile(r"\n ?- \Z")
_PART_OF_WHAT_PRECEDES = re.compile(
    rf"""(?: {_OPERAND}\ ?{_OPERATOR}[-+(\ ]*              # 2x + 1, 10-15
           | (?:[\^√∛±≤≥≠<]|[<>!]=|\\[A-Za-z]+|[\]}}\\]\ ?\{{)[-{{(\[\ ]*   # x^2, \sin 30, <= 3
           | \b(?:sqrt|log|ln|sin|cos|tan|exp|root\ of|not|(?:less|more|greater)\ than)\ ?\(?-?
           | [A-Za-z\d][/_]\{{? | {_VARIABLE}\(-? | {_LETTER}(?<!USD)(?<!EUR)(?<!Rs)-?   # f(3), A4
           | \d(?:[:.,;\ ]|\ :\ )-?                        # 3:30, 1,2,3
           | \A[-+]{{2}} | \ [-+]{{2}}                     # --7
           | [\d}}]%?,?\ (?:or|and|to|out\ of)\ -?         # 3 or 7
           | [\d}}](?:,|,?\ or|,?\ and)\ \w\ ?=\ ?-?     # x = 2, y = 3
        )\Z""",
    re.VERBOSE,
)
_AFTER_A_LIST_ITEM = re.compile(rf"{_OPERAND} ?[,;\uff0c] ?-? ?\Z")
_PART_OF_WHAT_FOLLOWS = re.compile(
    rf"""\ ?(?:[\^√π²³±≤≥≠\u2070-\u2079]|\\(?!end\b|boxed\b)[A-Za-z])    # 2^n, 2\pi
       | \ ?{_OPERATOR}\ ?(?:[\d(\\√]|{_VARIABLE}(?![/>]|\ {_LETTER}))   # 1 + x
       | \( | \ ?[:,;]\ ?[-+]?\ ?[\d\\∞] | [.\ ]\d | \.\\ | ,?\ (?:or|and|to|out\ of)\ -?\d
       | (?:,|,?\ or|,?\ and)\ \w\ ?=
       | \ ?(?:pi|sqrt|squared|cubed|factorial|or\ (?:more|less|fewer))\b
       | (?!(?:{UNIT_SYMBOLS}|[mg]|st|nd|rd|th|[ap]m|[a-z]{{4,}})\b){_LETTER}   # 2x, but not 2km
       | \ [b-fijknp-rt-z](?![\w.]\w|\w)                                 # 2 x
    """,
    re.VERBOSE,
)
_WORD = re.compile(r" ?[^\W\d]")
_UNIT = re.compile(
    rf"(?! (?!(?:{UNIT_SYMBOLS}|[mgshl])\Z)[a-z]{{1,2}}\Z)"  # the "ab" of "2 ab" is a product
    r" ?(?:[^\W\d][^\d\\^=+]*+|\([^\W\d][^\d\\^=+()]++\))?[. ]*+"
)
# In "x = 5" and "9 * 2 = 18" the number is the answer. In "2x + y = 5" the equation is.
_NAMED_RESULT = re.compile(r"(?:(?:\\?[^\W\d][\w {}]*+|(?:\\[a-z]++|[^A-Za-z=,])++) ?= ?)*+")


@dataclass(frozen=True)
class Number:
    value: Fraction
    is_percent: bool = False

    def restated(self) -> str:
        """Returns the number in LaTeX, as a fraction in its lowest terms."""
        top, bottom = self.value.as_integer_ratio()
        return rf"\frac{{{top}}}{{{bottom}}}" + r"\%" * self.is_percent


def final_number(text: str, *, require_marker: bool = False) -> Number | None:
    """Returns the number at the last marker, or else the last number, if it stands alone."""
    if marked := last_marked(text):
        if marked.is_boxed:
            return _only_number(marked)
        line = _plain(marked.text)
        found = _NUMBER.search(line)
        opens_line = found and _NAMED_RESULT.fullmatch(_SIGN.sub("", line[: found.start()]))
        return _standing_alone(found) if opens_line else None
    if require_marker:
        return None
    last = deque(_NUMBER.finditer(_plain(text)), maxlen=1)
    return _standing_alone(last[0]) if last else None


def reference_number(text: str) -> Number | None:
    """Returns the number that the text is as a whole, or the marked one that it ends in."""
    if marked := last_marked(text):
        return _only_number(marked) if marked.is_boxed or not marked.after.strip() else None
    return whole_number(text)


def lone_number(text: str) -> Number | None:
    """Returns the number in a text such as "18 apples", if it has no other and stands alone."""
    found = list(islice(_NUMBER.finditer(_plain(text)), 2))
    return _standing_alone(found[0]) if len(found) == 1 else None


def whole_number(text: str) -> Number | None:
    """Returns the number if the text holds nothing else."""
    found, rest = _opening_number(_plain(text))
    return found if rest in ("", ".") else None


def _plain(text: str) -> str:
    for decoration, plain in _DECORATIONS:
        text = re.sub(decoration, plain, text)
    return text.strip()


def _only_number(marked: Marked) -> Number | None:
    """Returns the marked number, which may follow "x =" and may have a unit."""
    text = _plain(marked.text)
    named = _NAMED_RESULT.match(text)
    found, rest = _opening_number(text[named.end() :] if named else text)
    return found if _UNIT.fullmatch(rest) and not _PART_OF_WHAT_FOLLOWS.match(rest) else None


def _opening_number(text: str) -> tuple[Number | None, str]:
    """Returns the number that the text starts with, and the rest of the text."""
    if len(text) > MAX_CHARACTERS:
        return None, text
    while text.startswith("{") and text.endswith("}"):
        text = text[1:-1].strip()
    found = _NUMBER.search(text)
    if found is None or text[: found.start()].strip() not in ("", "-", "+"):
        return None, text
    return _value(found, is_negative=text.startswith("-")), text[found.end() :]


def _standing_alone(found: re.Match[str] | None) -> Number | None:
    if found is None:
        return None
    before = found.string[max(0, found.start() - _NEAR) : found.start()]
    after = found.string[found.end() : found.end() + _NEAR]
    if _PART_OF_WHAT_PRECEDES.search(before) or _PART_OF_WHAT_FOLLOWS.match(after):
        return None
    starts_a_phrase = _WORD.match(after)  # "In 2020, 30 people came" and "- 30 people"
    if _AFTER_A_LIST_ITEM.search(before) and not starts_a_phrase:
        return None
    sign = None if starts_a_phrase and _BULLET.search(before) else _SIGN.search(before)
    return _value(found, is_negative=bool(sign and sign["minus"]))


def _value(found: re.Match[str], *, is_negative: bool) -> Number | None:
    if len(found[0]) > MAX_CHARACTERS or abs(int(found["exponent"] or 0)) > MAX_EXPONENT:
        return None
    whole, top, bottom = (
        Fraction(digits.replace(",", "").replace(" ", ""))
        for digits in (
            found["whole"] or found["units"] or "0",
            found["over"] or found["top"] or found["plain"],
            found["under"] or found["bottom"] or "1",
        )
    )
    if bottom == 0:
        return None
    value = (whole + top / bottom) * Fraction(10) ** int(found["exponent"] or 0)
    value *= _SCALES.get(found["scale"], 1)
    return Number(-value if is_negative else value, bool(found["percent"]))
