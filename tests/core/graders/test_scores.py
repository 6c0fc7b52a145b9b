import json

import pytest

from core.errors import TuneryError
from core.graders import Answer
from core.graders.json_text import schema_test
from tests.support.graders import grader_set, rewards, score


@pytest.mark.parametrize(
    ("completion", "opened", "text", "well_formed"),
    [
        (" 7\n", False, "7", 0),
        ("\n<think>3?</think>\n\n7", False, "7", 1),
        ("3?</think>7", True, "7", 1),
        ("3?</think>7", False, "7", 0),
        ("<think>7", False, "", 0),
        ("7", True, "", 0),
        ("<think>3?</think>", False, "", 0),
        ("<think>\n</think>7", False, "7", 0),
        ("Hi <think>3?</think>7", False, "7", 0),
        ("<think>3?</think>7", True, "7", 0),
        ("<think>a</think>3</think>7", False, "7", 0),
        ("<think>a</think>7<think>or", False, "", 0),
    ],
)
def test_graders_see_the_answer_without_the_thinking(completion, opened, text, well_formed):
    answer = Answer(completion=completion, opened_thinking=opened, reference="<think>8</think>7")
    assert answer.text == text
    scores = grader_set("contains", "think_format").grade([answer]).scores
    assert scores == {"contains": [text == "7"], "think_format": [well_formed]}


@pytest.mark.parametrize(
    ("kind", "options", "completion", "reference", "expected"),
    [
        ("exact", {}, "Paris\n", " Paris", 1),
        ("exact", {}, "paris", "Paris", 0),
        ("exact", {}, "7", "007", 0),
        ("exact", {}, "caf\u00e9", "cafe\u0301", 1),
        ("exact", {"ignore_case": True}, "STRASSE", "Straße", 1),
        ("contains", {}, "It is Paris.", "Paris", 1),
        ("contains", {}, "Par", "Paris", 0),
        ("similarity", {}, "Kitten", "sitting", 8 / 13),
        ("similarity", {"ignore_case": False}, "AB", "ab", 0),
        ("similarity", {}, "", "a", 0),
        ("similarity", {"metric": "rouge_1"}, "sat, the the cat", "the cat sat", 6 / 7),
        ("similarity", {"metric": "rouge_2"}, "sat, the the cat", "the cat sat", 2 / 5),
        ("similarity", {"metric": "rouge_l"}, "sat, the the cat", "the cat sat", 4 / 7),
        ("similarity", {"metric": "rouge_l"}, "?", "!", 0),
        ("similarity", {"metric": "rouge_2"}, "yes", "yes", 1),
        ("similarity", {"metric": "rouge_1"}, "我爱猫", "我爱狗", 2 / 3),
        ("json", {}, ' {"a": [1, null]}\n', None, 1),
        ("json", {}, '{"a": NaN}', None, 0),
        ("json", {}, "-Infinity", None, 0),
        ("json", {}, "1e999", None, 0),
        ("json", {}, "{} and more", None, 0),
        ("json", {}, "", None, 0),
        ("json", {}, "[" * 64 + "]" * 64, None, 1),
        ("json", {}, "[" * 65 + "]" * 65, None, 0),
        ("json", {}, "```json\n{}\n```", None, 0),
        ("json", {"allow_code_fence": True}, "```json\n{}\n```", None, 1),
        ("json", {"allow_code_fence": True}, "Here:\n```json\n{}\n```", None, 0),
    ],
)
def test_text_is_scored(kind, options, completion, reference, expected):
    grader = {"type": kind} | options
    assert score(grader, completion, reference=reference) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "row", "expected"),
    [
        ({"max": 10}, {"tokens": 10}, 1),
        ({"max": 10}, {"tokens": 11}, 0),
        ({"max": 10}, {"tokens": 10, "finished": False}, 0),
        ({"min": 10}, {"tokens": 10, "finished": False}, 1),
        ({"max": 10, "margin": 4}, {"tokens": 11}, 0.75),
        ({"min": 10, "margin": 4}, {"tokens": 7}, 0.25),
        ({"min": 10, "margin": 4}, {"tokens": 0}, 0),
        ({"min": 3, "max": 3, "unit": "characters"}, {}, 1),
    ],
)
def test_length_is_scored(options, row, expected):
    assert score({"type": "length"} | options, "<think>long</think>yes", **row) == expected


