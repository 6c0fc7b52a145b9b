import json
import math
from typing import get_args

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, FalconConfig
from trl import DPOConfig, DPOTrainer

from core.errors import TuneryError
from core.models.dropout import disable_dropout
from core.spec.preferences import DpoLoss
from tests.support.rig import assert_same_weights, batches_of, further, tensors
from tests.support.tiny import make_model, make_tokenizer, pair_rows

NO_SPLIT = {"eval_fraction": 0.0}
SGD = {"optimizer": "sgd", "learning_rate": 0.02, "max_grad_norm": 0.0, "schedule": "constant"}


def log_prob(model, tokenizer, prompt, reply):
    """By plain transformers, one row at a time."""
    messages = [{"role": "user", "content": prompt}]
    before = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    after = tokenizer(reply + "<|end|>", add_special_tokens=False)["input_ids"]
    logits = model(torch.tensor([before + after])).logits[0, len(before) - 1 : -1]
    return logits.log_softmax(-1)[range(len(after)), after].sum().item()


def log_ratio(policy, reference):
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (policy, reference)]
    tokenizer = AutoTokenizer.from_pretrained(policy)
    return lambda *row: log_prob(models[0], tokenizer, *row) - log_prob(models[1], tokenizer, *row)


def dpo_loss(policy, reference, rows, beta=0.1):
    ratio = log_ratio(policy, reference)
    margins = [ratio(r["prompt"], r["chosen"]) - ratio(r["prompt"], r["rejected"]) for r in rows]
    return sum(math.log1p(math.exp(-beta * margin)) for margin in margins) / len(rows)


@pytest.mark.parametrize("algorithm", ["dpo", "kto"])
@pytest.mark.parametrize(
    "family, settings",
    [("gpt2", {}), further("gemma", {"quantization": "nf4"}), further("qwen", {"lora": None})],
    ids=["lora", "qlora", "full"],
)
def test_it_learns_the_preference_and_resumes_exactly(rig, tiny, algorithm, family, settings):
    spec = {
        "algorithm": algorithm,
        "data": {"eval_fraction": 0.4},
        "training": {"max_steps": 9, "batch_size": 6, "learning_rate": 2e-3},
    }
    whole = rig.run(tiny(family), pair_rows(30), **spec | settings)
    # GPT-2 has dropout, which would move these.
    assert whole.metrics[0]["loss"] == pytest.approx({"dpo": math.log(2), "kto": 0.5}[algorithm])
    accuracy = whole.report.measures["accuracy"]
    assert accuracy.before == 0.5 and accuracy.after >= 0.75
    assert whole.report.verdict == "better"
    stopped = rig.prepare(tiny(family), pair_rows(30), **spec | settings).train(stop_after=7)
    assert_same_weights(stopped.resumed().train().weights, whole.weights)


@pytest.mark.parametrize("lora", [{"r": 4}, None], ids=["lora", "full"])
def test_the_reference_is_the_parent_unless_the_spec_asks_for_the_bare_base(rig, tiny, lora):
    parent, rows = rig.run(tiny(), lora=lora), pair_rows(4)
    spec = {"parent": parent.as_parent(), "data": {"eval": rig.file(rows)}}
    child = rig.run("job-1", rows, algorithm="dpo", **spec)
    assert child.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    expected = dpo_loss(child.artifact("merged"), parent.artifact("merged"), rows)
    assert child.report.held_out.after == pytest.approx(expected, abs=1e-4)
    assert expected < 0.65

    bare = rig.prepare("job-1", rows, algorithm={"name": "dpo", "reference": "base"}, **spec)
    expected = dpo_loss(parent.artifact("merged"), tiny(), rows)
    assert bare.train().metrics[0]["loss"] == pytest.approx(expected, abs=1e-4)
    assert abs(expected - math.log(2)) > 0.01
    if lora:
        adapter = child.artifact("adapter")
        assert not [path for path in adapter.iterdir() if path.is_dir() or path.suffix == ".pt"]
        assert tensors(adapter).keys() == tensors(parent.artifact("adapter")).keys()


