import json
import math
import shutil
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Llama4TextConfig

from core.data.general_text import PASSAGES
from core.data.measured import Origins, read_measured, write_measured
from core.errors import TuneryError
from core.evaluation import measuring, scoring
from core.protocol.tasks import HeldOutMeasured, Parent
from core.spec.job import JobSpec
from core.spec.plan import Plan
from tests.support.rig import Rig, further
from tests.support.tiny import (
    SIZES,
    TEMPLATE,
    WORDS,
    echo_rows,
    make_model,
    make_tokenizer,
    pair_rows,
)

ROWS = [row | {"completion": "blue bird", "animal": "bird"} for row in echo_rows(44)]
TRAIN, HELD_OUT = ROWS[:32], ROWS[32:]
ANIMAL = {"type": "contains", "reference": "{animal}"}
GRADED = {"graders": ["exact", ANIMAL | {"weight": -0.25}]}
SCORES_ONLY = {"answers": 0, "general_text": False}
MEMORISE = {"max_steps": 20, "learning_rate": 1e-2, "schedule": "constant", "checkpoint_every": 10}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_root, tiny):
    rig = Rig(tmp_path_factory.mktemp("trained"), [model_root])
    data = {"eval": rig.file(HELD_OUT)}
    return rig.run(tiny(), TRAIN, data=data, training=MEMORISE, evaluation=GRADED)


def prompt_ids(tokenizer, prompt):
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def summed_loss(model, ids, first=1):
    logits = model(torch.tensor([ids])).logits[0, first - 1 : -1]
    return torch.nn.functional.cross_entropy(
        logits, torch.tensor(ids[first:]), reduction="sum"
    ).item()


def reply_losses(model, tokenizer, rows, column="completion"):
    """The summed loss and the tokens of each reply, by plain transformers."""
    for row in rows:
        prompt = prompt_ids(tokenizer, row["prompt"])
        reply = tokenizer(row[column] + "<|end|>", add_special_tokens=False)["input_ids"]
        yield summed_loss(model, prompt + reply, len(prompt)), len(reply)


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_a_trained_model_is_better_by_its_graders_and_has_learnt_to_stop(trained):
    report = trained.report
    assert (report.verdict, report.decided_by) == ("better", "grade")
    means = {name: (change.before, change.after) for name, change in report.measures.items()}
    assert means["grade/exact"] == (0, 1) and means["grade"][1] == 0.75
    assert report.measures["grade/contains"].verdict == "worse"  # a penalty that rose
    assert means["stopped"][0] < 0.5 and means["stopped"][1] == 1
    assert report.held_out.verdict == "better" and report.held_out.rows == len(HELD_OUT)
    assert report.perplexity.after == pytest.approx(math.exp(report.held_out.after))
    assert (report.compared.after, report.compared.device) == (
        f"{trained.task.job_id}, step 20",
        "cpu",
    )


@pytest.mark.parametrize("side", ["before", "after"])
def test_answers_and_general_text_are_those_of_plain_transformers(trained, tiny, side):
    model, tokenizer = plain(tiny() if side == "before" else trained.artifact("merged"))
    assert len(trained.report.answers) == 10
    for pair in trained.report.answers[::4]:
        assert (pair.prompt, pair.reference) == (HELD_OUT[pair.line - 1]["prompt"], "blue bird")
        ids, shown = prompt_ids(tokenizer, pair.prompt), getattr(pair, side)
        limit = trained.plan.spec.evaluation.max_new_tokens
        written = model.generate(torch.tensor([ids]), max_new_tokens=limit)[0, len(ids) :]
        assert shown.text == tokenizer.decode(written[:-1] if shown.stopped else written)
        assert shown.scores["grade/exact"] == (side == "after")
    passages = tokenizer(PASSAGES)["input_ids"]
    loss = sum(summed_loss(model, ids) for ids in passages) / sum(len(p) - 1 for p in passages)
    assert getattr(trained.report.general_text, side) == pytest.approx(loss, abs=1e-4)


