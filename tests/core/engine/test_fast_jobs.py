"""Whole jobs: the fast path against the stock one, and what it leaves uncomputed."""

from functools import partial

import pytest
import torch
import transformers

from core.data.token_file import read_tokens
from core.engine import attention, choice
from core.engine.support import why_not_served
from core.errors import TuneryError
from core.learner import ReferencePolicy
from core.protocol.tasks import Note
from core.sizing.fitting import HEADROOM
from core.spec.hardware import Device
from tests.support.rig import assert_same_weights, further
from tests.support.tiny import FAMILIES, SIZES, echo_rows, make_model, pair_rows

SGD = {"optimizer": "sgd", "learning_rate": 0.05, "max_steps": 2}
RL = {"graders": ["similarity"], "group_size": 4, "max_new_tokens": 4, "beta": 0.0}
ALL_ROWS = {"eval_fraction": 0}


def notices(run):
    return [u.message for u in run.updates if isinstance(u, Note) and u.type == "fast_path"]


@pytest.fixture
def passes(monkeypatch):
    """For each pass of the backbone: whether it has gradients, and how many tokens it takes."""
    found, forward = [], torch.nn.Embedding.forward

    def counting(module, ids):
        found.append((torch.is_grad_enabled(), ids.numel()))
        return forward(module, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", counting)
    return found


@pytest.mark.parametrize(
    "family, algorithm",
    [
        ("moe", "sft"),
        ("gemma", "dpo"),
        further("llama", "kto"),
        further("qwen", "reward"),
        ("llama", RL | {"name": "grpo", "graders": [{"type": "regex", "pattern": "[aeo]"}]}),
        further("phi3", RL | {"name": "rloo", "beta": 0.1}),
        ("mistral", RL | {"name": "ppo", "beta": 0.1}),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else value,
)
@pytest.mark.further
def test_every_algorithm_ends_with_the_stock_paths_weights(rig, tiny, family, algorithm):
    fast, stock = (
        rig.prepare(tiny(family), pair_rows(), algorithm=algorithm, training=SGD | path).train()
        for path in ({}, {"fast_path": False})
    )
    assert fast.plan.spec.training.fast_path and not notices(fast)
    assert_same_weights(fast.weights, stock.weights, atol=2e-6)
    for ours, theirs in zip(fast.metrics, stock.metrics, strict=True):
        for name in ours.keys() - {"tokens_per_second", "device_memory_bytes", "sampler_gap"}:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5), name


def test_a_system_prompt_runs_once_a_batch_and_a_pairs_prompt_once(rig, tiny, passes):
    data = ALL_ROWS | {"system_prompt": "dog runs " * 150}
    training = {"max_steps": 1, "batch_size": 6}
    run = rig.prepare(tiny(), pair_rows(6), algorithm="dpo", data=data, training=training).train()
    examples = read_tokens(run.task.prepared)["train"]["input_ids"]
    prefixes = {tuple(ids[:end]) for pair in examples for ids in pair for end in range(1, len(ids))}
    assert [tokens for learns, tokens in passes if learns][-1] == len(prefixes)
    assert run.metrics[0]["tokens"] > 8 * len(prefixes)


def test_answers_with_no_advantage_do_not_run(rig, tiny, passes):
    grader = {"type": "regex", "pattern": "{wanted}"}
    rows = [row | {"wanted": "never"} for row in echo_rows(4)]
    algorithm = RL | {"name": "grpo", "graders": [grader]}
    run = rig.prepare(tiny(), rows, algorithm=algorithm, data=ALL_ROWS, training={"max_steps": 1})
    with pytest.raises(TuneryError, match="nothing to learn"):
        run.train()
    assert [tokens for learns, tokens in passes if learns][-1] < run.plan.lengths.max + 4
    assert run.metrics[0]["loss"] == 0 and run.metrics[0]["entropy"] > 1


@pytest.mark.parametrize("algorithm", ["dpo", {"name": "kto", "loss_type": "apo_zero_unpaired"}])
def test_the_reference_runs_in_the_first_epoch_only_even_across_a_resume(
    rig, tiny, algorithm, monkeypatch
):
    rows, reference = [], ReferencePolicy.log_probs

    def counting(policy, batch):
        rows.append(len(batch["input_ids"]))
        return reference(policy, batch)

    monkeypatch.setattr(ReferencePolicy, "log_probs", counting)
    spec = {"algorithm": algorithm, "data": ALL_ROWS, "training": {"max_steps": 7}}
    rig.prepare(tiny(), pair_rows(6), **spec).train(stop_after=4).resumed().train()
    assert sum(rows) == 12


def test_an_unknown_recurrent_layer_takes_the_stock_path_and_its_plan_says_so(rig, monkeypatch):
    sizes = SIZES | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    monkeypatch.setitem(FAMILIES, "jamba", (transformers.JambaConfig, sizes))
    run = rig.prepare(make_model(rig.folder / "jamba", "jamba"))
    assert not run.plan.spec.training.fast_path
    assert any("unknown kind (JambaMambaMixer)" in warning for warning in run.plan.warnings)
    assert not notices(run.train())

    run.plan.spec.training.fast_path = True
    monkeypatch.setattr(choice, "why_not_served", lambda *_: None)  # as if it had been missed
    again = run.resumed()
    again.task.checkpoints.clear()
    [notice] = notices(again.train())
    assert "probe" in notice and "runs the stock path" in notice
    assert_same_weights(run.weights, again.weights)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    "family, settings, reason",
    [
        ("xlstm", {}, "place in the row"),
        ("bart", {}, "place in the row"),
        ("roberta", {"is_decoder": True}, "place in the row"),
        ("llama4_text", {}, "place in the row"),
        ("mamba", {}, "recurrent"),
        ("bloom", {}, "attention interface"),
        (
            "phi3",
            SIZES | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32},
            "past 32",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_probe_might_miss_is_found_in_the_skeleton(family, settings, reason):
    config = transformers.AutoConfig.for_model(family, **settings | {"pad_token_id": 1})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert reason in why_not_served(model, 33)
    assert (why_not_served(model, 32) is None) == (family == "phi3")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reward_model_passes_the_probe_though_its_rows_hold_the_pad_token(rig, tiny, dtype):
    spec = {"algorithm": "reward", "special_tokens": {"pad": "<|user|>"}, "dtype": dtype}
    rows = [row | {"prompt": "<|user|>" * 30 + row["prompt"]} for row in pair_rows(8)]
    assert not notices(rig.prepare(tiny(), rows, **spec).train())


@pytest.mark.parametrize("fault", ["outputs", "gradients"])
def test_the_probe_catches_a_fast_path_that_is_wrong(rig, tiny, monkeypatch, fault):
    def faulty(kernel, *inputs, **settings):
        found = kernel(*inputs, **settings)
        return found.roll(1, dims=1) if fault == "outputs" else (found + found.detach()) / 2

    for owner, name in ((attention, "_in_blocks"), (attention.short_attention, "attend")):
        monkeypatch.setattr(owner, name, partial(faulty, getattr(owner, name)))
    run, stock = (
        rig.prepare(tiny(), training={"micro_batch_tokens": 500, "fast_path": is_fast}).train()
        for is_fast in (True, False)
    )
    [notice] = notices(run)
    assert "differ from the stock path's" in notice
    assert_same_weights(run.weights, stock.weights)


def test_activations_are_offloaded_only_where_checkpointing_is_not_enough(rig, tiny):
    with pytest.raises(TuneryError, match="no other memory"):
        rig.plan(tiny(), training={"activation_offloading": True})
    deep = make_model(rig.folder / "deep", num_hidden_layers=24)
    rows = [{"prompt": "Say", "completion": "cat " * 900}]

    def plan(memory, **training):
        rig.device = Device(id="0", kind="cuda", name="GPU", memory_bytes=memory, capability=8.0)
        return rig.plan(deep, rows, training=training)

    assert plan(2**34).spec.training.activation_offloading is False
    needed = plan(2**34, activation_checkpointing=True).memory_bytes
    assert plan(int(needed / HEADROOM) + 1).spec.training.activation_offloading is False
    tight = plan(needed - 1).spec.training
    assert tight.activation_offloading is True and tight.activation_checkpointing is True
    with pytest.raises(TuneryError, match="needs about"):
        plan(needed - 1, activation_offloading=False)
