"""Formats a spreadsheet's numbers and dates as its cells show them, in English.

openpyxl gives the stored value and the format code, and does not apply one to the other.
"""

import datetime as dt
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

_TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|AM/PM|y+|m+|d+|h+|s+|.', re.IGNORECASE)
_SECTION = re.compile(r'(?:"[^"]*"|\\.|[^;])*')
_DIGITS = re.compile(r"(?P<whole>[#0]+(?:,[#0]+)*)?(?:\.(?P<fraction>0*#*))?")
_SHORT_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)  # enough digits for any double
_MONTHS = "January February March April May June July August September October November December"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


class UnknownFormat(ValueError):
    pass


def plain(value: Any) -> str:
    """Returns a value as the General format shows it, with dates in ISO form."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return format(Decimal(f"{value:.15g}"), "f")  # a sheet keeps 15 digits
    return str(value).removesuffix(" 00:00:00")


def shown(value: Any, code: str) -> str:
    """Returns a value as the format `code` shows it. Raises UnknownFormat if unsupported."""
    if isinstance(value, bool) or code.lower() in ("general", "@"):
        return plain(value)
    if isinstance(value, int | float):
        return _number(Decimal(plain(value)), code)
    # The built-in short dates follow each viewer's region, so no one spelling is "as shown".
    return _moment(value, _sections(_SHORT_DATES.get(code, code))[0])


def _sections(code: str) -> list[list[str]]:
    sections, at = [], 0
    while at <= len(code) and (section := _SECTION.match(code, at)):
        sections.append(_TOKEN.findall(section[0]))
        at = section.end() + 1
    return sections


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and its locale: [$€-407]
        return token[2:-1].partition("-")[0]
    if token.startswith("["):
        if not token[1:-1].isalpha():
            raise UnknownFormat(token)  # a condition; only colours can be ignored
        return ""
    if token[0] in "_*":  # padding
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')


def _number(value: Decimal, code: str) -> str:
    sections = _sections(code)
    index = 1 if value < 0 and len(sections) > 1 else 2 if not value and len(sections) > 2 else 0
    tokens = sections[index]
    places = [i for i, token in enumerate(tokens) if token in ("0", "#", ".")]
    if not places or any(token in ("E", "e", "/", "?") for token in tokens):
        raise UnknownFormat(code)
    first, last = places[0], places[-1] + 1
    if tokens[last : last + 1] == [","]:  # scales by a thousand
        raise UnknownFormat(code)
    digits = _digits(abs(value) * 100 ** tokens.count("%"), tokens[first:last])
    sign = "-" if value < 0 and index == 0 else ""
    before, after = ("".join(map(_literal, part)) for part in (tokens[:first], tokens[last:]))
    return (sign + before + digits + after).strip()


def _digits(value: Decimal, tokens: list[str]) -> str:
    pattern = _DIGITS.fullmatch("".join(tokens))
    if pattern is None:
        return _masked(value, tokens)
    whole, fraction = pattern["whole"] or "", pattern["fraction"] or ""
    rounded = value.quantize(Decimal(1).scaleb(-len(fraction)), context=_WIDE)
    before, _, after = format(rounded, ",f" if "," in whole else "f").partition(".")
    before = before.lstrip("0").zfill(whole.count("0"))
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    return f"{before}.{after}" if fraction else before


def _masked(value: Decimal, tokens: list[str]) -> str:
    """Formats a number whose digits have text between them, as in 000-0000."""
    digits = list(str(value).zfill(tokens.count("0")))
    if not str(value).isdigit() or len(digits) != tokens.count("0") + tokens.count("#"):
        raise UnknownFormat("".join(tokens))
    return "".join(digits.pop(0) if token in ("0", "#") else _literal(token) for token in tokens)


def _moment(value: dt.datetime | dt.date | dt.time | dt.timedelta, tokens: list[str]) -> str:
    fields = _moment_fields(value, is_12_hour=any(t.upper() == "AM/PM" for t in tokens))
    codes = [token.lower() for token in tokens]
    units = [code.strip("[]")[:1] if code in fields else "" for code in codes]
    parts = []
    for index, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        before, after = "".join(units[:index]), "".join(units[index + 1 :])
        if code in ("m", "mm") and (before.endswith("h") or after.startswith("s")):
            code = code.replace("m", "n")  # after hours or before seconds, m means minutes
        if code not in fields and (code[0].isascii() and code[0].isalnum()):
            raise UnknownFormat("".join(tokens))
        parts.append(fields[code] if code in fields else _literal(token))
    return "".join(parts).strip()


def _moment_fields(value: Any, is_12_hour: bool) -> dict[str, str]:
    if isinstance(value, dt.timedelta):
        seconds = round(value.total_seconds())
        if seconds < 0:
            raise UnknownFormat("a negative duration")
        counts = {"[h]": seconds // 3600, "n": seconds // 60 % 60, "s": seconds % 60}
        return _padded(counts) | {"[hh]": f"{seconds // 3600:02}", "[mm]": f"{seconds // 60:02}"}
    hour, minute, second = (getattr(value, unit, 0) for unit in ("hour", "minute", "second"))
    fields = _padded({"h": (hour % 12 or 12) if is_12_hour else hour, "n": minute, "s": second})
    fields["am/pm"] = "AM" if hour < 12 else "PM"
    if isinstance(value, dt.date):
        month, day = _MONTHS.split()[value.month - 1], _DAYS.split()[value.weekday()]
        fields |= _padded({"m": value.month, "d": value.day})
        fields |= {"mmm": month[:3], "mmmm": month, "ddd": day[:3], "dddd": day}
        fields |= {"yy": f"{value.year % 100:02}", "yyyy": str(value.year)}
    return fields


def _padded(counts: dict[str, int]) -> dict[str, str]:
    return {code * n: str(count).zfill(n) for code, count in counts.items() for n in (1, 2)}