def test_under_lora_the_reference_loads_no_second_base(rig, tiny, monkeypatch):
    from core.workspace import job

    parent, loads, load_base = rig.run(tiny()), [], job.load_base
    monkeypatch.setattr(job, "load_base", lambda *a, **k: loads.append(a) or load_base(*a, **k))
    for reference in ("parent", "base"):
        algorithm = {"name": "dpo", "reference": reference}
        rig.prepare("job-1", pair_rows(8), parent=parent.as_parent(), algorithm=algorithm).train()
    assert len(loads) == 2


def test_the_bare_base_is_that_of_the_whole_chain(rig, tiny):
    first = rig.run(tiny())
    second = rig.run("job-1", parent=first.as_parent(), lora={"r": 2})
    rows, algorithm = pair_rows(4), {"name": "dpo", "reference": "base"}
    third = rig.run("job-1", rows, parent=second.as_parent(), algorithm=algorithm, data=NO_SPLIT)
    expected = dpo_loss(second.artifact("merged"), tiny(), rows)
    assert third.metrics[0]["loss"] == pytest.approx(expected, abs=1e-4)
    card = (third.artifact("merged") / "README.md").read_text()
    ids = [run.task.job_id for run in (first, second)]
    assert f"→ {ids[0]} (sft, step 4) → {ids[1]} (sft, step 4) → this job (dpo)" in card


