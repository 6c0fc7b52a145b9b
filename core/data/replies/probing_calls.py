"""Works out a template's format of tool calls from how it writes one call, and two."""

from collections.abc import Iterator
from dataclasses import replace

import regex

from core.data.dialect import CALL_ID, FUNCTION
from core.data.replies.calls import (
    NAME,
    CallFormat,
    JsonObject,
    NameThenArguments,
    TaggedArguments,
)
from core.data.replies.markers import between, loosely, shared_end

# In alphabetical order, as some templates sort the keys. The last value is a string, so that the
# text after it is the same in every notation but for its quote.
KEYS, NUMBER, VALUES = ("QQa", "QQb", "QQc"), 73519, ("QQfirst", "QQlast")
ARGUMENTS = {KEYS[0]: VALUES[0], KEYS[1]: NUMBER, KEYS[2]: VALUES[1]}
Notation = JsonObject | NameThenArguments | TaggedArguments

_OBJECT = regex.compile(
    rf'\{{[^{{}}]*?"(?P<arguments>\w+)":\s*\{{[^{{}}]*"{VALUES[1]}"\s*\}}[^{{}}]*\}}'
)
_PYTHON = regex.compile(rf"""{FUNCTION}\({KEYS[0]}=.*?{VALUES[1]}["']""")
_JSON = regex.compile(
    rf'{FUNCTION}(?P<after_name>(?:(?!{FUNCTION}).)*?)\{{\s*"?{KEYS[0]}"?:\s*(?P<quote>\S+?)'
    rf"{VALUES[0]}.*?{VALUES[1]}(?P=quote)\s*\}}",
    regex.DOTALL,
)
# What some models were trained to write, though their templates spell it another way. No probe can
# tell these. Each key is a text in the template's spelling.
_OTHER_SPELLINGS = {
    "<|channel|>commentary json<|message|>": CallFormat(
        loosely("<|channel|>commentary to=functions."),
        None,
        "",
        NameThenArguments(r"(?:<\|constrain\|>)?\s*(?:json)?<\|message\|>", "json"),
    ),
    '", "parameters": {': CallFormat(
        loosely("<|python_tag|>"), None, "", JsonObject("name", "parameters")
    ),
}


def call_formats(one: str, two: str) -> tuple[CallFormat, ...]:
    """Returns the tool call formats that parse the probe's completions, if any does.

    `one` and `two` are completions, without reasoning, that hold one and two calls with ARGUMENTS.
    `two` is empty if the template refuses two calls.
    """
    expected = {"name": FUNCTION, "arguments": ARGUMENTS}
    for notation, call in _notations(one):
        first = call.search(one)
        assert first
        opening, closing = _pattern(one[: first.start()]), _pattern(one[first.end() :])
        found = CallFormat(opening, None, closing, notation)
        if len(both := list(call.finditer(two))) == 2:
            separator = _pattern(two[both[0].end() : both[1].start()]) or r"\s+"
            found = replace(found, separator=separator)
        if found.split(one, [])[1] == [expected]:
            return found, *(other for text, other in _OTHER_SPELLINGS.items() if text in one)
    return ()


def _notations(one: str) -> Iterator[tuple[Notation, regex.Pattern[str]]]:
    """Yields each notation that the call may be in, with a pattern for one call of the probe."""
    whole = _OBJECT.search(one)
    if whole and (name := regex.search(rf'"(\w+)":\s*"{FUNCTION}"', whole[0])):
        yield JsonObject(name[1], whole["arguments"]), _OBJECT
    if _PYTHON.search(one):
        yield NameThenArguments(r"\(", "python"), _PYTHON
    if found := _JSON.search(one):
        quote = None if f'"{KEYS[0]}"' in one else found["quote"]
        yield NameThenArguments(_pattern(found["after_name"]), "json", quote), _JSON
    if FUNCTION in one.partition(KEYS[0])[0] and VALUES[1] in one:
        yield _tagged(one)


def _tagged(one: str) -> tuple[TaggedArguments, regex.Pattern[str]]:
    before_first = one.partition(KEYS[0])[0].rpartition(FUNCTION)[2]
    before_second = between(one, VALUES[0], KEYS[1])
    before_key = shared_end(before_first, before_second)
    after_value = before_second.removesuffix(before_key)
    before_text, before_number = (
        between(one, KEYS[0], VALUES[0]),
        between(one, KEYS[1], str(NUMBER)),
    )
    before_value = _before_value(before_text)
    if before_number != before_text:
        before_value = f"(?:(?P<is_text>{before_value})|{_before_value(before_number)})"
    # One newline on each side of a value is the template's. Any further white space is the value's.
    ending = r"\n?" * after_value.startswith("\n") + _pattern(after_value)
    argument = rf"\s*{_pattern(before_key)}(?P<key>[^<>\n]+?){before_value}(?P<value>.*?){ending}"
    after_name = _pattern(before_first.removesuffix(before_key))
    call = rf"{FUNCTION}{regex.escape(before_first)}.*?{VALUES[1]}{regex.escape(after_value)}"
    return TaggedArguments(after_name, argument), regex.compile(call, regex.DOTALL)


def _before_value(text: str) -> str:
    return _pattern(text) + r"\n?" * text.endswith("\n")


def _pattern(text: str) -> str:
    """Returns a pattern for the text, with any function's name, call's id or call's number."""
    pattern = regex.sub(rf"{CALL_ID}\d|{FUNCTION}", lambda _: "\0", loosely(text))
    return regex.sub(r"(?<![a-zA-Z\d])\d+", r"\\d+", pattern).replace("\0", NAME)
