"""Finds the text of the final expression in a completion or a reference.

math-verify can search prose too, but it then takes any number that it can parse: it reads "It is
2x+1" as 2. So it is given only the whole expression that is found here.
"""

import re

from core.graders.markers import MAX_CHARACTERS, last_marked
from core.graders.number_text import CALCULATION, UNIT_SYMBOLS

_NAMES = "sqrt|(?:arc)?(?:sin|cos|tan)h?|sec|csc|cot|log|ln|exp|pi|inf|infinity"
_DELIMITERS = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]|`|(?<![\w)])\*\*|\*\*(?![\w(])")
_AS_LATEX = {
    r"\*\*": "^",
    r"[\u2212\u2013]": "-",
    r"²": "^{2}",
    r"³": "^{3}",
    r"√ ?\(([^()]*)\)|√ ?(\d+|[a-z])": r"\\sqrt{\1\2}",
    r"π|(?<![\\A-Za-z])pi\b": r"\\pi ",
    r"(?<=\d)i\b": " i",  # the parser knows the imaginary unit only where it stands apart
    r"∞": r"\\infty ",
    r"\u222a": r"\\cup ",
    r"≤|<=": r"\\le ",
    r"≥|>=": r"\\ge ",
    r"±": r"\\pm ",
    r"[\u00d7·]": r"\\times ",
    r"°": r"^{\\circ}",
    r"(?<![\\A-Za-z])((?:arc)?(?:sin|cos|tan)h?|sec|csc|cot|log|ln|exp)(?= ?[(_^\d]| \w)": r"\\\1",
    r"~|\\[,;: ](?<!\\\\.)": " ",
    r"(?<=\d)(?<![_^]\d)[ _](?=\d{3}\b(?!/))": "",  # 1 000 000
    r"(?<=\d) (\d+)/(\d+)": r"\\frac{\1}{\2}",  # 1 1/2
    # The parser takes these for mixed numbers, and adds them.
    r"(?<![\d_^])(?<!frac)(?<!frac )(\d+) ?(?=\(| \d)": r"\1 \\cdot ",
    r"\)(?= ?[(\d])": r") \\cdot ",
    r"(?<=[\^_]) +|(?<=\{) +| +(?=[{}^_])": "",
}
# math-verify's own list of units has `t`, `c` and `ab`, which would make `2t` equal 2.
_UNIT = re.compile(
    r"(?<=[\d})a-z]) ?(?:\\(?:text|mbox|mathrm)\{(?![ei]\}|[^{}]*(?:illion|thousand|\bor\b))"
    rf"[A-Za-z ./]+\}}|(?<=\d) ?(?:{UNIT_SYMBOLS}|degrees|dollars))(?:\^\{{?[23]\}}?)?\Z"
)
_TEXT_GROUP = r"\\(?:text[a-z]*|mbox|mathrm|operatorname|begin|end) ?\{[^{}]*\}"
_LONG_WORD = (
    rf"(?<![\\A-Za-z])(?!(?:{_NAMES})\b)[A-Za-zÀ-ÖØ-öø-ÿ]{{4,}}|(?![\u0370-\u03ff])[^\W\d\x00-\xff]"
)
# What ends an expression in prose: a word, or the end of a sentence.
_PROSE = re.compile(
    rf"""(?P<kept>{_TEXT_GROUP}|\\[A-Za-z]+|\b(?:{_NAMES}|and|or|thousand|[a-z]+illion)\b
         | \b(?:not|than|plus|times|over|divided\ by|root\ of|out\ of)(?=\ [-$\d\\])
         | \b(?:squared|cubed)\b | (?<=\d\ )to(?=\ \d))
       | </?[a-z_]+> | /(?={_LONG_WORD}|day) | " | {_LONG_WORD} | \n | [.:!?](?=[\s*]|\Z) | [。：，]
       | \b(?:is|[aI](?=\ [a-z]{{2}})|[A-Za-z]+['\u2019][a-z]+)\b
       | (?<![-+*/^=({{\w])(?<![-+*/^=]\ )[A-Za-z]{{2,3}}\b(?![-+*/^=(_]|\ [-+*/^]\ )
    """,
    re.VERBOSE,
)
_JOINING_WORDS = re.compile(r"\A(?:[\s,;]|and\b|or\b)+|(?:[\s,;]|\band|\bor)+\Z")
_IS_MATHS = re.compile(r"[\d\\$π∞]|\w ?[-+*/^=] ?\w")
_CONTINUES = re.compile(r"\s*+[+*/^=]")  # as the "+ 1 = 4" of "3 apples + 1 = 4" does
_WORD = re.compile(
    rf"{_LONG_WORD}|(?<![\\\w])(?:[Tt]he|is|for|at|[Ii]f|of|[Ss]o|to|[Nn]o|[Yy]es)\b"
)


def final_expression(text: str, *, require_marker: bool = False) -> str:
    """Returns the marked expression, or else the last one. It is empty if there is none."""
    if marked := last_marked(text):
        return _latex(marked.text) if marked.is_boxed else _last_in_prose(marked.text)
    return "" if require_marker else _last_in_prose(text)


def reference_expression(text: str) -> str:
    """Returns the marked expression, or else the whole text. It is empty if that is prose."""
    marked = last_marked(text)
    latex = _latex(marked.text if marked else text)
    return "" if _WORD.search(re.sub(_TEXT_GROUP, "", latex)) else latex


def _last_in_prose(text: str) -> str:
    tail = re.sub(CALCULATION, "", text[-4 * MAX_CHARACTERS :])
    tail = re.sub(r"\b(?:[Mm]inus|[Nn]egative) (?=[$\d\\])", "-", tail)
    if re.fullmatch(r"[A-Za-z]{1,3}\.?", tail):
        return _latex(tail)
    # A line break inside display maths does not end the expression.
    tail = re.sub(r"(?s)\$\$.*?\$\$|\\\[.*?\\\]", lambda shown: shown[0].replace("\n", " "), tail)
    pieces = _PROSE.sub(lambda found: found["kept"] or "\n", tail).split("\n")
    maths = [
        each for each in pieces if _IS_MATHS.search(each) and _DELIMITERS.sub("", each).strip()
    ]
    if not maths or len(maths[-1]) > MAX_CHARACTERS:
        return ""
    last = _DELIMITERS.sub("", maths[-1])
    last = last.partition("=")[2] if _CONTINUES.match(last) else last
    return _latex(_JOINING_WORDS.sub("", last))


def _latex(text: str) -> str:
    """Returns the expression in LaTeX, without the delimiters, unit and full stop around it."""
    if len(text) > MAX_CHARACTERS:
        return ""
    text = " ".join(_DELIMITERS.sub("", text).split())
    for typed, latex in _AS_LATEX.items():
        text = re.sub(typed, latex, text)
    return _UNIT.sub("", text.strip().rstrip(".").strip()).strip()
