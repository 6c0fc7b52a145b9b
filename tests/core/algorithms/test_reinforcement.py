import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from core.algorithms import online
from core.errors import TuneryError
from core.learner import Learner
from tests.support.rig import Rig, assert_same_weights, batches_of, further, tensors
from tests.support.tiny import WORDS, echo_rows, make_model

NO_SPLIT = {"eval_fraction": 0.0}
ALGORITHMS = ["grpo", "rloo", "ppo"]
LETTER = {"type": "regex", "pattern": "^[a-z]"}
ONE_STEP = {"max_steps": 1, "batch_size": 4}


def rl(name, graders=("similarity",), **settings):
    return {"name": name, "graders": [*graders], "group_size": 4, "max_new_tokens": 4} | settings


def plug_in(rig, body):
    (rig.folder / "mine.py").write_text(f"def grade(answer):\n    {body}\n")
    return {"type": "python", "plugin": "mine"}


@pytest.fixture(scope="module")
def undecided(tiny, model_root):
    """A model that answers with any one word."""
    folder = model_root / "undecided"
    folder.mkdir()
    rows = [row | {"completion": WORDS[n % 6]} for n, row in enumerate(echo_rows(96))]
    training = {"max_steps": 24, "batch_size": 16, "learning_rate": 1e-2}
    return (
        Rig(folder, [model_root]).run(tiny(), rows, lora=None, training=training).artifact("merged")
    )


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    "settings", [{}, further({"quantization": "nf4"}), further({"lora": None})], ids=str
)
def test_it_learns_what_the_grader_rewards(rig, undecided, name, settings):
    algorithm = rl(name, [{"type": "regex", "pattern": "^(red|cat)$"}], group_size=8)
    training = {"max_steps": 8, "batch_size": 4, "learning_rate": 3e-3}
    spec = {"algorithm": algorithm, "data": {"eval_fraction": 0.5}, "training": training}
    run = rig.run(undecided, echo_rows(60), **spec | settings)
    reward = run.report.measures["reward"]
    assert reward.before < 0.5 and reward.after > reward.before + 0.3
    assert (run.report.verdict, run.report.held_out) == ("better", None)
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-9) and run.metrics[-1]["kl"] > 0.01
    shown = {"reward/regex", "entropy", "completion_tokens", "flat_group_share", "finished_share"}
    assert shown <= run.metrics[0].keys()
    assert {sample.reward for sample in run.samples} == {0, 1}
    for sample in run.samples:
        assert sample.prompt.startswith("Say ")
        assert (
            sample.reward == sample.scores["regex"] == (sample.completion.strip() in ("red", "cat"))
        )


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    "stop_after, lora", [further(3, None), (4, {"r": 4})], ids=["edge", "epoch 2"]
)
def test_a_resumed_run_ends_with_the_uninterrupted_weights(rig, tiny, name, stop_after, lora):
    parent = rig.run(tiny(), lora=lora)
    spec = {
        "parent": parent.as_parent(),
        "algorithm": rl(name, update_epochs=2, minibatches=2, temperature=1.5),
        "data": NO_SPLIT,
        "training": {"max_steps": 6, "batch_size": 4, "learning_rate": 1e-3},
    }
    whole = rig.prepare("job-1", echo_rows(9), **spec).train()
    stopped = rig.prepare("job-1", echo_rows(9), **spec).train(stop_after)
    resumed = stopped.resumed().train()
    assert_same_weights(resumed.weights, whole.weights)
    assert stopped.samples + resumed.samples == whole.samples
    assert whole.metrics[2]["epoch"] == 1  # the ninth prompt had a step of its own


