"""Two CPU processes on gloo, against one."""

import random

import pytest
import torch

from core.engine.batches import collate, deal
from core.errors import TuneryError
from core.protocol.tasks import Note
from core.spec.hardware import Device
from core.training.setup import gathered_dtype
from core.workspace.job import Job
from tests.support.ranks import train_on_ranks
from tests.support.rig import assert_same_weights, further, tensors
from tests.support.tiny import make_model, pair_rows

pytestmark = [pytest.mark.further, pytest.mark.xdist_group("ranks")]
RL = {"graders": ["similarity"], "group_size": 2, "max_new_tokens": 5, "stop": ["e"], "beta": 0.1}
# Nine rows train in batches of four, so one step has fewer rows than there are ranks.
ROWS, DATA = pair_rows(12), {"eval_fraction": 0.25}
TRAINING = {"optimizer": "sgd", "learning_rate": 0.05, "micro_batch_tokens": 45, "eval_every": 2}


@pytest.fixture
def rig(rig):
    rig.count = 2
    return rig


@pytest.mark.parametrize(
    "strategy, family, settings",
    [
        ("data_parallel", "llama", {"quantization": "nf4"}),
        further("data_parallel", "qwen", {"algorithm": "kto", "lora": None}),
        further("data_parallel", "gpt2", {"algorithm": RL | {"name": "grpo"}}),
        ("sharded", "qwen", {"lora": None}),
        further("sharded", "llama", {"algorithm": "dpo", "chat_template": "chatml"}),
        further("sharded", "llama", {"algorithm": "reward"}),
        further("sharded", "mistral", {"algorithm": RL | {"name": "ppo"}, "lora": None}),
    ],
    ids=str,
)
def test_two_ranks_train_and_export_what_one_does(rig, tiny, strategy, family, settings):
    spec = settings | {"data": DATA, "training": TRAINING}
    alone = rig.run(tiny(family), ROWS, **spec)
    run = rig.prepare(tiny(family), ROWS, resources={"devices": 2, "strategy": strategy}, **spec)
    train_on_ranks(run).export().check()
    assert run.plan.device.count == 2
    for ours, theirs in zip(run.metrics, alone.metrics, strict=True):
        for name in theirs.keys() - {"tokens_per_second", "device_memory_bytes"}:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5), name
    assert_same_weights(run.artifact("merged"), alone.artifact("merged"), atol=1e-5)
    assert [sample.completion for sample in run.samples] == [s.completion for s in alone.samples]
    if strategy == "sharded":
        [note] = [u for u in run.updates if isinstance(u, Note) and u.type == "sharded"]
        whole = run.plan.trainable_parameters * bool(run.plan.lora)
        share = (run.plan.parameters / 2 + whole) / (run.plan.parameters + whole)
        assert note.data["shares"] == pytest.approx([share, share], abs=0.01)


@pytest.mark.parametrize(
    "strategy, lora", [further("data_parallel", {"dropout": 0.1}), ("sharded", None)]
)
def test_two_ranks_stop_together_and_resume_to_the_same_weights(rig, tiny, strategy, lora):
    spec = {
        "lora": lora,
        "data": DATA,
        "resources": {"devices": 2, "strategy": strategy},
        "training": {"max_steps": 16, "activation_checkpointing": True},
    }
    whole = train_on_ranks(rig.prepare(tiny("qwen"), ROWS, **spec))
    stopped = train_on_ranks(rig.prepare(tiny("qwen"), ROWS, **spec), stop_after=2)
    assert stopped.weights is None and len(stopped.checkpoints) == 1
    assert_same_weights(train_on_ranks(stopped.resumed()).weights, whole.weights)


def test_sharded_weights_are_gathered_in_16_bits_and_kept_in_32(rig, tiny):
    spec = {"lora": None, "dtype": "bfloat16", "data": DATA, "training": TRAINING}
    alone = rig.prepare(tiny(), ROWS, **spec).train()
    run = rig.prepare(tiny(), ROWS, resources={"devices": 2, "strategy": "sharded"}, **spec)
    train_on_ranks(run).export().check()
    assert gathered_dtype(Job(run.task)) == torch.bfloat16
    assert {tensor.dtype for tensor in tensors(run.weights).values()} == {torch.float32}
    losses = [[step["loss"] for step in each.metrics] for each in (run, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def test_a_fault_on_one_rank_fails_the_job_with_its_cause(rig, tiny):
    source = "def grade(answer):\n    return 1 / (answer.line != 9)\n"
    (rig.folder / "mine.py").write_text(source)
    algorithm = RL | {"name": "grpo", "graders": [{"type": "python", "plugin": "mine"}]}
    run = rig.prepare(tiny(), ROWS, algorithm=algorithm, resources={"devices": 2})
    with pytest.raises(TuneryError, match="grader 'mine' failed on line 9"):
        train_on_ranks(run)


def test_auto_shards_or_spreads_only_a_model_too_large_for_one_card(rig, tiny):
    folder = make_model(rig.folder / "large")
    config = (
        (folder / "config.json").read_text().replace('"hidden_size": 64', '"hidden_size": 4096')
    )
    config = config.replace('_size": 128', '_size": 65536').replace('layers": 2', 'layers": 16')
    (folder / "config.json").write_text(config)  # a plan reads no weights

    def strategy(gib, count, **spec):
        card = Device(id="", kind="cuda", name="G", memory_bytes=gib * 2**30, capability=8.0)
        rig.device, rig.count = card.model_copy(update={"fast_bfloat16": True}), count
        return rig.plan(folder, resources={"devices": count}, **spec).spec.resources.strategy

    assert strategy(40, 4) == "data_parallel"
    assert strategy(16, 4) == "sharded"
    assert strategy(7, 4, quantization="nf4") == "layers"
    with pytest.raises(TuneryError, match="The job needs about"):
        strategy(16, 1)
    rig.device, rig.count = rig.device.model_copy(update={"host_memory_bytes": 2**34}), 4
    with pytest.raises(TuneryError, match="Sharding needs 2.* GiB of the box's own memory"):
        rig.plan(folder, resources={"devices": 4})


@pytest.mark.parametrize(
    "resources, spec, words",
    [
        ({"devices": 3}, {}, "No live worker has 3 devices; the most is 2"),
        ({"strategy": "sharded"}, {}, "needs several devices"),
        ({"devices": 2, "strategy": "layers"}, {}, "needs GPUs"),
        ({"devices": 2, "strategy": "sharded"}, {"quantization": "nf4"}, "quantised weights"),
    ],
)
def test_what_the_devices_cannot_do_is_refused(rig, tiny, resources, spec, words):
    with pytest.raises(TuneryError, match=words):
        rig.plan(tiny(), resources=resources, **spec)


@pytest.mark.parametrize("together", [1, 2])
def test_every_rank_gets_about_as_many_tokens(together):
    lengths = random.Random(0).choices(range(20, 400), k=32)
    rows = [{"input_ids": [[1] * n], "trained": [[True] * n]} for n in lengths]
    shares = deal(collate(rows, 0), 4, 10**6, together)
    tokens = [sum(int(some["attention_mask"].sum()) for some in share) for share in shares]
    assert sum(tokens) == sum(lengths) and max(tokens) < 1.1 * min(tokens)
