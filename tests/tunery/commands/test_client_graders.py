import sys

import pytest

from tunery import TuneryError
from tunery.commands.client_graders import load_named, local_code, with_graders

SQL = {"type": "client", "name": "sql"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "reward_helper.py").write_text("POINTS = 2")
    source = "from reward_helper import POINTS\ngrade = lambda a: POINTS\nother = lambda a: 3\n"
    (tmp_path / "my: reward.py").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "broken.py").write_text("\nimport lost_module")
    (tmp_path / "empty.py").write_text("grade = 1")


def test_a_function_is_loaded_from_a_file_as_windows_saves_it():
    assert load_named("sql=my: reward.py", "grade")[1](None) == 2
    assert load_named("sql=my: reward.py:other", "grade")[1](None) == 3
    assert local_code(["sql=my: reward.py", "exact"]).flags == " --grader 'sql=my: reward.py'"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["sql=lost.py"], "There is no file lost.py"),
        (["sql="], "Give NAME=FILE"),
        (["reward.py"], "--grader reward=reward.py"),
        (["sql=broken.py"], "(?s)cannot be loaded.*line 2.*No module named 'lost_module'"),
        (["sql=empty.py"], "must be a function"),
        (["sql=empty.py:score"], "has no `score`"),
        (["sql=my: reward.py"] * 2, "'sql' twice"),
    ],
)
def test_a_wrong_flag_is_refused_before_anything_is_sent(values, words):
    with pytest.raises(TuneryError, match=words):
        local_code(values)


def test_a_grader_is_added_only_where_the_spec_lacks_it():
    named = {"algorithm": {"name": "any", "graders": ["exact", SQL | {"weight": 2}]}}
    assert with_graders(None, named, [SQL]) == named
    assert with_graders(None, named, [{"type": "json"}])["algorithm"]["graders"][2:] == [
        {"type": "json"}
    ]
    whole = SQL | {"concurrency": 1}
    assert with_graders(None, {}, [SQL, whole]) == {"evaluation": {"graders": [whole]}}
    with pytest.raises(TuneryError, match="called 'sql', and --grader gives 'sqll'"):
        with_graders(None, named, [SQL | {"name": "sqll"}])
