"""Errors and warnings propose settings as data, which the command line writes as flags."""

import shlex

import pytest

from core.spec.fixes import fixes_in
from tunery.commands.flags import FLAGS
from tunery.commands.sweeps import split_setting
from tunery.commands.wording import as_flags, with_flags


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('To leave them out, set "on_bad_row": "skip" under "data".', {"data.on_bad_row": "skip"}),
        ('Or set "input": "" in data.columns.', {"data.columns.input": ""}),
        ('Train all weights with "lora": null.', {"lora": None}),
        ('Or set "experts": 0.', {"lora.experts": 0}),
        ('Add one, such as "columns": {"prompt": "q"}.', {"data.columns": {"prompt": "q"}}),
        ("Set data.format to lines for one document a line.", {"data.format": "lines"}),
        ('Add one, such as "columns": {"prompt": "<the prompt column>"}.', {}),
        ("Save it again, or set data.encoding to the code page.", {}),
        ('Replace it with "weight": 0.', {}),
        ('Train one with "algorithm": "reward", and name that job.', {}),
        ('Or set "on_bad_row": "mend".', {}),
        ('Or set "config_overrides": {"a": NaN}.', {}),
    ],
)
def test_only_a_real_field_with_a_valid_value_is_a_fix(message, expected):
    assert {fix.field: fix.value for fix in fixes_in(message)} == expected


def test_the_command_line_gives_a_flag_in_place_of_json():
    message = 'To leave such rows out, set "on_bad_row": "skip" under "data".'
    shown = with_flags(message, [fix.model_dump() for fix in fixes_in(message)])
    assert shown == "To leave such rows out, give --set data.on_bad_row=skip."
    columns = as_flags("data.columns", {"prompt": "it's $(q)", "reasoning": "why"})
    assert shlex.split(columns) == [
        *("--prompt-column", "it's $(q)"),
        *("--set", "data.columns.reasoning=why"),
    ]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("data.prompt_template", '{a, b}\n\n"{c}"'),
        ("data.columns.input", ""),
        ("data.columns.system", "null"),
        ("training.max_steps", None),
        ("training.max_length", 512),
        ("exports", ["adapter"]),
        ("special_tokens.eos", "</s>"),
    ],
)
def test_a_flag_reads_back_as_its_value(field, value):
    flag, text = shlex.split(as_flags(field, value))
    setting = text if flag == "--set" else f"{FLAGS[flag[2:].replace('-', '_')][0]}={text}"
    assert split_setting(setting) == (field, [value])


@pytest.mark.xdist_group("requests")
def test_a_refused_user_name_is_explained_and_one_is_proposed(api):
    error = api.http.post("/users", json={"name": "Ann Lee"}).json()["error"]
    assert (error["code"], error["param"]) == ("invalid_value", "name")
    assert "^" not in error["message"]
    assert [(fix["field"], fix["value"]) for fix in error["fixes"]] == [("name", "Ann-Lee")]


@pytest.mark.xdist_group("requests")
def test_a_files_rows_are_shown_to_those_who_may_read_it(api):
    owner, other = api.as_new_user("peeker"), api.as_new_user("stranger-to-rows")
    file_id = owner.upload(b'{"q": "a", "n": [1]}\n{broken\n{"q": "c"}\n')
    first = owner.get(f"/files/{file_id}/rows", limit=1)
    assert first["rows"] == [{"line": 1, "cells": {"q": "a", "n": "[1]"}, "problem": None}]
    broken, last = owner.get(f"/files/{file_id}/rows", line=[2, 3])["rows"]
    assert "JSON" in broken["problem"]
    assert last["cells"] == {"q": "c"}
    assert other.http.get(f"/files/{file_id}/rows").status_code == 404


@pytest.mark.xdist_group("requests")
def test_the_specs_schema_keeps_the_name_that_the_form_looks_for(api):
    assert "JobSpec" in api.http.get(f"{api.url}/openapi.json").json()["components"]["schemas"]