@pytest.mark.parametrize(
    ("reference", "columns", "completion"),
    [
        ("{category}", {"category": "card_arrival"}, "card_arrival"),
        ("{{{Gold label}}}: {n}", {"Gold label": "{n}", "n": 0}, "{{n}}: 0"),
        ("{tags}", {"tags": ["é", True]}, '["é", true]'),
        ("So: {reference}", {}, "So: the reply"),
        ("{reference}", {"reference": "a column"}, "a column"),
        (None, {"reference": "a column"}, "the reply"),
    ],
)
def test_a_reference_is_filled_from_the_row(reference, columns, completion):
    graders = grader_set({"type": "exact", "reference": reference})
    assert rewards(graders, completion, "other", columns=columns, reference="the reply") == [1, 0]


def test_a_pattern_matches_a_column_letter_for_letter():
    whole = {"type": "regex", "pattern": r"\p{Lu}\d{2}\{x\} {price}+", "full_match": True}
    part = {"type": "regex", "pattern": r"\b{reference}\b", "ignore_case": True, "weight": 2}
    completions = ["É12{x} 1.5|a1.5|a", "É12{x} 1x5|a", "a", "É12{x} 1.5|a yes", "eyes"]
    with grader_set(whole, part) as graders:
        row = {"columns": {"price": "1.5|a"}, "reference": "YES"}
        assert rewards(graders, *completions, **row) == [1, 0, 0, 2, 0]


def test_json_is_held_to_its_schema():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "anyOf": [
            {"type": "number", "multipleOf": 0.01},
            {"type": "array", "items": {"$ref": "#"}, "uniqueItems": True},
            {"type": "object", "required": ["id"]},
            {"type": "boolean"},
        ],
    }
    expected = {
        "[0.07, 1, true, [1]]": 1,
        "[0.075]": 0,
        "[1, 1.0]": 0,
        '[{"id": 1, "a": 2}, {"a": 2, "id": 1}]': 0,
        '{"name": 1}': 0,
        "NaN": 0,
        "9" * 400: 0,
        "[" * 64 + "]" * 64: 1,
        "[" * 100_000 + "]" * 100_000: 0,
        json.dumps([{"id": n} for n in range(5_000)]): 1,
    }
    with grader_set({"type": "json", "json_schema": schema}) as graders:
        assert rewards(graders, *expected) == list(expected.values())


def test_a_schema_reads_no_file(tmp_path):
    (other := tmp_path / "other.json").write_text("true")
    with pytest.raises(Exception, match="Unresolvable"):
        schema_test({"$ref": other.as_uri()})(1)


@pytest.mark.parametrize(
    ("grader", "words"),
    [
        ({"type": "regex", "pattern": "((a{1000}){1000}){1000}"}, "too large to compile"),
        ({"type": "regex", "pattern": "(?x)(a"}, "Not a regular expression"),
        ({"type": "json", "json_schema": {"$ref": "#"}}, "back to itself"),
        ({"type": "json", "json_schema": {"title": "a" * 9000, "type": 1}}, "Not a JSON Schema"),
    ],
)
def test_what_is_too_dear_to_check_in_the_spec_is_refused_by_the_grader_set(grader, words):
    with pytest.raises(TuneryError, match=words) as caught:
        grader_set("exact", grader)
    assert (caught.value.code, caught.value.param) == ("invalid_grader", "algorithm.graders.1")


@pytest.mark.parametrize(
    "grader",
    [
        {"type": "regex", "pattern": '^"(a|aa)+"$'},
        {"type": "json", "json_schema": {"pattern": "^(a|aa)+$"}},
    ],
)
def test_a_pattern_that_backtracks_without_end_is_an_error(grader):
    with grader_set(grader | {"timeout_seconds": 0.2}) as graders:
        assert rewards(graders, '"aa"') == [1]
        with pytest.raises(TuneryError, match="failed on line 4. It ran for over 0.2 s"):
            rewards(graders, f'"{"a" * 99}b"', line=4)


@pytest.mark.parametrize("unit", ["{", "[", "9", "1,111", r"\boxed{", "\u0301\u0323"])
def test_a_megabyte_of_nonsense_is_scored(unit):
    graders = grader_set("exact", "contains", "numeric", "json", "similarity", "think_format")
    assert rewards(graders, unit * (2**20 // len(unit)), reference="7") == [0]
