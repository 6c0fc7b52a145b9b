import pytest
import torch
from transformers import AutoModelForCausalLM
from trl.experimental.gkd import GKDTrainer

from core.data.token_file import read_tokens
from core.engine import divergence
from core.engine.batches import collate, trained_mask
from core.engine.divergence import Divergence, States
from core.engine.head import Head
from core.errors import TuneryError
from core.protocol.tasks import HeldOutMeasured, Note
from tests.support.ranks import train_on_ranks
from tests.support.rig import assert_same_weights, batches_of, further, tensors
from tests.support.tiny import MARKERS, echo_rows, make_model, make_tokenizer

ONE_STEP = {"max_steps": 1, "batch_size": 8, "optimizer": "sgd", "max_grad_norm": 0.0}
PROMPTS = [{"prompt": row["prompt"]} for row in echo_rows()]
OWN = {"completions": "student", "max_new_tokens": 6}


@pytest.fixture(scope="module")
def teacher(model_root):
    """It is wider than the students, of another family, and its embedding is padded."""
    sizes = {"hidden_size": 96, "vocab_size": 384}
    return make_model(model_root / "teacher", "qwen", seed=1, **sizes)


def distill(teacher, **settings):
    return {"name": "distill", "teacher": str(teacher), **settings}


def trl_loss(student, teacher, batch, **settings):
    """Returns TRL's loss on both models' whole logits."""
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    own, taught = (model(**inputs).logits[:, :-1] for model in (student, teacher))
    shared, labels = min(own.shape[2], taught.shape[2]), batch["labels"][:, 1:]
    own, taught = own[..., :shared], taught[..., :shared].detach()
    return GKDTrainer.generalized_jsd_loss(own, taught, labels, **settings)


def held_out_losses(run):
    return [each.loss for each in run.updates if isinstance(each, HeldOutMeasured)]


@pytest.mark.parametrize(
    "settings, fast_path, family",
    [
        ({"beta": 0.3, "temperature": 2.0, "sft_weight": 0.5}, True, "llama"),
        further({}, False, "llama"),
        further({"beta": 1.0}, True, "gemma"),
        further(OWN | {"temperature": 0.8}, True, "llama"),
    ],
)
def test_a_step_follows_the_gradient_of_trls_loss(
    rig, tiny, teacher, monkeypatch, settings, fast_path, family
):
    monkeypatch.setitem(divergence.CHUNK_LOGITS, "cpu", 3 * 384)
    micro_batches = batches_of("distill", monkeypatch)
    training = {"learning_rate": 0.1, "micro_batch_tokens": 48, "fast_path": fast_path}
    run = rig.prepare(
        tiny(family),
        echo_rows(8),
        data={"eval_fraction": 0.0},
        algorithm=distill(teacher, **settings),
        lora=None,
        training=ONE_STEP | training,
        evaluation={"general_text": False},
    ).train()
    assert len(micro_batches) > 1 and run.plan.spec.training.fast_path == fast_path
    assert not [each for each in run.updates if isinstance(each, Note) and each.level == "warn"]

    examples = list(read_tokens(run.task.prepared)["train"])
    if "completions" in settings:
        examples = [
            {"input_ids": [ids[real].tolist()], "trained": [trained[real].tolist()]}
            for part in micro_batches
            for ids, trained, real in zip(
                part["input_ids"], trained_mask(part), part["attention_mask"].bool(), strict=True
            )
        ]
    batch = collate(examples, pad_id=1)
    student, frozen = (
        AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        for folder in (tiny(family), teacher)
    )
    beta = settings.get("beta", float("completions" in settings))
    loss = trl_loss(student, frozen, batch, beta=beta, temperature=settings.get("temperature", 1))
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
    loss = loss + settings.get("sft_weight", 0) * student(**inputs).loss
    loss.backward()
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    expected = {name: (p - 0.1 * p.grad).detach() for name, p in student.named_parameters()}
    torch.testing.assert_close(tensors(run.weights), expected, atol=1e-5, rtol=0)


def test_no_logits_are_kept_for_the_backward_pass_and_few_exist_at_once(monkeypatch):
    monkeypatch.setitem(divergence.CHUNK_LOGITS, "cpu", 4 * 500)
    torch.manual_seed(0)
    hidden, made, kept = torch.randn(64, 8, requires_grad=True), [], []
    student = States(hidden, Head(torch.randn(500, 8), None))
    teacher = States(torch.randn(64, 6), Head(torch.randn(500, 6), None))
    linear = divergence.linear
    monkeypatch.setattr(divergence, "linear", lambda x, *r: made.append(len(x)) or linear(x, *r))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        _, found, _ = Divergence(beta=0.5).of_states(student, teacher, torch.zeros(64).long())
    found.sum().backward()
    assert max(made) == 4 and sum(kept) < 500 and hidden.grad.all()


