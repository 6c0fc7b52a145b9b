"""Tables that are planned as documents, and the mapping that the plan suggests for them."""

import pytest

from core.data.example import Row
from core.data.shapes import to_examples
from core.errors import TuneryError
from core.spec.data import DataSpec


def test_text_and_label_stay_a_plan_and_the_suggested_mapping_trains_the_label(rig, tiny):
    table = b"text,label\nWhere is my order?,delivery\nI want my money.,refund\n"
    plan = rig.plan(tiny(), table)
    assert plan.shapes == ["text"]
    assert plan.suggested_columns == {"prompt": "text", "completion": "label"}
    assert any('"completion": "label"' in warning for warning in plan.warnings)

    mapped = rig.plan(tiny(), table, data={"columns": plan.suggested_columns})
    assert (mapped.preview[0].spans[-1].text, mapped.suggested_columns) == ("delivery<|end|>", None)
    assert rig.plan(tiny(), table, data={"columns": {"text": "text"}}).suggested_columns is None


@pytest.mark.parametrize(
    ("others", "completion"),
    [
        ({"id": 1, "Category": "card"}, "Category"),
        ({"label": 3, "label_text": "card"}, "label_text"),
        ({"source": "mail", "author": "Ann", "coarse_label": 2}, "coarse_label"),
        ({"id": 1, "team": "billing"}, "team"),
        ({"spam": 0}, "spam"),
        ({}, None),
        ({"id": 1, "url": "a.example", "title": "April"}, None),
        ({"source": "web", "language": "en", "token_count": 9, "meta": {"a": 1}}, None),
        ({"label": ""}, None),
    ],
)
def test_a_corpus_gets_no_suggestion_and_a_table_of_answers_does(others, completion):
    suggested = []
    rows = [Row(1, {"text": "Hi", **others})]
    list(to_examples(rows, DataSpec(train="file"), print, suggest=suggested.append))
    assert suggested == ([{"prompt": "text", "completion": completion}] if completion else [])


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ({"zig": "Say cat.", "zag": "cat"}, ["data.columns", "data.format"]),
        ({"chosen": "cat", "rejected": "dog"}, ["data.format"]),
    ],
)
def test_a_mapping_is_a_fix_only_if_it_has_no_placeholder(rig, tiny, row, fields):
    with pytest.raises(TuneryError, match="which column plays which role") as refusal:
        rig.plan(tiny(), [row] * 4)
    assert [fix.field for fix in refusal.value.fixes] == fields
