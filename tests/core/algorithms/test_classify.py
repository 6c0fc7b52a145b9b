import re
from collections import Counter

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from core.errors import TuneryError
from core.prediction import labelling
from core.protocol.predictions import read_summary
from core.protocol.tasks import HeldOutMeasured
from tests.support.predictions import answer, predicted, prepare
from tests.support.ranks import train_on_ranks
from tests.support.rig import assert_same_weights, further, tensors
from tests.support.tiny import labelled_rows, make_encoder, pair_rows

LABELS = ["action", "animal", "colour"]
ROWS = labelled_rows()
TRAIN, TEST = sorted(ROWS[:70], key=lambda row: row["label"]), ROWS[70:]


def model_of(rig, tiny, family):
    return make_encoder(rig.folder / family, family) if "bert" in family else tiny(family)


def macro_f1(wanted, given):
    def f1(label):
        right = sum(a == b == label for a, b in zip(wanted, given, strict=True))
        precision, recall = right / max(given.count(label), 1), right / wanted.count(label)
        return 2 * precision * recall / (precision + recall) if right else 0

    return sum(map(f1, set(wanted))) / len(set(wanted))


def labels_by_pipeline(folder, rows, **options):
    classify = pipeline("text-classification", str(folder))
    return classify([row["text"] for row in rows], **options)


