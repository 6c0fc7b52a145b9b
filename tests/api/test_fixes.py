"""Errors and warnings propose settings as data, which the command line writes as flags."""

import shlex

import pytest

from core.data.prepare import TO_SKIP_BAD_ROWS
from core.errors import TuneryError
from core.fixes import propose
from core.protocol.tasks import Failed
from tunery.commands.flags import FLAGS
from tunery.commands.sweeps import split_setting
from tunery.commands.wording import as_flags, with_flags


def test_a_fix_stays_with_its_error_from_process_to_process():
    cause = ValueError("Train all weights with " + propose("lora", None) + ".")
    error = TuneryError("Line 3: " + str(cause) + TO_SKIP_BAD_ROWS, code="invalid_row")
    error.message = f"In the held-out data: {error.message}"
    received = Failed.model_validate_json(Failed.of(error).model_dump_json()).as_error()
    assert [(fix.field, fix.value) for fix in received.fixes] == [
        ("lora", None),
        ("data.on_bad_row", "skip"),
    ]
    assert all(fix.quote in received.message for fix in received.fixes)


def test_words_alone_propose_nothing():
    quoted = TuneryError('The cell holds: set "lora": null.', code="invalid_row")
    assert "fixes" not in Failed.of(quoted).model_dump()
    assert not propose("data.columns", {"prompt": "\ud800"}).fixes


def test_the_command_line_gives_a_flag_in_place_of_json():
    shown = with_flags(TO_SKIP_BAD_ROWS, [fix.model_dump() for fix in TO_SKIP_BAD_ROWS.fixes])
    assert shown == " To leave such rows out, give --set data.on_bad_row=skip."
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
