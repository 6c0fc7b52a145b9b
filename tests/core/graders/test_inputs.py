import pytest

from core.spec.grader_inputs import GraderInputs, grader_inputs
from tests.support.graders import GRADERS

COLUMNS = ["question", "truth", "a.b", "unit"]


@pytest.mark.parametrize(
    ("graders", "columns", "reply", "plugins"),
    [
        (["numeric"], [], True, False),
        (["json", "think_format"], [], False, False),
        ([{"type": "numeric", "reference": "{truth.tags[0]}"}], ["truth"], False, False),
        ([{"type": "exact", "input": "{@json.unit}", "reference": "{a.b}"}], ["a.b"], False, False),
        ([{"type": "regex", "pattern": r"\d{3} {unit}|{reference}"}], ["unit"], True, False),
        ([{"type": "contains", "reference": "{{unit}}"}], [], False, False),
        ([{"type": "python", "plugin": "tone"}], [], False, True),
    ],
)
def test_what_graders_read_from_a_row(graders, columns, reply, plugins):
    found = grader_inputs(GRADERS.validate_python(graders), COLUMNS)
    assert found == GraderInputs(frozenset(columns), reply, plugins)