def test_the_card_holds_the_report(trained):
    card = (trained.artifact("merged") / "README.md").read_text()
    assert (
        "**better**, by grade." in card
        and "| grade/exact | 12 | 0 | 1 | +1 to +1 | better |" in card
    )
    assert f"| {HELD_OUT[0]['prompt']} | blue bird |" in card


def test_an_evaluate_job_repeats_a_jobs_figures_against_where_it_started(rig, trained):
    again = rig.evaluate("job-1", HELD_OUT, parent=trained.as_parent(), evaluation=GRADED)
    assert again.plan.steps == again.plan.disk_bytes == 0
    assert (again.report.measures, again.report.answers) == (
        trained.report.measures,
        trained.report.answers,
    )
    for end in ("before", "after", "change_low"):
        expected = getattr(trained.report.held_out, end)
        assert getattr(again.report.held_out, end) == pytest.approx(expected, abs=1e-5)
    resolved = again.plan.spec.model_dump(mode="json")
    assert JobSpec(**resolved) == again.plan.spec


def test_a_model_compared_with_itself_is_not_shown(rig, trained):
    rig.access.model_roots.append(trained.task.job_folder)
    merged, evaluation = trained.artifact("merged"), GRADED | {"temperature": 2.0}
    report = rig.evaluate(merged, HELD_OUT, baseline=merged, evaluation=evaluation).report
    figures = [report.held_out, report.perplexity, report.general_text, *report.measures.values()]
    assert report.verdict == "not_shown"
    assert {(f.verdict, f.change_low, f.change_high) for f in figures} == {("not_shown", 0, 0)}
    alone = rig.evaluate(merged, HELD_OUT, evaluation=SCORES_ONLY)
    assert alone.report.verdict == "not_shown" and "with itself" in alone.report.notes[0]
    assert len(alone.updates) == 1  # it is measured once


def test_a_checkpoint_is_worse_than_the_end_of_its_job(rig, trained):
    named = {"parent": trained.checkpoint(10), "reward_models": {"job-1": trained.as_parent()}}
    run = rig.evaluate("ckpt-10", HELD_OUT, baseline="job-1", evaluation=SCORES_ONLY, **named)
    assert (run.report.verdict, run.report.decided_by) == ("worse", "loss")
    assert run.report.held_out.before == pytest.approx(trained.report.held_out.after, abs=1e-5)


def test_the_plan_warns_of_rows_that_were_trained_on_or_are_asked_another_way(rig, trained):
    data = {"train": None, "eval": rig.file(TRAIN), "system_prompt": "Be brief."}
    plan = rig.plan("job-1", algorithm="evaluate", data=data, parent=trained.as_parent())
    assert "another data.system_prompt (null)" in plan.warnings[-2]
    assert "trained on this very file" in plan.warnings[-1]


def test_a_job_is_evaluated_again_on_its_own_rows_though_its_template_writes_the_date(
    rig, tiny, monkeypatch
):
    def on(day):
        clock = SimpleNamespace(now=lambda: datetime(2026, 3, day))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)

    def again(rows):
        data = {"train": rig.file(rows)}
        return rig.prepare("job-1", algorithm="evaluate", data=data, parent=job.checkpoint(1))

    on(1)
    template = "{{ strftime_now('%d %b') }}" + TEMPLATE
    job = rig.prepare(tiny(), ROWS, chat_template=template, training={"max_steps": 1}).train()
    on(2)
    later = again(ROWS)
    own, repeated = (read_measured(run.task.prepared) for run in (job, later))
    assert repeated.rows.tolist() == own.rows.tolist()
    assert "may have trained on them" not in str(later.plan.warnings)
    assert repeated.examples[0]["input_ids"] != own.examples[0]["input_ids"]
    assert "may have trained on them" in again(ROWS[::-1]).plan.warnings[-1]


def test_a_row_that_is_drawn_in_part_counts_as_cut(tmp_path):
    """Or another tokenizer's whole row would be compared with a part of its text."""
    write_measured(tmp_path, Origins(np.array([0, 1, 1, 1]), np.zeros(4, bool)), np.arange(3))
    assert np.load(tmp_path / "measured.npz")["is_cut"].tolist() == [False, True, True, True]


