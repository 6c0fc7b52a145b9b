"""A diffusion job's report, and `evaluate` jobs on diffusion models."""

import pytest
from transformers import AutoModelForMaskedLM, AutoTokenizer

from core.errors import TuneryError
from core.models.unmasking import Unmasking, unmask
from core.protocol.tasks import HeldOutMeasured
from tests.support.rig import Rig
from tests.support.tiny import echo_rows

ALGORITHM = {"name": "diffusion", "reply_length": 6, "sampler": {"steps": 3}}
HELD_OUT = echo_rows(52)[40:]


@pytest.fixture(scope="module")
def shop(tmp_path_factory, model_root):
    return Rig(tmp_path_factory.mktemp("masked-report"), [model_root])


@pytest.fixture(scope="module")
def run(shop, base):
    training = {"max_steps": 40, "learning_rate": 1e-2, "eval_every": 20}
    graded = {"graders": [{"type": "regex", "pattern": "blue bird"}], "shown": 12}
    data = {"eval": shop.file(HELD_OUT)}
    spec = {"algorithm": ALGORITHM, "training": training, "evaluation": graded, "data": data}
    return shop.prepare(base("modernbert"), lora=None, **spec).train().evaluate().export().check()


def test_the_report_grades_and_shows_what_the_exports_sampler_writes(run):
    report, folder = run.report, run.artifact("merged")
    assert (report.held_out.verdict, report.decided_by, report.error) == ("better", "grade", None)
    assert run.plan.spec.evaluation.max_new_tokens == 6 and len(report.answers) == 12
    model = AutoModelForMaskedLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for pair in report.answers:
        asked = [{"role": "user", "content": pair.prompt}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        [reply] = unmask(model, [prompt], Unmasking.load(folder))
        assert pair.after.text == tokenizer.decode(reply, skip_special_tokens=True)
        assert pair.after.text != pair.before.text
        assert pair.after.scores["grade"] == ("blue bird" in pair.after.text)


def test_an_evaluate_job_repeats_the_held_out_loss_of_training(shop, run, base):
    curve = {u.step: u.loss for u in run.updates if isinstance(u, HeldOutMeasured)}
    again = shop.evaluate(run.artifact("merged"), HELD_OUT, baseline=base("modernbert"))
    assert again.plan.diffusion == run.plan.diffusion
    for found in (run.report.held_out, again.report.held_out):
        assert (found.before, found.after) == pytest.approx((curve[0], curve[40]), rel=1e-4)


def test_a_published_model_is_measured_under_masks_and_never_against_a_causal_one(shop, run, base):
    few = {"evaluation": {"answers": 2, "max_new_tokens": 3, "general_text": False}}
    report = shop.evaluate(base("dream"), HELD_OUT, baseline=base("llada"), **few).report
    assert report.held_out.rows == 12 and len(report.answers) == 2
    with pytest.raises(TuneryError, match="is no diffusion model"):
        shop.evaluate(run.artifact("merged"), HELD_OUT, baseline=base("llama"))