def stock_dpo(folder, rows, weights, smoothing, output):
    """Two steps of TRL's own trainer on all weights, each on all of the rows in one pass."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "<|end|>\n", "<|end|>{{ '' if loop.last and m.role == 'assistant' else '\\n' }}"
    )
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": roles[key], "content": row[key]}] for key in roles} for row in rows]
    args = DPOConfig(
        str(output),
        use_cpu=True,
        bf16=False,
        max_steps=2,
        per_device_train_batch_size=len(rows),
        optim="sgd",
        learning_rate=SGD["learning_rate"],
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        loss_type=list(weights),
        loss_weights=list(weights.values()),
        label_smoothing=smoothing,
        activation_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    data = Dataset.from_list(rows)
    trainer = DPOTrainer(str(folder), args=args, train_dataset=data, processing_class=tokenizer)
    trainer.model.model.embed_tokens.padding_idx = None
    trainer.train()
    return trainer.model.state_dict()


@pytest.mark.parametrize(
    "weights", [{"sigmoid": 1.0, "sft": 0.5}, {"aot": 1.0}, {"aot_unpaired": 1.0}], ids=str
)
def test_losses_that_span_rows_equal_stock_trl_though_each_pair_runs_alone(rig, tiny, weights):
    rows, smoothing = pair_rows(6), 0.0 if "sft" in weights else 0.1
    ours = rig.prepare(
        tiny(),
        rows,
        algorithm={"name": "dpo", "loss_type": weights, "label_smoothing": smoothing},
        lora=None,
        data=NO_SPLIT,
        training=SGD | {"max_steps": 2, "batch_size": 6, "micro_batch_tokens": 1},
    ).train()
    theirs = stock_dpo(tiny(), rows, weights, smoothing, rig.folder / "trl")
    torch.testing.assert_close(tensors(ours.weights), dict(theirs), rtol=0, atol=2e-6)


def test_every_loss_type_is_one_of_trls(rig, tiny):
    weights = dict.fromkeys(set(get_args(DpoLoss)) - {"aot", "aot_unpaired"}, 0.1)
    algorithm = {"name": "dpo", "loss_type": weights, "label_smoothing": 0.1}
    run = rig.prepare(tiny(), pair_rows(4), algorithm=algorithm, data=NO_SPLIT).train()
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]


def test_ktos_kl_and_loss_span_the_whole_batch(rig, tiny, monkeypatch):
    rows = [
        {"prompt": row["prompt"], "completion": "blue bird" + " sings" * n, "label": n % 3 > 0}
        for n, row in enumerate(pair_rows(5))
    ]
    parent, batches = rig.run(tiny()), batches_of("kto", monkeypatch)
    run = rig.prepare(
        "job-1",
        rows,
        parent=parent.as_parent(),
        algorithm={"name": "kto", "reference": "base", "undesirable_weight": 2.0},
        data=NO_SPLIT,
        training={"max_steps": 1, "batch_size": 5, "micro_batch_tokens": 1},
    ).train()
    assert len(batches) == 5
    by_length = sorted(batches, key=lambda batch: int((batch["labels"] != -100).sum()))
    rows = [row for _, row in sorted(zip((int(b["row"]) for b in by_length), rows, strict=True))]
    ratio = log_ratio(parent.artifact("merged"), tiny())
    kl = sum(ratio(row["prompt"], rows[n - 1]["completion"]) for n, row in enumerate(rows)) / 5
    margins = [0.1 * (ratio(row["prompt"], row["completion"]) - kl) for row in rows]
    losses = [
        1 / (1 + math.exp(margin)) if row["label"] else 2 / (1 + math.exp(-margin))
        for row, margin in zip(rows, margins, strict=True)
    ]
    assert kl > 1 and run.metrics[0]["kl"] == pytest.approx(kl, abs=1e-3)
    assert run.metrics[0]["loss"] == pytest.approx(sum(losses) / 5, abs=1e-4)


def test_kto_shuffles_a_file_that_is_sorted_by_label(rig, tiny, monkeypatch):
    rows = [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": n < 8}
        for n, row in enumerate(pair_rows(16))
    ]
    batches = batches_of("kto", monkeypatch)
    training = {"max_steps": 1, "batch_size": 8}
    rig.prepare(tiny(), rows, algorithm="kto", data=NO_SPLIT, training=training).train()
    assert 0 < batches[0]["is_good"].sum() < 8


@pytest.mark.parametrize("algorithm", ["dpo", "kto", "reward", "grpo", "rloo", "ppo"])
def test_every_algorithm_runs_without_bos_or_pad_and_in_bfloat16_with_checkpointing(rig, algorithm):
    folder = make_model(rig.folder / "bare", "moe", tokenizer=make_tokenizer(bos=False))
    if algorithm in ("grpo", "rloo", "ppo"):
        algorithm = {"name": algorithm, "graders": ["similarity"], "max_new_tokens": 4}
    training = {"max_steps": 2, "activation_checkpointing": True}
    run = rig.run(folder, pair_rows(10), algorithm=algorithm, dtype="bfloat16", training=training)
    assert all(math.isfinite(step["loss"]) and step["grad_norm"] > 0 for step in run.metrics)
    pad_id = json.loads((run.artifact("merged") / "config.json").read_text())["pad_token_id"]
    assert (pad_id is None) == (algorithm != "reward")


def test_dropout_is_refused_where_it_would_be_ignored(rig, tiny):
    with pytest.raises(TuneryError, match="all dropout off") as refusal:
        rig.plan(tiny(), pair_rows(), algorithm="dpo", lora={"dropout": 0.1})
    assert refusal.value.param == "lora.dropout"
    parent = rig.run(tiny(), lora={"dropout": 0.5}, config_overrides={"attention_dropout": 0.5})
    child = rig.prepare("job-1", pair_rows(), parent=parent.as_parent(), algorithm="dpo").train()
    assert any("inherited lora.dropout has no effect" in text for text in child.plan.warnings)
    assert child.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_dropout_that_layers_read_from_the_config_is_off_too_and_still_saved():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    model = AutoModelForCausalLM.from_config(FalconConfig(**sizes, hidden_dropout=0.5))
    ids = torch.arange(9)[None]
    disable_dropout(model)
    assert torch.equal(model.train()(ids).logits, model.eval()(ids).logits)
    assert model.config.hidden_dropout == 0.5