def test_a_model_that_is_its_own_base_model_is_scored_as_by_plain_transformers():
    sizes = {"vocab_size": 50, "head_dim": 16, "intermediate_size_mlp": 64, "num_local_experts": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(Llama4TextConfig(**SIZES | sizes)).eval()
    ids = torch.randint(50, (2, 100))  # more positions than get their logits at once
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    with torch.no_grad():
        found = scoring._log_probs_and_hits(model, batch)[0].tolist()
    assert found == pytest.approx([-summed_loss(model, row) for row in ids.tolist()], rel=1e-4)


def test_no_answers_means_none_for_prompts_alone_and_cudnn_attention_is_off(rig, tiny):
    torch.backends.cuda.enable_cudnn_sdp(True)
    run = rig.evaluate(tiny(), [{"prompt": "Say it."}], evaluation=SCORES_ONLY)
    assert (run.report.measures, run.report.answers) == ({}, [])
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_baseline_reads_the_same_text_in_its_own_tokens(rig, tiny):
    template = make_tokenizer().chat_template.replace("\n", "\n\n")
    tokenizer = make_tokenizer(spaces="metaspace", template=template)
    other = make_model(rig.folder / "other", "qwen", tokenizer=tokenizer)
    long_row = {"prompt": "Say it.", "completion": " ".join(WORDS * 20)}
    options = {"baseline": other, "evaluation": SCORES_ONLY, "training": {"max_length": 64}}
    report = rig.evaluate(tiny(), [long_row, *HELD_OUT], **options).report
    assert report.held_out.rows == len(HELD_OUT) and "1 examples are left out" in report.notes[0]
    tokens = sum(count for _, count in reply_losses(*plain(tiny()), HELD_OUT))
    model, total = plain(other)[0], 0
    for row in HELD_OUT:
        prompt = prompt_ids(tokenizer, row["prompt"])
        whole = tokenizer(tokenizer.decode(prompt) + "blue bird<|end|>", add_special_tokens=False)
        assert whole["input_ids"][: len(prompt)] == prompt
        total += summed_loss(model, whole["input_ids"], len(prompt))
    assert report.held_out.before == pytest.approx(total / tokens, abs=1e-4)


def test_pairs_are_found_and_an_adapter_on_the_output_head_counts(rig, tiny):
    base, tokenizer = plain(tiny())
    config = LoraConfig(r=2, target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    get_peft_model(base, config).save_pretrained(
        rig.folder / "adapter", save_embedding_layers=False
    )
    rows, model = pair_rows(12), PeftModel.from_pretrained(plain(tiny())[0], rig.folder / "adapter")
    run = rig.evaluate(rig.folder / "adapter", rows, evaluation=SCORES_ONLY)
    chosen, rejected = ([*reply_losses(model, tokenizer, rows, s)] for s in ("chosen", "rejected"))
    wins = [a / m < b / n for (a, m), (b, n) in zip(chosen, rejected, strict=True)]
    assert run.plan.spec.objective.name == "dpo"
    assert run.report.measures["likelihood_accuracy"].after == pytest.approx(sum(wins) / 12)
    loss, tokens = map(sum, zip(*chosen, strict=True))
    assert run.report.perplexity.after == pytest.approx(math.exp(loss / tokens), rel=1e-4)


def test_prompts_alone_are_graded_and_the_spec_bounds_the_work(rig, tiny):
    rows = [{"prompt": row["prompt"]} for row in ROWS]
    evaluation = {"graders": [{"type": "regex", "pattern": "."}], "general_text": False}
    evaluation |= {"max_rows": 20, "max_new_tokens": 2, "shown": 99}
    first, fewer = (
        rig.evaluate(tiny(), rows, evaluation=evaluation | more).report
        for more in ({}, {"answers": 5})
    )
    assert (first.held_out, first.general_text, first.measures["grade"].rows) == (None, None, 20)
    lines = {pair.line for pair in first.answers}
    assert {pair.line for pair in fewer.answers} < lines and max(lines) > 20
    assert fewer.measures["grade"].rows == 5


RL = {"name": "grpo", "graders": ["similarity"], "group_size": 4, "max_new_tokens": 4, "top_k": 50}


@pytest.mark.parametrize(
    "algorithm",
    [
        "dpo",
        RL,
        further("reward"),
        further({"name": "kto", "undesirable_weight": 2.0}),
        further({"name": "dpo", "reference": "base"}),
    ],
    ids=str,
)
def test_fresh_loads_measure_what_the_trainer_did(rig, trained, tiny, algorithm):
    """With `keep_best` the trainer measures both ends itself."""
    training = {"max_steps": 2, "eval_every": 2, "keep_best": {}}
    spec = {"algorithm": algorithm, "data": {"eval_fraction": 0.3}, "training": training}
    parent = None if algorithm is RL else trained.as_parent()
    run = rig.run("job-1" if parent else tiny(), pair_rows(20), parent=parent, **spec)
    curve = [update for update in run.updates if isinstance(update, HeldOutMeasured)]
    assert [point.step for point in curve] == [0, 2]
    for point, end in zip(curve, ("before", "after"), strict=True):
        assert point.loss == pytest.approx(getattr(run.report.held_out, end, None), abs=1e-4)
        for name, value in point.metrics.items():
            change = run.report.measures[name.removeprefix("eval_")]
            assert value == pytest.approx(getattr(change, end), abs=1e-4)


@pytest.mark.further
def test_a_reward_model_is_evaluated_and_grades_and_rl_is_evaluated_again(rig, tiny):
    rows, data = pair_rows(20), {"eval_fraction": 0.4}
    judge = rig.run(tiny(), rows, algorithm="reward", data=data)
    again = rig.evaluate("job-1", data=data | {"train": rig.file(rows)}, parent=judge.as_parent())
    assert again.report.measures == judge.report.measures and again.report.general_text is None
    assert again.report.held_out.before == pytest.approx(judge.report.held_out.before, abs=1e-5)

    graders = [{"type": "reward_model", "model": "job-1"}]
    spec = {"evaluation": {"graders": graders}, "reward_models": {"job-1": judge.as_parent()}}
    run = rig.run(tiny(), rows, algorithm=RL, data=data, **spec)
    assert {"reward/similarity", "grade/reward_model", "stopped"} < run.report.measures.keys()
    spec |= {"data": data | {"train": rig.file(rows)}, "parent": run.as_parent()}
    again = rig.evaluate("job-2", objective=RL, **spec)
    for ours, theirs in zip(again.report.answers, run.report.answers, strict=True):
        assert (ours.before.text, ours.after.text) == (theirs.before.text, theirs.after.text)
        assert ours.after.scores == pytest.approx(theirs.after.scores, abs=1e-4)


def test_a_job_that_an_earlier_version_planned_and_began_gets_its_report(rig, tiny):
    run = rig.prepare(tiny(), ROWS).train(stop_after=2)
    stored = run.plan.model_dump(exclude={"evaluation": True, "spec": {"evaluation"}})
    run.task.plan = Plan(**stored)
    (run.task.prepared / "measured.npz").unlink()
    shutil.rmtree(run.task.prepared / "prompts")
    evidence = torch.load(run.task.start_evidence) | {"held_out_losses": torch.ones(4)}
    torch.save(evidence, run.task.start_evidence)
    report = run.resumed().train().evaluate().report
    assert (report.held_out.rows, report.answers, report.error) == (4, [], None)


def test_no_held_out_pass_is_made_twice_and_a_failing_grader_leaves_the_rest(rig, tiny):
    (rig.folder / "broken.py").write_text("def grade(answer):\n    return 1 / 0\n")
    evaluation = {"graders": [{"type": "python", "plugin": "broken"}], "general_text": False}
    run = rig.prepare(tiny(), ROWS, data={"eval_fraction": 0.3}, evaluation=evaluation).train()
    assert not any(isinstance(update, HeldOutMeasured) for update in run.updates)
    report = run.evaluate().report
    assert [u.step for u in run.updates if isinstance(u, HeldOutMeasured)] == [0, 4]
    assert (report.error.code, report.error.param) == ("grader_failed", "evaluation.graders.0")
    assert report.held_out.verdict == "better" and report.answers
    assert (report.verdict, report.decided_by) == ("not_shown", None)


def test_batches_shrink_when_memory_runs_out(rig, trained, monkeypatch):
    generate = measuring.generate

    def in_little_memory(model, prompts, job, at_once, *rest):
        if at_once > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return generate(model, prompts, job, at_once, *rest)

    monkeypatch.setattr(measuring, "generate", in_little_memory)
    evaluation = GRADED | {"general_text": False}
    run = rig.evaluate("job-1", HELD_OUT, parent=trained.as_parent(), evaluation=evaluation)
    assert run.plan.evaluation.answered_at_once > 3
    assert run.report.measures == trained.report.measures


def flip_a_bit(folder):
    weights = bytearray((folder / "adapter_model.safetensors").read_bytes())
    weights[-3] ^= 1
    (folder / "adapter_model.safetensors").write_bytes(weights)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "is damaged: adapter_model.safetensors does not match its checksum"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "lacks the weights file"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "of job-1 is missing"),
        (shutil.rmtree, "of job-1 is missing"),
    ],
    ids=["flipped bit", "no weights", "no config", "no folder"],
)
def test_a_missing_or_damaged_adapter_is_an_error_before_and_after_the_plan(
    rig, trained, damage, message
):
    folder = shutil.copytree(trained.artifact("adapter"), rig.folder / "copy")
    spec = {"algorithm": "evaluate", "data": {"train": None, "eval": rig.file(HELD_OUT)}}
    planned = rig.prepare("job-1", parent=Parent(id="job-1", weights=folder), **spec)
    damage(folder)
    with pytest.raises(TuneryError, match=message):
        rig.plan("job-1", parent=Parent(id="job-1", weights=folder), **spec)
    with pytest.raises(TuneryError, match=str(folder)):
        planned.evaluate()


