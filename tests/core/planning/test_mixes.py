import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from core.data.measured import PROMPTS, draw_lots, read_measured
from core.data.split import hold_out, repeats_of
from core.data.token_file import read_tokens
from core.errors import TuneryError
from core.graders import Answer
from core.planning import evaluation
from core.spec.inputs import inputs_of
from core.spec.job import JobSpec
from tests.support.graders import grader_set
from tests.support.tiny import echo_rows, jsonl
from tunery.local_paths import with_uploads

TABLE = "say;reply\n" + "".join(f"café {n};{'red' if n % 2 else 'blue'}\n" for n in range(30))


@pytest.fixture
def mix(rig):
    """Three sources of other shapes: completions, a table in a code page, and documents."""
    table = {"columns": {"prompt": "say", "completion": "reply"}, "encoding": "cp1252"}
    return [
        rig.file(echo_rows(100)) | {"name": "echo", "weight": 0.5},
        rig.file(TABLE.encode("cp1252")) | {"name": "table", "weight": 3} | table,
        rig.file([{"text": f"bird {n}"} for n in range(20)]) | {"name": "notes"},
    ]


def planned(rig, model, sources, **data):
    return rig.plan(model, data={"train": sources} | data)


def test_rows_are_held_out_before_any_are_repeated(rig, tiny, mix):
    run = rig.prepare(tiny(), data={"train": mix}, training={"batch_size": 8, "max_steps": None})
    plan, tokens = run.plan, read_tokens(run.task.prepared)
    figures = [(s.name, s.read, s.examples, s.eval, s.train) for s in plan.sources]
    assert figures == [
        ("echo", 100, 100, 10, 45),
        ("table", 30, 30, 3, 81),
        ("notes", 20, 20, 2, 18),
    ]
    assert (plan.rows.train, plan.rows.eval, plan.steps) == (144, 15, 18)
    assert (plan.rows.duplicates, plan.rows.eval_overlap) == (0, 0)
    trained, held_out = (Counter(str(e["input_ids"]) for e in tokens[n]) for n in ("train", "eval"))
    assert Counter(trained.values()) == {1: 45 + 18, 3: 27}
    assert len(held_out) == 15 and not trained.keys() & held_out.keys()
    in_file = sum(len(example["input_ids"][0]) for example in tokens["train"])
    assert plan.tokens.total == in_file == sum(source.tokens.total for source in plan.sources)
    assert {row.source_name for row in plan.preview} == {"echo", "table", "notes"}
    assert any("café" in row.spans[0].text for row in plan.preview if row.source_name == "table")


def test_a_list_of_one_source_trains_on_what_that_source_alone_does(rig, tiny):
    file = rig.file(echo_rows(60))
    alone, listed = (rig.prepare(tiny(), data={"train": given}) for given in (file, [file]))
    for name, examples in read_tokens(alone.task.prepared).items():
        assert list(examples) == list(read_tokens(listed.task.prepared)[name])
    assert alone.plan.data_sha256 == listed.plan.data_sha256


def test_a_source_turns_off_or_replaces_the_options_of_data(rig, tiny):
    rows = [{"prompt": "red", "completion": "blue"}]
    own = [{}, {"system_prompt": ""}, {"system_prompt": "bird"}]
    plan = planned(rig, tiny(), [rig.file(rows) | each for each in own], system_prompt="cat")
    said = [("cat" in row.spans[0].text, "bird" in row.spans[0].text) for row in plan.preview]
    assert said == [(True, False), (False, False), (False, True)]


def test_a_fault_names_its_source_and_a_fix_for_that_source_alone(rig, tiny):
    sources = [rig.file(echo_rows(5)), rig.file(jsonl(echo_rows(2)) + b"{oops}\n") | {"name": "b"}]
    with pytest.raises(TuneryError, match=r"^In data.train.1 \(b\): Row at line 3") as raised:
        planned(rig, tiny(), sources)
    assert raised.value.param == "data.train.1"
    assert [fix.field for fix in raised.value.fixes] == ["data.train.1.on_bad_row"]

    sources[1]["on_bad_row"] = "skip"
    plan = planned(rig, tiny(), sources)
    assert [(each.source_name, each.lines) for each in plan.rejections] == [("b", [3])]
    assert [source.rejected for source in plan.sources] == [0, 1]

    with pytest.raises(TuneryError, match="this source alone") as raised:
        planned(rig, tiny(), [sources[0], sources[1] | {"columns": {"prompt": "absent"}}])
    assert raised.value.param == "data.train.1.columns.prompt"


def test_a_table_that_looks_like_prompts_gets_a_suggestion_of_its_own(rig, tiny):
    table = "text,label\n" + "".join(f"red bird {n},{'ab'[n % 2]}\n" for n in range(30))
    plan = planned(rig, tiny(), [rig.file(echo_rows(5)), rig.file(table.encode())])
    suggested = [each.suggested_columns for each in (plan, *plan.sources)]
    assert suggested == [None, None, {"prompt": "text", "completion": "label"}]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=40), min_size=1, max_size=4))
