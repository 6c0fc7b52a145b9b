import pytest
from pydantic import ValidationError

from api.http.errors import _problem
from core.spec.grader_trial import GraderTrial
from tests.support.graders import GRADERS


def schema(**keywords):
    return {"type": "json", "json_schema": keywords}


@pytest.mark.parametrize(
    ("grader", "field", "words"),
    [
        ("exakt", ".type", "Did you mean 'exact'?"),
        ({"weight": 2}, ".type", "needs a type. Use one of exact, contains"),
        ({"type": ["exact"]}, ".type", "needs a type"),
        (7, "", 'such as "exact"'),
        ("regex", ".pattern", "required"),
        ({"type": "exact", "wieght": 2}, ".wieght", "Did you mean 'weight'?"),
        ({"type": "exact", "weight": float("nan")}, ".weight", "finite"),
        ({"type": "exact", "reference": "{category"}, ".reference", "A brace stands alone"),
        ({"type": "regex", "pattern": "(a"}, ".pattern", "missing )"),
        ({"type": "regex", "pattern": "(?au)a"}, ".pattern", "Not a regular expression"),
        ({"type": "json", "schema": {}}, ".schema", "Did you mean 'json_schema'?"),
        (schema(type="strng"), ".json_schema", "at $.type"),
        (schema(pattern="("), ".json_schema", "at $.pattern"),
        (schema(const=float("nan")), ".json_schema", "not finite"),
        (schema(title="a" * 200_000), ".json_schema", "200,000 characters"),
        (schema(**{"$schema": "mine"}), ".json_schema", "no known draft"),
        (schema(items={"$ref": "#/$defs/lost"}), ".json_schema", "not in this schema"),
        (schema(items={"$ref": "other.json"}), ".json_schema", "none is ever fetched"),
        ("length", ".max", "Give `min`, `max` or both"),
        ({"type": "length", "min": 5, "max": 4}, ".max", "below `min`"),
        ({"type": "python", "plugin": "a", "code": "1"}, ".code", "Unknown field"),
    ],
)
def test_a_bad_grader_is_refused_by_its_field(grader, field, words):
    with pytest.raises(ValidationError) as caught:
        GraderTrial.model_validate({"graders": ["exact", grader], "completion": ""})
    detail = caught.value.errors()[0]
    param, text = _problem(detail | {"loc": ("body", *detail["loc"])})
    assert param == f"graders.1{field}"
    assert words in text


@pytest.mark.parametrize("count", [0, 33])
def test_there_are_1_to_32_graders(count):
    with pytest.raises(ValidationError):
        GRADERS.validate_python(["exact"] * count)


def test_labels_are_unique_and_survive_being_stored():
    named = {"type": "json", "name": "exact_2"}
    given = ["exact", "exact", named, named, {"type": "python", "plugin": "tone"}]
    graders = GRADERS.validate_python(given)
    labels = ["exact", "exact_3", "exact_2", "exact_2_2", "tone"]
    assert [grader.label for grader in graders] == labels
    assert GRADERS.validate_json(GRADERS.dump_json(graders, exclude_unset=True)) == graders


def test_every_field_is_documented():
    trial = GraderTrial.model_json_schema()
    for model in [trial, *trial["$defs"].values()]:
        for name, field in model["properties"].items():
            assert field.get("description"), (model["title"], name)
