"""A job saves its last whole step when grading fails, and then resumes as if it had not."""

import itertools

import pytest

from core.errors import TuneryError
from core.protocol.grading import UNMEASURED
from core.protocol.tasks import HeldOutMeasured
from tests.support.client_side import connect, serving
from tests.support.ranks import train_on_ranks
from tests.support.rig import Run, assert_same_weights
from tests.support.tiny import echo_rows

pytestmark = pytest.mark.further
ROWS = echo_rows(20)
MINE = {"type": "client", "name": "mine", "retries": 0}
RL = {"name": "grpo", "group_size": 2, "max_new_tokens": 4, "graders": [MINE]}


def score(answer):
    return len(answer.text) % 7


def failing_at(call):
    calls = itertools.count(1)
    return lambda answer: score(answer) / (next(calls) != call)


def train(run, function=score, how=Run.train):
    with serving(run.task.attempt_folder, "mine", function):
        return how(run)


def curve(*runs):
    points = (u for run in runs for u in run.updates if isinstance(u, HeldOutMeasured))
    return [(point.step, point.metrics) for point in points]


def prepare(rig, tiny, **spec):
    training = {"max_steps": 6, "eval_every": 2, "keep_best": {}} | spec.pop("training", {})
    data = {"eval": rig.file(ROWS[16:])}
    return rig.prepare(tiny(), ROWS[:16], data=data, training=training, **spec)


def test_a_failure_in_a_step_or_in_a_measure_loses_nothing(rig, tiny):
    """A step makes 8 calls, and a held-out measure 4."""
    algorithm = RL | {"update_epochs": 2}
    calm = train(prepare(rig, tiny, algorithm=algorithm))
    for call, step, is_measured in ((4 + 16 + 4 + 8 + 3, 3, True), (4 + 16 + 2, 2, False)):
        run = prepare(rig, tiny, algorithm=algorithm)
        with pytest.raises(TuneryError, match="'mine' failed .* ZeroDivisionError"):
            train(run, failing_at(call))
        assert run.checkpoints[-1].name == f"checkpoint-{step}"
        assert (run.checkpoints[-1] / UNMEASURED).exists() != is_measured
        resumed = train(run.resumed())
        assert len(run.metrics) + len(resumed.metrics) == 6
        assert curve(run, resumed) == curve(calm)
        assert resumed.weights.name == calm.weights.name
        assert_same_weights(resumed.checkpoints[-1], calm.checkpoints[-1])


def test_a_job_that_keeps_its_best_grade_saves_when_its_client_has_gone(rig, tiny):
    spec = {"evaluation": {"graders": [MINE], "max_new_tokens": 4}}
    spec["training"] = {"max_steps": 2, "keep_best": {"metric": "grade"}}
    calm, run = train(prepare(rig, tiny, **spec)), prepare(rig, tiny, **spec)

    class Leaving(list):
        def append(self, update):
            super().append(update)
            if isinstance(update, HeldOutMeasured):
                connect(run.task.attempt_folder, "grader/mine")

    run.updates = Leaving()
    with pytest.raises(TuneryError) as caught:
        train(run)
    assert caught.value.code == "client_gone"
    resumed = train(run.resumed())  # it has no step left, but the last one's measure
    assert resumed.metrics == [] and curve(run, resumed) == curve(calm)
    assert_same_weights(resumed.weights, calm.weights)


@pytest.mark.parametrize("strategy", ["data_parallel", "sharded"])
def test_all_ranks_save_when_the_grader_fails_on_one(rig, tiny, strategy):
    rig.count = 2
    spec = {"algorithm": RL, "resources": {"devices": 2, "strategy": strategy}}
    spec["training"] = {"max_steps": 2, "keep_best": None}
    calm, run = train(prepare(rig, tiny, **spec), how=train_on_ranks), prepare(rig, tiny, **spec)
    with pytest.raises(TuneryError, match="'mine' failed .* ZeroDivisionError"):
        train(run, failing_at(4 + 8 + 3), train_on_ranks)
    assert [folder.name for folder in run.checkpoints] == ["checkpoint-1"]
    assert_same_weights(train(run.resumed(), how=train_on_ranks).weights, calm.weights)