@pytest.mark.further
@pytest.mark.parametrize(
    "settings, spec",
    [({}, {}), ({"quantization": "nf4"}, {"quantization": "nf4"}), (OWN, {})],
    ids=["data", "quantised", "student"],
)
def test_the_student_nears_its_teacher_and_the_report_agrees_with_training(
    rig, tiny, teacher, settings, spec
):
    training = {"max_steps": 20, "batch_size": 8, "learning_rate": 1e-2, "keep_best": {}}
    run = rig.run(
        tiny(),
        PROMPTS if settings is OWN else echo_rows(),
        data={"eval_fraction": 0.3},
        algorithm=distill(teacher, **settings),
        training=training | {"eval_every": 10},
        **spec,
    )
    report, (start, *later) = run.report, held_out_losses(run)
    assert (report.verdict, report.decided_by) == ("better", "loss")
    assert (report.held_out.before, report.held_out.after) == pytest.approx(
        (start, min(later)), abs=1e-3
    )
    assert (report.perplexity is None) == (settings is OWN) and "agreement" in report.measures
    assert "| Teacher | " in (run.artifact("merged") / "README.md").read_text()
    if not settings:
        models = [
            AutoModelForCausalLM.from_pretrained(f) for f in (run.artifact("merged"), teacher)
        ]
        batches = [collate([each], 1) for each in read_tokens(run.task.prepared)["eval"]]
        kl = torch.stack([trl_loss(*models, batch, beta=0) for batch in batches]).mean()
        assert report.held_out.after == pytest.approx(kl.item(), abs=1e-4)


@pytest.mark.further
def test_a_resumed_job_and_those_on_two_ranks_end_as_a_calm_one(rig, tiny, teacher):
    def prepared(**resources):
        training = {"optimizer": "sgd", "learning_rate": 0.1, "eval_every": 2}
        algorithm = distill(teacher, **OWN)
        spec = {"algorithm": algorithm, "training": training, "resources": resources, "lora": None}
        return rig.prepare(tiny(), PROMPTS, **spec)

    rig.count, calm = 2, prepared().train()
    assert_same_weights(calm.weights, prepared().train(stop_after=2).resumed().train().weights)
    for strategy in ("data_parallel", "sharded"):
        shared = train_on_ranks(prepared(devices=2, strategy=strategy))
        assert_same_weights(calm.weights, shared.weights, atol=1e-5)
        assert held_out_losses(shared) == pytest.approx(held_out_losses(calm), abs=1e-4)


@pytest.mark.further
def test_jobs_at_two_temperatures_measure_the_same_student_alike(rig, tiny, teacher):
    cold, hot = (
        rig.run(
            tiny(),
            PROMPTS,
            algorithm=distill(teacher, **OWN, temperature=temperature),
            training={"max_steps": 2, "eval_every": 1},
            exports=["adapter"],
        )
        for temperature in (0.1, 5.0)
    )
    assert held_out_losses(cold)[0] == held_out_losses(hot)[0]
    assert cold.report.held_out.before == hot.report.held_out.before


@pytest.mark.further
def test_a_job_teaches_through_its_adapter_and_is_an_evaluations_yardstick(rig, tiny):
    taught = rig.run(tiny(), training={"learning_rate": 2e-2})
    jobs = {"reward_models": {"job-1": taught.as_parent()}, "objective": distill("job-1")}
    report = rig.evaluate(taught.artifact("merged"), echo_rows(10), baseline=tiny(), **jobs).report
    assert report.held_out.before > 0.05 and report.held_out.after == pytest.approx(0, abs=1e-5)
    assert report.measures["agreement"].after == 1

    pending = {"job-1": taught.as_pending()}
    assert rig.plan(tiny(), algorithm=distill("job-1"), reward_models=pending).teachers
    run = rig.run(tiny(), algorithm=distill("job-1"), reward_models=jobs["reward_models"])
    assert run.metrics[0]["loss"] > 0.05 and run.report.held_out.after < run.report.held_out.before


@pytest.mark.further
def test_a_student_with_more_padding_than_its_teacher_samples_and_trains(rig, tiny, teacher):
    student = make_model(rig.folder / "padded", vocab_size=1024)
    run = rig.run(student, PROMPTS, algorithm=distill(teacher, **OWN))
    assert run.report.held_out.after > 0


def test_the_plan_counts_the_teacher_and_refuses_another_vocabulary(rig, tiny, teacher):
    plan, alone = rig.plan(tiny(), algorithm=distill(teacher)), rig.plan(tiny())
    weights = sum(tensor.nbytes for tensor in tensors(teacher).values())
    assert plan.memory_bytes > alone.memory_bytes + weights
    assert plan.estimated_step_seconds > alone.estimated_step_seconds

    swapped = make_tokenizer(markers=MARKERS[::-1])  # It has the same size, and the same tokens.
    for changes, words in [
        ({"algorithm": distill(make_model(rig.folder / "t", tokenizer=swapped))}, "4 ids differ"),
        ({"algorithm": distill(teacher), "added_tokens": ["<new>"]}, "no token in the teacher"),
        ({"algorithm": distill(rig.folder / "missing")}, "In the teacher"),
    ]:
        with pytest.raises(TuneryError, match=words) as refused:
            rig.plan(tiny(), **changes)
        assert refused.value.param == "algorithm.teacher"
    with pytest.raises(TuneryError, match="no reply to train on"):
        rig.plan(tiny(), PROMPTS, algorithm=distill(teacher))


@pytest.mark.further
@pytest.mark.parametrize("family", ["qwen3.5", "gemma4-e2b", "gpt-oss-mxfp4"])
def test_a_published_family_starts_at_no_distance_from_itself(rig, published, family):
    model = published(family)
    run = rig.prepare(
        model, echo_rows(8), algorithm=distill(model, sft_weight=1.0), training={"max_steps": 2}
    ).train()
    first, second = (step["divergence"] for step in run.metrics)
    assert first == pytest.approx(0, abs=1e-5) and second > 1e-4
