import pytest

from core.errors import TuneryError
from tests.support.tiny import labelled_rows, make_encoder

ROWS = labelled_rows()


@pytest.fixture(scope="module")
def encoder(model_root):
    return make_encoder(model_root / "to-classify")


@pytest.fixture
def plan(rig, encoder):
    def make(rows, algorithm=None, **spec):
        return rig.plan(encoder, rows, algorithm={"name": "classify"} | (algorithm or {}), **spec)

    return make


def names(plan):
    return [each.name for each in plan.labels]


def warned(plan, words):
    return any(words in warning for warning in plan.warnings)


def test_the_plan_shows_the_text_as_the_tokenizer_gives_it_and_counts_the_labels(plan):
    table = b"id,Sentence,intent\n1,red cat,b\n2,dog runs, a \n3," + b"cat " * 99 + b",a\n"
    found = plan(table)
    assert [(each.name, each.id, each.train) for each in found.labels] == [("a", 0, 2), ("b", 1, 1)]
    first, _, long = found.preview
    assert (first.spans[0].text, first.label) == ("[CLS] red cat [SEP]", "b")
    assert long.spans[0].text == "[CLS] " + "cat " * 62 + "[SEP]"
    assert warned(found, "1 texts are longer than 64 tokens") and warned(found, "from 'intent'")
    assert found.start.config_overrides["id2label"] == {"0": "a", "1": "b"}
    assert not warned(found, "chat template")


def test_integer_labels_sort_as_numbers_however_they_are_saved_and_can_be_named(plan):
    rows = [{"text": "red", "label": label} for label in (10, "2", 2.0, "2.0", 0)]
    assert [(each.name, each.train) for each in plan(rows).labels] == [
        ("0", 1),
        ("2", 3),
        ("10", 1),
    ]
    named = plan(rows[1:], {"labels": ["low", "middle", "high"]})
    assert [(each.name, each.train) for each in named.labels] == [
        ("low", 1), ("middle", 0), ("high", 3),
    ]  # fmt: skip
    assert named.preview[0].label == "high"


def test_the_plan_says_how_it_reads_numbers_whose_order_nobody_gave(rig, plan):
    numbered = [{"text": "red " * n, "label": n % 3} for n in range(1, 13)]
    held_out, mix = {"eval": rig.file(numbered)}, {"train": [rig.file(ROWS), rig.file(numbered)]}
    assert warned(plan(ROWS, data=held_out), "0 as 'action', 1 as 'animal', 2 as 'colour'. If")
    assert warned(plan(ROWS, data=mix), "'0', '1', '2' are trained as other labels than 'action'")
    order = {"labels": ["colour", "animal", "action"]}
    for data in (held_out, mix):
        found = plan(ROWS, order, data=data)
        assert names(found) == order["labels"] and not warned(found, "numbers")
    with pytest.raises(TuneryError, match="these names stand for 0 to 2"):
        plan([row | {"label": row["label"] + 1} for row in numbered], order)


def test_a_mix_counts_each_sources_labels_by_its_weight_and_its_own_columns(rig, plan):
    first = rig.file([{"text": "red", "label": "a"}, {"text": "cat", "label": "b"}])
    second = rig.file([{"x": "dog", "y": "b"}, {"x": "runs", "y": "c"}])
    sources = [first | {"weight": 3}, second | {"columns": {"text": "x", "label": "y"}}]
    found = plan(ROWS, data={"train": sources})
    assert [(each.name, each.train) for each in found.labels] == [("a", 3), ("b", 4), ("c", 1)]


def test_a_random_split_never_takes_all_rows_of_a_label(plan):
    rare = [{"text": f"Say {'red ' * n}", "label": f"rare {n}"} for n in range(1, 13)]
    found = plan(ROWS + rare, data={"eval_fraction": 0.5})
    assert all(each.train and each.id is not None for each in found.labels) and found.rows.eval
    assert warned(found, "12 of the 15 labels have fewer than 5")


def test_the_plan_warns_of_unknown_misspelt_and_unbalanced_labels(rig, plan):
    rows = [row | {"label": "colour"} for row in ROWS] + [{"text": "red", "label": "Colour"}]
    held_out = rig.file([{"text": "cat", "label": "color"}, {"text": "dog", "label": "colour"}])
    found = plan(rows, data={"eval": held_out})
    assert (found.labels[-1].name, found.labels[-1].id) == ("color", None)
    assert warned(found, "1 held-out rows have a label") and warned(found, "differ only in case")
    assert ("algorithm.class_weights", "balanced") in [(f.field, f.value) for f in found.fixes]


def test_a_template_joins_columns_and_names_win_over_numbers(plan):
    rows = [{"a": "red", "b": "cat", "label": n, "label_text": "xy"[n]} for n in (0, 1)]
    found = plan(rows, data={"prompt_template": "{a} {b}"})
    assert names(found) == ["x", "y"] and found.preview[0].spans[0].text == "[CLS] red cat [SEP]"
    assert [piece.path for piece in found.unused] == ["label"]


@pytest.mark.parametrize(
    "rows, spec, words",
    [
        (sorted(ROWS, key=lambda row: row["label"]), {"data": {"max_rows": 9}}, "sorted by label"),
        ([*ROWS, {"text": "red", "label": ["a", "b"]}], {}, "line 91: .* one label"),
        ([*ROWS, {"text": "red"}], {}, "line 91: It has no label"),
        ([{"a": "x", "b": "y", "c": "z"}], {}, "Columns found: 'a', 'b', 'c'"),
        (ROWS, {"data": {"columns": {"label": "lable"}}}, "no column 'lable'"),
        (ROWS, {"data": {"system_prompt": "Hi"}}, "reads plain text"),
        (ROWS, {"chat_template": "chatml"}, "no template"),
        (ROWS, {"evaluation": {"graders": ["exact"]}}, "writes no text"),
        (ROWS, {"training": {"keep_best": {"metric": "exact_match"}}}, "Use accuracy"),
        (ROWS, {"algorithm": {"labels": ["colour", "animal"]}}, "not listed here: 'action'"),
    ],
)
def test_what_a_classifier_cannot_use_is_refused(plan, rows, spec, words):
    with pytest.raises(TuneryError, match=words):
        plan(rows, **spec)


def test_held_out_rows_with_none_of_the_labels_are_refused(rig, plan):
    with pytest.raises(TuneryError, match="No held-out row has one of the classifier's labels"):
        plan(ROWS, data={"eval": rig.file([{"text": "red", "label": "hue"}])})