def test_a_prompt_is_on_one_side_of_the_split_in_every_source(sources):
    prompts = np.concatenate(sources)
    held = hold_out(prompts, len(prompts) // 3, 0, [len(source) for source in sources])
    assert held.sum() <= len(prompts) // 3
    assert not set(prompts[held]) & set(prompts[~held])


def test_a_small_source_beside_a_large_one_gets_enough_held_out_rows_for_its_figures():
    held = hold_out(np.arange(100_200), 500, 0, [100_000, 200])
    assert (held[:100_000].sum(), held[100_000:].sum()) == (480, 20)


def test_a_small_source_stays_in_the_sample_that_is_measured(rig, tiny, monkeypatch):
    rows = np.arange(500)
    drawn = draw_lots(rows, 100, 0, rows // 480)
    assert (len(drawn), (drawn >= 480).sum()) == (100, 20)
    assert list(draw_lots(rows, 100, 0, rows * 0)) == list(draw_lots(rows, 100, 0))

    monkeypatch.setattr(evaluation, "NEAR_ROWS", 30)
    texts = [{"prompt": f"red {n}", "completion": f"blue bird {n} " * 9} for n in range(100)]
    data = {"train": rig.file(texts[:4]), "eval": [rig.file(texts[4:]), rig.file(texts[:4])]}
    run = rig.prepare(tiny(), data=data, evaluation={"answers": 16})
    assert (read_measured(run.task.prepared / PROMPTS).rows >= 96).sum() == 4


def test_a_source_with_no_row_on_one_side_is_named(rig, tiny):
    rows = [{"prompt": f"red {n}", "completion": "blue"} for n in range(20)]
    copies = [rig.file([row]) | {"name": f"copy {n}"} for n, row in enumerate(rows)]
    plan = planned(rig, tiny(), [rig.file(rows), *copies], eval_fraction=0.05)
    [untrained] = [source.name for source in plan.sources if not source.train]
    assert any(w.startswith("Nothing is trained on") and untrained in w for w in plan.warnings)
    assert any(w.startswith("Nothing is held out from") for w in plan.warnings)


def test_weights_repeat_rows_within_the_first_epoch(rig, tiny):
    plans = [planned(rig, tiny(), [rig.file(echo_rows(20)) | {"weight": w}]) for w in (1, 2)]
    assert [plan.repeats_rows for plan in plans] == [False, True]


def test_graders_and_their_errors_know_the_source_of_a_row(rig, tiny):
    sources = [rig.file(echo_rows(3)) | {"name": name} for name in "ab"]
    algorithm = {"name": "grpo", "graders": [{"type": "exact"}]}
    run = rig.prepare(tiny(), data={"train": sources}, algorithm=algorithm)
    rows = [Answer(**json.loads(e["about"])) for e in read_tokens(run.task.prepared)["train"]]
    assert [(row.source_name, row.line) for row in rows[2:4]] == [("a", 3), ("b", 1)]
    with (
        grader_set({"type": "exact", "reference": "{absent}"}) as graders,
        pytest.raises(TuneryError, match="failed on line 1 of b"),
    ):
        graders.grade(rows[3:])


@pytest.mark.parametrize(("weight", "total"), [(1, 8), (2.5, 20), (0.25, 2), (0.001, 1)])
def test_a_weight_repeats_rows_evenly(weight, total):
    repeats = repeats_of(np.arange(10) >= 2, weight, (0, 0))
    assert repeats.sum() == total and not repeats[:2].any() and np.ptp(repeats[2:]) <= 1


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ({"train": []}, "at least 1 item"),
        ({"train": [{"file": "a", "weight": 0}]}, "greater than 0"),
        ({"train": [{"file": "a", "wieght": 2}]}, "Did you mean 'weight'"),
        ({"train": [["a"]]}, "Give a file id"),
        ({"train": [{"file": "a", "name": "x"}, {"hub": "b", "name": "x"}]}, "Another source"),
        ({"train": "a", "eval": [{"file": "b", "weight": 2}]}, "measured once"),
    ],
)
def test_a_list_that_cannot_be_honoured_is_refused(data, problem):
    with pytest.raises(ValidationError, match=problem):
        JobSpec.model_validate({"model": "m", "data": data})


def test_every_listed_upload_is_an_input_of_the_job():
    data = {"train": ["file-a", {"hub": "b"}], "eval": {"file": "file-c"}}
    spec = JobSpec.model_validate({"model": "m", "data": data})
    stored = json.loads(spec.model_dump_json())
    assert JobSpec.model_validate(stored) == spec
    files = {i.param: i.value for i in inputs_of(stored, "data") if isinstance(i.value, str)}
    assert files == {"data.train.0.file": "file-a", "data.eval.0.file": "file-c"}


@pytest.mark.further
def test_each_source_in_the_report_has_the_figures_that_it_has_alone(rig, tiny, mix):
    held_out = [{k: v for k, v in source.items() if k != "weight"} for source in mix[:2]]
    data = {"train": mix, "max_rows": 12}
    whole = rig.prepare(tiny(), data=data | {"eval": held_out}).train().evaluate().report
    assert [source.name for source in whole.sources] == ["echo", "table"]
    assert {pair.source_name for pair in whole.answers} == {"echo", "table"}
    for source, figures in zip(held_out, whole.sources, strict=True):
        options = {key: source[key] for key in ("columns", "encoding") if key in source}
        own = [each | {"columns": each.get("columns", {})} for each in mix]
        alone = {"train": own, "eval": {"path": source["path"]}} | options
        report = rig.prepare(tiny(), data=data | alone).train().evaluate().report
        assert figures.held_out.rows == 12
        assert figures.held_out.after == pytest.approx(report.held_out.after, rel=1e-4)
        assert figures.measures.keys() == report.measures.keys() - {"stopped"}


def test_settings_for_conversations_spare_the_documents_beside_them(rig, tiny, tmp_path):
    (tmp_path / "note.md").write_text("red bird")
    given = [rig.file(echo_rows(4)), str(tmp_path / "note.md")]
    data = {"train": given, "system_prompt": "cat", "train_on": "last_turn"}
    data = with_uploads({"data": data}, lambda path: rig.file(path.read_bytes())["path"])["data"]
    data["train"][1]["path"] = data["train"][1].pop("file")
    assert [source.train for source in rig.plan(tiny(), data=data).sources] == [4, 1]
