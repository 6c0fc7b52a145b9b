import pytest
from transformers import AutoModelForCausalLM

from core.models.provenance import Provenance
from core.protocol.tasks import CheckpointSaved, HeldOutMeasured
from core.spec.evaluation import KeepBest
from core.training.best import BestCheckpoint
from tests.support.ranks import train_on_ranks
from tests.support.rig import Rig, assert_same_weights, further, tensors
from tests.support.tiny import echo_rows

TRAIN = [row | {"completion": "blue bird"} for row in echo_rows(16)]
HELD_OUT = [row | {"completion": "red cat sleeps today green dog runs"} for row in echo_rows(8)]
TRAINING = {"max_steps": 40, "learning_rate": 1e-2, "schedule": "constant", "eval_every": 2}
# No later measure can gain this much, whatever the arithmetic.
RULE = {"patience": 3, "min_delta": 100.0}


def prepare(rig, model, **spec):
    training = TRAINING | {"keep_best": RULE, "checkpoint_every": 5}
    return rig.prepare(model, TRAIN, data={"eval": rig.file(HELD_OUT)}, training=training, **spec)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, model_root, tiny):
    rig = Rig(tmp_path_factory.mktemp("best"), [model_root])
    return prepare(rig, tiny(), evaluation={"answers": 0}).train().export().evaluate().check()


def saved(run):
    kept = (update for update in run.updates if isinstance(update, CheckpointSaved))
    return [(update.step, update.best_step, update.ends_early) for update in kept]


@pytest.mark.parametrize(
    ("metric", "rule", "values", "best", "last"),
    [
        ("loss", {"patience": 2}, [3, 2, 2, 1, 1.5, 1.2, 0], 4, 6),
        ("loss", {"patience": 2, "min_delta": 0.5}, [3, 2.6, 2.4, 2.3, 2.2, 0], 3, 5),
        ("loss", {}, [None, 2, None, 3], 2, 4),
        ("accuracy", {"patience": 1}, [0.5, 0.7, 0.7, 1], 2, 3),
    ],
)
def test_the_best_is_followed_until_patience_runs_out(metric, rule, values, best, last):
    standing = BestCheckpoint()
    for step, value in enumerate(values, 1):
        measured = HeldOutMeasured(step=step, loss=value, metrics={"eval_accuracy": value})
        standing.consider(measured, metric, KeepBest(**rule), lower_is_better=metric == "loss")
        if standing.is_final:
            break
    assert (standing.step, step) == (best, last)


def test_the_best_score_of_a_penalty_is_its_lowest(rig, tiny, monkeypatch):
    scores = iter([0.5, 0.5, 0.1, 0.9])

    def curve_point(step, *_):
        return HeldOutMeasured(step=step, loss=None, metrics={"eval_reward/regex": next(scores)})

    monkeypatch.setattr("core.training.loop.curve_point", curve_point)
    graders = ["similarity", {"type": "regex", "pattern": "z", "weight": -1}]
    algorithm = {"name": "grpo", "graders": graders, "group_size": 4, "max_new_tokens": 4}
    training = {"max_steps": 3, "eval_every": 1, "keep_best": {"metric": "reward/regex"}}
    run = rig.prepare(tiny(), algorithm=algorithm, training=training).train()
    assert run.weights.name == "checkpoint-2"


def test_training_stops_early_and_the_best_checkpoint_is_the_result(whole):
    assert saved(whole) == [(2, 2, False), (5, 2, False), (8, 2, True)]
    assert_same_weights(whole.artifact("adapter"), whole.checkpoints[0])
    curve = {u.step: u.loss for u in whole.updates if isinstance(u, HeldOutMeasured)}
    assert whole.report.held_out.after == pytest.approx(curve[2], abs=1e-4) != curve[8]
    assert all(check.conclusive and check.kl_export < 1e-8 for check in whole.report.checks)
    assert Provenance.read(whole.artifact("merged")).step == 2
    assert "best checkpoint, of step 2 |" in (whole.artifact("merged") / "README.md").read_text()
    assert not {"best.json", "evidence.pt"} & {p.name for p in whole.artifact("adapter").iterdir()}


@pytest.mark.parametrize("stop_after", [4, further(2), further(7)])
def test_a_resumed_job_stops_at_the_same_step_with_the_same_best(rig, tiny, whole, stop_after):
    stopped = prepare(rig, tiny()).train(stop_after)
    resumed = stopped.resumed().train()
    assert stopped.weights is None and saved(resumed)[-1] == (8, 2, True)
    assert resumed.weights == stopped.checkpoints[0]
    assert_same_weights(resumed.checkpoints[-1], whole.checkpoints[-1])


def test_after_its_early_stop_a_job_trains_no_further_unless_its_best_is_lost(rig, tiny, whole):
    first = prepare(rig, tiny()).train()
    second = first.resumed().train()
    assert (second.metrics, second.weights) == ([], first.weights)
    (first.weights / "adapter_model.safetensors").write_bytes(b"torn")
    third = second.resumed()
    third.task.checkpoints = first.checkpoints[::-1]
    assert saved(third.train()) == saved(whole)
    assert_same_weights(third.weights, whole.weights)


@pytest.mark.parametrize(
    ("strategy", "lora"), [further("data_parallel", {}), further("sharded", None)]
)
def test_two_ranks_agree_on_the_best_and_stop_together(rig, tiny, whole, strategy, lora):
    rig.count = 2
    run = prepare(rig, tiny(), lora=lora, resources={"devices": 2, "strategy": strategy})
    assert saved(train_on_ranks(run)) == saved(whole) and run.weights == run.checkpoints[0]
    assert all(check.kl_export < 1e-8 for check in run.export().check().report.checks)


def test_a_checkpoint_of_all_weights_is_exported_later_without_its_training_state(rig, tiny):
    job = rig.prepare(tiny(), lora=None, training={"checkpoint_every": 2}).train()
    run = rig.run("ckpt-2", parent=job.checkpoint(2), algorithm="merge", export_dtype="bfloat16")
    [check], folder = run.report.checks, run.artifact("merged")
    assert check.conclusive and not list(folder.glob("*.pt*"))
    exported = AutoModelForCausalLM.from_pretrained(folder).lm_head.weight
    assert exported.equal(tensors(job.checkpoints[0])["lm_head.weight"].bfloat16())