def test_an_adapter_is_never_put_on_another_base_or_passed_over(rig, trained, tiny):
    folder = shutil.copytree(trained.artifact("adapter"), rig.folder / "copy")
    twin = make_model(rig.folder / "same-shapes", seed=1)
    with pytest.raises(TuneryError, match="made for another base") as raised:
        rig.evaluate(folder, HELD_OUT, base_model=str(twin))
    assert raised.value.code == "adapter_mismatch"
    moved = shutil.copytree(tiny(), rig.folder / "moved")
    assert rig.plan(folder, base_model=str(moved)).start.base.name == str(moved)

    shutil.copy(folder / "adapter_model.safetensors", moved)
    with pytest.raises(TuneryError, match="In the baseline: .* lacks its adapter_config.json"):
        rig.evaluate(tiny(), HELD_OUT, baseline=moved)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"evaluation": {"graders": [{"type": "exact", "reference": "{animl}"}]}}, "mean 'animal'"),
        ({"evaluation": GRADED, "data": {"eval_fraction": 0.0}}, "Nothing is held out"),
        ({"training": {"keep_best": {}}, "data": {"eval_fraction": 0.0}}, "Nothing is held out"),
        ({"evaluation": {"max_new_tokens": 2048}}, "must together fit in the model's 2048"),
        ({"training": {"keep_best": {"metric": "accuracy"}}}, "metrics are: loss"),
        ({"algorithm": RL, "evaluation": {"answers": 3}}, "by the algorithm's own settings"),
        ({"algorithm": "evaluate", "data": {"train": None}}, "Give the rows to evaluate on"),
        ({"algorithm": "evaluate", "training": {"epochs": 2}}, "trains nothing"),
        ({"algorithm": {"name": "evaluate", "objective": "reward"}}, "is no reward model"),
    ],
    ids=lambda value: json.dumps(value)[:50],
)
def test_a_measure_that_cannot_be_taken_is_refused_before_the_job_queues(rig, tiny, spec, message):
    with pytest.raises((TuneryError, ValueError), match=message):
        rig.plan(tiny(), ROWS, **spec)