@pytest.mark.parametrize(
    "algorithm",
    [rl("grpo"), rl("grpo", loss_type="grpo"), rl("rloo"), rl("ppo")],
    ids=["dapo", "grpo", "rloo", "ppo"],
)
def test_how_a_step_is_cut_does_not_change_its_gradient(rig, tiny, algorithm):
    algorithm = algorithm | {"stop": ["e"], "max_new_tokens": 6, "beta": 0.1}
    plain = {"max_steps": 2, "optimizer": "sgd", "learning_rate": 0.1}
    runs = [
        rig.prepare(tiny(), algorithm=algorithm, data=NO_SPLIT, training=plain | change).train()
        for change in ({}, {"micro_batch_tokens": 1, "activation_checkpointing": True})
    ]
    assert 1 < runs[0].metrics[0]["completion_tokens"] < 6
    assert_same_weights(runs[0].weights, runs[1].weights, atol=1e-6)
    for name in ("loss", "kl", "entropy", "grad_norm"):
        assert runs[0].metrics[1][name] == pytest.approx(runs[1].metrics[1][name], abs=1e-5)


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_the_update_equals_a_policy_gradient_computed_independently(rig, tiny, name, monkeypatch):
    batches, update = [], Learner.forward_backward

    def spy(learner, batch, *more, **options):
        batches.append(batch)
        update(learner, batch, *more, **options)

    monkeypatch.setattr(Learner, "forward_backward", spy)
    run = rig.prepare(
        tiny(),
        algorithm=rl(name, temperature=0.7, stop=["e"], beta=0.0),
        lora=None,
        data=NO_SPLIT,
        training=ONE_STEP | {"optimizer": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0},
    ).train()
    [batch], model = batches, AutoModelForCausalLM.from_pretrained(tiny())
    total, tokens = 0, (batch["labels"] != -100).sum()
    for row in range(16):
        group = batch["reward"].view(4, 4)[row // 4]
        advantage = batch["reward"][row] - group.mean()
        weight = advantage / (group.std() + 1e-4) / tokens if name == "grpo" else advantage / 12
        log_probs = (model(batch["input_ids"][row, None]).logits[0, :-1] / 0.7).log_softmax(-1)
        labels = batch["labels"][row, 1:]
        total += weight * log_probs[labels != -100].gather(1, labels[labels != -100, None]).sum()
    total.backward()
    expected = {key: (p + 0.1 * p.grad).detach() for key, p in model.named_parameters()}
    torch.testing.assert_close(tensors(run.weights), expected, rtol=0, atol=1e-6)
    assert max(p.grad.abs().max() for p in model.parameters()) > 1e-3


@pytest.mark.parametrize("name", ALGORITHMS)
def test_only_the_spec_sets_sampling_and_the_first_ratio_is_one(rig, tiny, name, monkeypatch):
    opinionated = make_model(rig.folder / "opinionated", "gpt2")
    config = GenerationConfig.from_pretrained(opinionated)
    config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=9.0)
    config.save_pretrained(opinionated)
    batches = batches_of(name, monkeypatch)
    spec = {"algorithm": rl(name, temperature=0.7, update_epochs=2), "training": ONE_STEP}
    runs = [rig.prepare(model, **spec).train() for model in (opinionated, tiny("gpt2"))]
    assert runs[0].samples == runs[1].samples
    first, second = batches[:2]
    torch.testing.assert_close(first["log_probs"], first["sampled"], rtol=0, atol=1e-4)
    as_old = (lambda t: t.sum(1)) if name == "rloo" else (lambda t: t)
    assert torch.equal(as_old(first["log_probs"]), first["old"])
    assert not torch.allclose(as_old(second["log_probs"]), second["old"], atol=1e-3)


def script(monkeypatch, tokenizer, replies):
    """Make the sampler draw these replies, row by row, with their true probabilities."""
    from core.engine import sampler

    def sample(model, prompts, seeds, *rest, images, **options):
        assert not any(images)
        completions = []
        for row, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
            pieces = replies[row % len(replies)]
            ids = iter(
                i for piece in pieces for i in tokenizer.encode(piece, add_special_tokens=False)
            )
            monkeypatch.setattr(sampler, "draw", lambda *_, ids=ids: torch.tensor([next(ids)]))
            completions += sampler.sample(model, [prompt], [seed], *rest, **options)
        return completions

    monkeypatch.setattr("core.learner.learner.sample", sample)


