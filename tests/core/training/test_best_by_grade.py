import pytest

from core.errors import TuneryError
from core.protocol.tasks import HeldOutMeasured, TrialOrders
from core.spec.sweep import SweepSpec
from tests.support.ranks import train_on_ranks
from tests.support.rig import Rig, assert_same_weights, further
from tests.support.tiny import echo_rows

ROWS = [row | {"completion": "blue bird"} for row in echo_rows(25)]
TRAINING = {"max_steps": 12, "learning_rate": 1e-2, "schedule": "constant", "eval_every": 4}
PENALTY = {"type": "regex", "pattern": "bird", "weight": -0.1}
GRADED = {"graders": ["similarity", PENALTY], "general_text": False, "temperature": 0.5}


def prepare(rig, model, metric="grade", evaluation=GRADED, **spec):
    training = TRAINING | {"keep_best": metric and {"metric": metric}}
    data = {"eval": rig.file(ROWS[16:])}
    return rig.prepare(
        model, ROWS[:16], data=data, training=training, evaluation=evaluation, **spec
    )


def curve(run, name="grade"):
    points = (update for update in run.updates if isinstance(update, HeldOutMeasured))
    return {point.step: point.metrics[f"eval_{name}"] for point in points}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, model_root, tiny):
    return prepare(Rig(tmp_path_factory.mktemp("graded"), [model_root]), tiny()).train()


def test_the_best_grade_is_kept_and_a_fresh_load_gets_that_grade(whole):
    grades, change = curve(whole), whole.evaluate().report.measures["grade"]
    best = max([4, 8, 12], key=grades.get)
    assert whole.weights.name == f"checkpoint-{best}" and grades[best] > grades[0]
    assert (change.before, change.after) == pytest.approx((grades[0], grades[best]))


@pytest.mark.further
def test_grading_changes_no_weight_and_a_resumed_job_grades_alike(rig, tiny, whole):
    plain = prepare(rig, tiny(), metric=None).train()
    assert_same_weights(plain.weights, whole.checkpoints[-1])
    assert whole.plan.sampled_at_once == 9 and whole.plan.memory_bytes >= plain.plan.memory_bytes
    stopped = prepare(rig, tiny()).train(stop_after=6)
    resumed = stopped.resumed().train()
    assert curve(stopped) | curve(resumed) == curve(whole)
    assert_same_weights(resumed.weights, whole.weights)


def test_a_trial_reports_the_automatic_measure_to_its_sweep(rig, tiny):
    run = prepare(rig, tiny(), "exact_match", {})
    run.task.trial = TrialOrders(pause_at=12, metric="exact_match")
    *_, last = (update for update in run.train().updates if isinstance(update, HeldOutMeasured))
    assert last.for_sweep.value == curve(run, "exact_match")[12] > 0
    assert last.for_sweep.rows == list(range(9))


@pytest.mark.parametrize(("metric", "is_lower"), [("grade", False), ("grade/regex", True)])
def test_a_sweep_ranks_by_the_grade_on_the_same_prompts(metric, is_lower):
    spec = {"model": "m", "data": {"train": "file-1"}, "evaluation": GRADED}
    spec["training"] = {"keep_best": {"metric": metric}}
    sweep = SweepSpec(spec=spec, grid={"training.epochs": [1, 90]})
    assert (sweep.resolved_metric, sweep.lower_is_better) == (metric, is_lower)
    assert {sweep.trial_spec(each, "s").evaluation.answers for each in sweep.combinations()} == {
        100
    }


@pytest.mark.parametrize(
    ("strategy", "lora"), [further("data_parallel", {}), further("sharded", None)]
)
def test_two_ranks_grade_what_one_does(rig, tiny, strategy, lora):
    alone = prepare(rig, tiny(), lora=lora).train()
    rig.count = 2
    run = prepare(rig, tiny(), lora=lora, resources={"devices": 2, "strategy": strategy})
    assert curve(train_on_ranks(run)) == pytest.approx(curve(alone))
    assert run.weights.name == alone.weights.name


@pytest.mark.parametrize(
    ("metric", "evaluation", "message"),
    [
        ("grade", {}, "name evaluation.graders"),
        ("grade/exact", GRADED, "grade/similarity, grade/regex"),
        ("json_equal", {}, "read as labels. Use exact_match"),
        ("exact_match", {"answers": 0}, "must not be 0"),
    ],
)
def test_a_metric_that_cannot_be_measured_is_refused(rig, tiny, metric, evaluation, message):
    with pytest.raises((TuneryError, ValueError), match=message):
        prepare(rig, tiny(), metric, evaluation)
