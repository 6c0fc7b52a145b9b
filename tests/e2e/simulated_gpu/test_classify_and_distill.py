"""A classifier and a teacher on simulated cards."""

import pytest

from tests.support.simulated_cuda.cards import Card
from tests.support.simulated_cuda.process import on_cards
from tests.support.simulated_jobs import warnings
from tests.support.tiny import labelled_rows, make_model

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.further, pytest.mark.xdist_group("cards")]


def all_stages(run):
    return run.train().export().evaluate().check()


def test_a_classifier_trains_and_passes_its_check(rig, tiny):
    algorithm = {"name": "classify", "class_weights": "balanced"}
    job = rig.prepare(tiny(), labelled_rows(30), algorithm=algorithm, training={"eval_every": 2})
    run = on_cards(rig.cards, all_stages, job)
    assert "fast_path" not in warnings(run) and run.report.labels
    assert run.report.checks[0].device == "cuda:0" and run.report.checks[0].kl_start > 0


def test_a_student_on_two_cards_learns_from_a_teacher_on_the_first(rig):
    teacher = make_model(rig.folder / "teacher", seed=1)
    settings = {"algorithm": {"name": "distill", "teacher": str(teacher)}}
    settings["resources"] = {"devices": 2, "strategy": "layers"}
    student = make_model(rig.folder / "deep", num_hidden_layers=4)
    run = rig.use(Card(), Card(uuid="GPU-1")).run(student, **settings)
    assert "fast_path" not in warnings(run) and all(c.calls["varlen_attn"] for c in rig.cards)
    assert run.metrics[0]["loss"] == pytest.approx(run.report.held_out.before, rel=0.3)