def test_graders_see_the_answer_alone_and_every_sampled_id_is_trained(rig, tiny, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    replies = [
        ["<think>cat</think>", "b", "l", "u", "e", "<|end|>"],  # not how "blue" is tokenised
        ["<think>blue</think>cat", "</s>"],
        ["<think>", *["blue"] * 40],
        ["<|end|>"],
    ]
    script(monkeypatch, tokenizer, replies)
    batches = batches_of("ppo", monkeypatch)
    graders = [{"type": "contains", "reference": "blue"}]
    algorithm = rl("ppo", graders, max_new_tokens=30, update_epochs=1, whiten_advantages=False)
    training = {"max_steps": 1, "batch_size": 1}
    rig.prepare(tiny(), algorithm=algorithm, data=NO_SPLIT, training=training).train()
    [batch] = batches
    rows = batch["row"].argsort()
    assert batch["reward"][rows].tolist() == [1, 0, 0, 0]
    assert batch["finished"][rows].tolist() == [True, True, False, True]
    for row, pieces, score in zip(rows, replies, [1, 0, -1, 0], strict=True):
        ids = [i for piece in pieces for i in tokenizer.encode(piece, add_special_tokens=False)][
            :30
        ]
        trained = batch["labels"][row] != -100
        assert batch["labels"][row][trained].tolist() == ids
        # Values and KL start at 0, so the score at the last real token is all that there is.
        expected = [score * 0.95 ** (len(ids) - 1 - at) for at in range(len(ids))]
        assert batch["advantages"][row][trained].tolist() == pytest.approx(expected, abs=1e-6)


def test_a_stop_text_ends_an_answer_with_no_penalty(rig, tiny, monkeypatch):
    script(monkeypatch, AutoTokenizer.from_pretrained(tiny()), [["red", " bird"], ["cat"] * 9])
    batches = batches_of("ppo", monkeypatch)
    run = rig.prepare(tiny(), algorithm=rl("ppo", stop=["d bi"]), training=ONE_STEP).train()
    assert run.metrics[0]["finished_share"] == 0.5
    assert {sample.completion for sample in run.samples} == {"red bi", "catcatcatcat"}
    assert torch.equal(batches[0]["returns"].sum(dim=1) > 0, batches[0]["finished"])


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_run_in_which_no_group_ever_varies_is_no_success(rig, tiny, name, monkeypatch):
    algorithm = rl(name, [{"type": "length", "min": 1, "weight": 0.1}], beta=0.1)
    algorithm["stop"] = ["e"]  # some answers finish, and PPO's penalty is no grader's doing
    batches = batches_of(name, monkeypatch)
    run = rig.prepare(tiny(), algorithm=algorithm, training={"max_steps": 2, "weight_decay": 0.5})
    with pytest.raises(TuneryError, match="In 2 steps the graders never told") as failure:
        run.train()
    assert failure.value.code == "nothing_trained"
    assert [step["flat_group_share"] for step in run.metrics] == [1, 1]
    assert name == "ppo" or not batches[0]["advantages"].any()

    monkeypatch.setattr(online, "MAX_STEPS_WITHOUT_SIGNAL", 3)
    with pytest.raises(TuneryError, match="In 3 steps"):
        rig.prepare(tiny(), algorithm=algorithm, training={"max_steps": 1000}).train()


def test_graders_are_weighted_and_read_the_rows_other_columns(rig, tiny):
    rows = [{"prompt": row["prompt"], "bonus": n} for n, row in enumerate(echo_rows(8))]
    graders = [plug_in(rig, "return answer.columns['bonus']") | {"weight": -2}, LETTER]
    run = rig.prepare(tiny(), rows, algorithm=rl("grpo", graders, group_size=8), data=NO_SPLIT)
    assert [(row.line, row.scores["mine"]) for row in run.plan.grader_preview] == [
        (n + 1, n) for n in range(5)
    ]
    bonus = {row["prompt"]: row["bonus"] for row in rows}
    for sample in run.train().samples:
        assert sample.reward == -2 * bonus[sample.prompt] + sample.scores["regex"]


def test_a_grader_that_raises_fails_the_plan_or_else_the_job_by_name(rig, tiny):
    with pytest.raises(TuneryError, match="grader 'mine' failed on line 1.*ZeroDivision"):
        rig.plan(tiny(), algorithm=rl("grpo", [plug_in(rig, "return 1 / 0")]))
    only_on_samples = plug_in(rig, "return 1 / answer.text.startswith('blue bird')")
    run = rig.prepare(tiny(), algorithm=rl("grpo", [only_on_samples]))
    with pytest.raises(TuneryError, match="grader 'mine' failed on line") as failure:
        run.train()
    assert (failure.value.code, failure.value.param) == ("grader_failed", "algorithm.graders.0")


def test_the_value_head_learns_and_stays_out_of_the_exports(rig, tiny):
    always = {"type": "length", "unit": "characters", "min": 1}
    algorithm = rl("ppo", [always, LETTER | {"weight": 0.01}], missing_terminator_penalty=0.0)
    run = rig.run(tiny(), algorithm=algorithm, lora=None, training={"max_steps": 12})
    assert run.metrics[-1]["value_loss"] < 0.2 * run.metrics[0]["value_loss"]
    assert tensors(run.artifact("merged")).keys() == tensors(tiny()).keys()
    manifest = json.loads((run.artifact("merged") / "manifest.json").read_text())
    assert not [name for name in manifest["files"] if name.endswith(".pt")]
    assert all(math.isfinite(step["policy_loss"]) for step in run.metrics)