@pytest.mark.parametrize(
    "family, settings",
    [
        further("distilbert", {"lora": None}),
        further("bert", {"quantization": "nf4"}),
        ("modernbert", {}),
        further("roberta", {"lora": None}),
        further("llama", {}),
        further("gpt2", {"lora": None}),
    ],
)
def test_a_classifier_learns_and_its_exports_give_the_reports_figures(
    rig, tiny, family, settings, capsys, monkeypatch
):
    long = [{"text": "red cat" + " today" * 80, "label": "colour"}]  # past an encoder's context
    is_full = "lora" in settings
    steps = 120 if family == "distilbert" else 30  # Its head has a dropout of 0.2.
    training = {"max_steps": steps, "batch_size": 12, "learning_rate": 2e-3 if is_full else 1e-2}
    run = rig.run(
        model_of(rig, tiny, family),
        long + TRAIN,
        data={"eval": rig.file(TEST)},
        algorithm="classify",
        training=training | {"eval_every": steps // 2, "keep_best": {"metric": "macro_f1"}},
        **settings,
    )
    report, folder = run.report, run.artifact("merged")
    assert (report.verdict, report.decided_by, report.caveat) == ("better", "accuracy", None)
    assert all(check.conclusive for check in report.checks)
    assert AutoTokenizer.from_pretrained(folder).backend_tokenizer.truncation is None

    wanted = [row["label"] for row in TEST]
    given = [each["label"] for each in labels_by_pipeline(folder, TEST, batch_size=7)]
    accuracy = sum(a == b for a, b in zip(wanted, given, strict=True)) / len(TEST)
    assert report.measures["accuracy"].after == pytest.approx(accuracy)
    assert report.measures["macro_f1"].after == pytest.approx(macro_f1(wanted, given))
    assert {each.name: each.rows for each in report.labels} == Counter(wanted)

    start, *later = [each for each in run.updates if isinstance(each, HeldOutMeasured)]
    assert start.loss == pytest.approx(report.held_out.before, abs=1e-4)
    assert start.metrics["eval_macro_f1"] == pytest.approx(report.measures["macro_f1"].before)
    best = max(each.metrics["eval_macro_f1"] for each in later)
    assert best == pytest.approx(report.measures["macro_f1"].after)

    for name in run.plan.spec.exports:
        card = (run.artifact(name) / "README.md").read_text()
        assert "pipeline_tag: text-classification" in card and "| colour |" in card
        monkeypatch.chdir(run.artifact(name))
        exec(re.search(r"```python\n(.*?)```", card, re.S)[1], {})
        assert capsys.readouterr().out.split()[-1] in LABELS


@pytest.mark.further
@pytest.mark.parametrize(
    "settings", [{}, {"label_smoothing": 0.2}, {"class_weights": "balanced"}], ids=str
)
def test_a_step_follows_the_gradient_of_the_models_own_loss(rig, tiny, settings):
    rows = [row for at, row in enumerate(ROWS[:24]) if row["label"] == "animal" or at % 2]
    training = {"max_steps": 1, "batch_size": len(rows), "optimizer": "sgd", "max_grad_norm": 0.0}
    run = rig.prepare(
        tiny(),
        rows,
        data={"eval_fraction": 0.0},
        algorithm={"name": "classify", **settings},
        lora=None,
        training=training | {"learning_rate": 0.1, "micro_batch_tokens": 20},
    ).train()

    tokenizer = AutoTokenizer.from_pretrained(run.weights)
    torch.manual_seed(run.plan.spec.training.seed)
    model = AutoModelForSequenceClassification.from_pretrained(
        tiny(), num_labels=3, pad_token_id=tokenizer.pad_token_id
    )
    labels = torch.tensor([LABELS.index(row["label"]) for row in rows])
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    outputs = model(**inputs, labels=labels)
    loss = outputs.loss
    if settings:
        weight = 1 / labels.bincount() if "class_weights" in settings else None
        smoothing = settings.get("label_smoothing", 0.0)
        loss = torch.nn.CrossEntropyLoss(weight, label_smoothing=smoothing)(outputs.logits, labels)
    loss.backward()
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = {name: (p - 0.1 * p.grad).detach() for name, p in model.named_parameters()}
    torch.testing.assert_close(tensors(run.weights), expected, atol=1e-5, rtol=0)


@pytest.mark.further
def test_a_resumed_job_and_one_on_two_ranks_end_as_a_calm_one(rig, tiny):
    def prepared(model, **spec):
        return rig.prepare(model, ROWS, algorithm="classify", **spec)

    encoder = make_encoder(rig.folder / "m")  # It has dropout.
    resumed = prepared(encoder).train(stop_after=2).resumed().train()
    assert_same_weights(prepared(encoder).train().weights, resumed.weights)

    rig.count, training = 2, {"optimizer": "sgd", "learning_rate": 0.1, "eval_every": 2}
    alone = prepared(tiny(), training=training).train()
    for strategy in ("data_parallel", "sharded"):
        resources = {"devices": 2, "strategy": strategy}
        shared = train_on_ranks(prepared(tiny(), training=training, resources=resources))
        assert_same_weights(alone.weights, shared.weights, atol=1e-5)
        losses = [
            [u.loss for u in r.updates if isinstance(u, HeldOutMeasured)] for r in (alone, shared)
        ]
        assert losses[0] and losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.fixture
def trained(rig):
    training = {"max_steps": 12, "batch_size": 12, "learning_rate": 1e-2}
    model = make_encoder(rig.folder / "m", "modernbert")
    return rig.run(model, TRAIN, algorithm="classify", training=training)


@pytest.mark.further
def test_a_classifier_is_evaluated_compared_and_labels_new_rows(rig, trained, monkeypatch):
    rows = [*TEST, {"text": "Say today", "label": "time"}]
    folder, parent = trained.artifact("merged"), trained.as_parent()
    by_pipeline = labels_by_pipeline(folder, rows)
    right = sum(a["label"] == b["label"] for a, b in zip(by_pipeline, rows, strict=True))

    run = rig.evaluate("job-1", rows, parent=parent)
    assert any("cannot give" in text and "'time'" in text for text in run.plan.warnings)
    assert run.report.measures["accuracy"].after == pytest.approx(right / len(rows))
    assert {each.name: each.f1 for each in run.report.labels}["time"] == 0

    mix = {"train": None, "eval": [rig.file(TEST[:8]), rig.file(TEST[8:])]}
    first = rig.evaluate(folder, data=mix).report.sources[0].measures["macro_f1"].after
    wanted, given = ([each["label"] for each in side[:8]] for side in (TEST, by_pipeline))
    assert first == pytest.approx(macro_f1(wanted, given))

    # The same classifier, with its outputs in another order, is no better and no worse.
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    model.classifier.weight.data = model.classifier.weight.data.flip(0)
    model.classifier.bias.data = model.classifier.bias.data.flip(0)
    model.config.id2label = dict(enumerate(LABELS[::-1]))
    model.save_pretrained(rig.folder / "flipped")
    AutoTokenizer.from_pretrained(folder).save_pretrained(rig.folder / "flipped")
    report = rig.evaluate(folder, rows, baseline=rig.folder / "flipped").report
    for change in (report.held_out, *report.measures.values()):
        assert change.before == pytest.approx(change.after, abs=1e-5)

    more = [{"text": "cat " * 100}, {"text": " "}]
    spec = {"parent": parent, "data": {"on_bad_row": "skip"}, "evaluation": {}}
    monkeypatch.setattr(labelling, "BLOCK_ROWS", 8)
    run = answer(answer(prepare(rig, "job-1", rows + more, **spec), killed_after=8))
    *labelled, long, empty = predicted(run)
    assert [row["answer"] for row in labelled] == [each["label"] for each in by_pipeline]
    probabilities = [row["scores"]["probability"] for row in labelled]
    assert probabilities == pytest.approx([each["score"] for each in by_pipeline], abs=1e-4)
    assert long["answer"] in LABELS and long["correct"] is None and "empty" in empty["error"]
    summary = read_summary(run.artifact("predictions"))
    assert (summary.compared, summary.wrong) == (len(rows), len(rows) - right)
    assert "time" in {each.reference for each in summary.confusions}

    numbered = [row | {"label": LABELS.index(row["label"])} for row in TEST]
    for run in (prepare(rig, folder, numbered, evaluation={}), rig.evaluate(folder, numbered)):
        assert any("0 as 'action', 1 as 'animal'" in text for text in run.plan.warnings)

    lines = b"red cat\ndog runs\n"
    with pytest.raises(TuneryError, match="If each line is a prompt"):
        prepare(rig, folder, lines, evaluation={})
    assert prepare(rig, folder, lines, evaluation={}, data={"format": "lines"}).plan.steps == 2


@pytest.mark.further
def test_chains_from_a_classifier_keep_its_labels_or_replace_its_head(rig, trained):
    parent, two = trained.as_parent(), [row for row in ROWS if row["label"] != "action"]
    same = rig.run("job-1", two, parent=parent, algorithm="classify")
    assert same.plan.start.adapter_use == "train"
    assert [each.name for each in same.plan.labels] == LABELS

    other = [row | {"label": row["label"].upper()} for row in two]
    with pytest.raises(TuneryError, match="lacks: 'ANIMAL', 'COLOUR'") as refused:
        rig.plan("job-1", other, parent=parent, algorithm="classify")
    algorithm = {"name": "classify", "labels": refused.value.fixes[0].value}
    for lora in ({}, {"lora": None}):
        new = rig.run("job-1", other, parent=parent, algorithm=algorithm, **lora)
        assert labels_by_pipeline(new.artifact("merged"), two[:1])[0]["label"].isupper()

    for checkpoint in (trained.checkpoint(12), new.checkpoint(4)):
        merged = rig.run(checkpoint.id, parent=checkpoint, algorithm="merge")
        assert merged.report.checks[0].conclusive
    with pytest.raises(TuneryError, match="Merge it as it is"):
        rig.plan("ckpt-12", other, parent=trained.checkpoint(12), algorithm=algorithm)
    with pytest.raises(TuneryError, match="is a classifier, which writes no text"):
        rig.plan("job-1", parent=parent)
    reward = rig.run("job-1", pair_rows(), parent=trained.checkpoint(12), algorithm="reward")
    assert tensors(reward.artifact("merged"))["classifier.bias"].shape == (1,)


@pytest.mark.further
def test_a_classifier_starts_from_an_sft_adapter(rig, tiny):
    parent = rig.prepare(tiny()).train().checkpoint(4)
    run = rig.run(parent.id, ROWS, parent=parent, algorithm="classify")
    assert run.plan.start.adapter_use == "merge" and run.report.checks[1].conclusive
    assert labels_by_pipeline(run.artifact("merged"), TEST[:1])[0]["label"] in LABELS
