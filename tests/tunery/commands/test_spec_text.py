"""Specs in YAML, --set and sweeps."""

import pytest

from tunery import TuneryError
from tunery.commands.spec_text import parse, read_spec
from tunery.commands.sweeps import split_setting, variants
from tunery.local_paths import anchored


def changed(spec, *settings):
    return variants(spec, [split_setting(each) for each in settings])


def test_only_what_json_would_call_a_number_or_a_boolean_is_one():
    typed = {"5e-4": 5e-4, "1E3": 1e3, "-.5": -0.5, "2.": 2.0, "0": 0, "true": True, "~": None}
    texts = ["no", "on", "y", "007", "0x1F", "1_000", "12:30", "2026-01-02", ".inf", "NaN", "="]
    for text, value in (typed | {text: text for text in texts}).items():
        for read in (parse(f"a: {text}")["a"], split_setting(f"a={text}")[1][0]):
            assert (read, type(read)) == (value, type(value)), text
    assert parse("1: a\nno: '5'\ntrue: \"null\"") == {"1": "a", "no": "5", "true": "null"}
    assert parse("%YAML 1.1\n---\n[010, no, a:b]") == ["010", "no", "a:b"]
    assert parse('{\n\t"a": "\\ud83d\\ude00"}') == {"a": "😀"}
    assert parse("a: &x {b: 1, c: 2}\nd: {<<: *x, c: 3}")["d"] == {"b": 1, "c": 3}


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.yaml", b"lora:\n  r: 1\n  r: 2", r"'r' is given twice \(line 3"),
        ("a.json", b'{"lora": {"r": 1, "r": 2}}', "'r' is given twice"),
        ("a.json", b'{"a": 1,}', "line 1"),
        ("a.yaml", b"a: 1\n---\nb: 2", "another document"),
        ("a.yaml", b"a: !!python/name:os.getcwd", "constructor"),
        ("a.yaml", b"a: &x [*x]", "not JSON"),
        ("a.yaml", b"- a", "no fields"),
        ("a.yaml", b"", "no fields"),
        ("a.yaml", b"name: \xe9", "decode"),
        ("a.yaml", b"[" * 100_000, "cannot be read as a spec"),
        ("a.yaml", b"model: m\nlora:\n#  r: 8", r"'lora' has no value.*\(line 2"),
        ("a.yaml", b"? [a]\n: 1", "a key is not text"),
        ("a.yaml", b"%YAML 1.9\n---\na: 1", "version"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TuneryError, match=said):
        anchored(read_spec(str(tmp_path / name)), tmp_path)


def test_commas_sweep_brackets_list_and_prose_is_whole():
    for setting, values in {
        "training.learning_rate=1e-4, 5e-4": [1e-4, 5e-4],
        "lora.targets=[q_proj, v_proj]": [["q_proj", "v_proj"]],
        "lora.targets=all-linear,[q_proj,v_proj]": ["all-linear", ["q_proj", "v_proj"]],
        "lora=null,{r: 8}": [None, {"r": 8}],
        "data.system_prompt=Be brief, and kind.": ["Be brief, and kind."],
        'data.system_prompt="Be brief, please.","No."': ["Be brief, please.", "No."],
        "data.prompt_template={a}=={b}": ["{a}=={b}"],
        "chat_template={% for a, b in c %}": ["{% for a, b in c %}"],
        "data.delimiter=,": [","],
        "name=2024": ["2024"],
        "revision=1234e56": ["1234e56"],
        "data.train.revision=1234e56": ["1234e56"],
        r"algorithm.graders.0.pattern=[0-9]{1,3}": ["[0-9]{1,3}"],
        "special_tokens.pad=[PAD]": ["[PAD]"],
        'data.system_prompt="Yes" or "no", only.': ['"Yes" or "no", only.'],
        'data.system_prompt="Be brief.",null': ["Be brief.", None],
        'data.delimiter="': ['"'],
    }.items():
        assert split_setting(setting)[1] == values, setting


def test_a_setting_keeps_the_rest_of_its_section():
    spec = parse("algorithm: dpo\nquantization: nf4\na: &x [{w: 1}]\nb: *x")
    settings = ["algorithm.beta=0.2", "quantization.double_quant=false", "a.0.w=2"]
    [one] = changed(spec, *settings, "lora.r=4", "lora={alpha: 8}", "metadata.a.b=7")
    assert one.spec == {
        "algorithm": {"name": "dpo", "beta": 0.2},
        "quantization": {"method": "nf4", "double_quant": False},
        "a": [{"w": 2}],
        "b": [{"w": 1}],
        "lora": {"alpha": 8, "r": 4},
        "metadata": {"a.b": "7"},
    }


def test_a_new_algorithm_keeps_the_settings_of_the_spec():
    spec = {"algorithm": {"name": "grpo", "group_size": 4}}
    found = [each.spec["algorithm"] for each in changed(spec, "algorithm=grpo,rloo")]
    assert found == [{"name": name, "group_size": 4} for name in ("grpo", "rloo")]


def test_a_file_with_a_comma_in_its_name_is_no_sweep(tmp_path):
    (path := tmp_path / "a,b.csv").touch()
    assert split_setting(f"data.eval={path}")[1] == [str(path)]
    assert split_setting("data.eval=a.csv,b.csv")[1] == ["a.csv", "b.csv"]


def test_a_setting_that_the_spec_would_overrule_is_refused_with_a_mend_that_works():
    spec = {"training": {"max_steps": 5}}
    with pytest.raises(TuneryError, match=r"no effect.* Add --set training.max_steps=null"):
        changed(spec, "training.epochs=1,2")
    assert len(changed(spec, "training.epochs=1,2", "training.max_steps=null")) == 2


def test_a_sweep_is_the_product_tagged_as_one_and_named_by_its_values():
    spec = {"name": "triage", "metadata": {"team": "a"}}
    found = [v.spec for v in changed(spec, "lora.r=4,8", "training.seed=1,2", "training.epochs=3")]
    assert [each["name"] for each in found] == [
        f"triage r={r} seed={seed}" for r in (4, 8) for seed in (1, 2)
    ]
    assert found[1]["lora"] == {"r": 4} and found[1]["training"] == {"seed": 2, "epochs": 3}
    assert len({(each["metadata"]["team"], each["metadata"]["sweep"]) for each in found}) == 1
    assert [each.spec["name"] for each in changed(spec, 'name="a","b"')] == ["a", "b"]


def test_settings_that_cannot_be_meant_are_refused():
    eleven = ",".join(map(str, range(11)))
    for settings, said in [
        (["lora.r"], "FIELD=VALUE"),
        (["lora..r=1"], "FIELD=VALUE"),
        (["lora.r=4,"], "missing"),
        (["lora.r=4,4"], "twice"),
        (["lora.r=4", "lora.r=8"], "set twice"),
        (["lora=null", "lora.r=8"], "since lora is null"),
        (["model.size=1"], "since model is m"),
        (["exports.1=merged"], "a list of 1"),
        (["data.eval=b.csv", "data.eval_fraction=0.2"], "Leave one out"),
        (["lora.targets=[a"], "cannot be read"),
        ([f"a={eleven}", f"b={eleven}"], "121 jobs"),
    ]:
        with pytest.raises(TuneryError, match=said):
            changed({"model": "m", "exports": ["adapter"]}, *settings)


def test_only_local_paths_are_anchored(tmp_path):
    (tmp_path / "models/a").mkdir(parents=True)
    (tmp_path / "models/a/config.json").touch()
    (tmp_path / "org/name").mkdir(parents=True)
    data = {"train": "file-" + "a" * 24, "eval": "file-2.csv"}
    spec = anchored({"model": "models/a", "base_model": "org/name", "data": data}, tmp_path)
    assert (spec["model"], spec["base_model"]) == (f"{tmp_path}/models/a", "org/name")
    assert spec["data"] == data | {"eval": f"{tmp_path}/file-2.csv"}
    named = anchored({"data": {"train": "sample:tickets", "eval": "hub:a/b"}}, tmp_path)
    assert named["data"] == {"train": {"sample": "tickets"}, "eval": {"hub": "a/b"}}
