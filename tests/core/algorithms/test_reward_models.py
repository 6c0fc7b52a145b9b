import math
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from core.errors import TuneryError
from core.protocol.tasks import PlanTask
from core.stages.grade import run_trial
from tests.support.rig import CPU, assert_same_weights, further, tensors
from tests.support.tiny import make_encoder, make_model, make_tokenizer, pair_rows

SPEC = {
    "algorithm": "reward",
    "training": {"max_steps": 14, "batch_size": 6, "learning_rate": 5e-3},
}


def conversation(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def plain_scores(folder, conversations, *, together):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batches = [conversations] if together else [[one] for one in conversations]
    encoded = (tokenizer.apply_chat_template(b, padding=True, return_tensors="pt") for b in batches)
    return torch.cat([model(**inputs).logits[:, 0] for inputs in encoded]).detach()


def try_on(rig, model, completion, prompt="Say red cat.", **jobs):
    spec = {"graders": [{"type": "reward_model", "model": str(model)}]}
    spec |= {"prompt": prompt, "completion": completion}
    task = PlanTask(spec=spec, access=rig.access, devices=[CPU], free_disk_bytes=0, **jobs)
    return run_trial(task).reward


def model_of(rig, tiny, family):
    if family == "ends on pad":  # as Llama 3 and Mistral do, once pad has been set to EOS
        template = make_tokenizer().chat_template.replace("<|end|>\n", "</s>")
        return make_model(rig.folder / "m", tokenizer=make_tokenizer(template=template))
    return make_encoder(rig.folder / "m", family) if "bert" in family else tiny(family)


@pytest.mark.parametrize(
    "family, settings",
    [
        ("ends on pad", {}),
        ("gpt2", {"quantization": "nf4"}),
        further("qwen", {"lora": None}),
        ("distilbert", {}),
        further("bert", {"quantization": "nf4"}),
        further("modernbert", {}),
        further("roberta", {"lora": None}),
    ],
)
def test_the_head_learns_and_survives_save_merge_and_quantisation(
    rig, tiny, family, settings, capsys, monkeypatch
):
    rows, held_out = pair_rows(36)[:24], pair_rows(36)[24:]
    data = {"eval": rig.file(held_out)}
    longer = SPEC | {"training": SPEC["training"] | {"max_steps": 24, "batch_size": 12}}
    run = rig.run(model_of(rig, tiny, family), rows, data=data, **longer | settings)
    assert run.report.measures["accuracy"].after >= 0.9 and run.report.verdict == "better"
    assert all(check.conclusive for check in run.report.checks)

    sides = [
        conversation(r["prompt"], r[side]) for r in held_out for side in ("chosen", "rejected")
    ]
    alone = plain_scores(run.artifact("merged"), sides, together=False)
    padded = plain_scores(run.artifact("merged"), sides, together=True)
    torch.testing.assert_close(alone, padded, rtol=0, atol=1e-4)
    loss = -torch.nn.functional.logsigmoid(alone[0::2] - alone[1::2]).mean()
    assert run.report.held_out.after == pytest.approx(loss.item(), rel=1e-2, abs=1e-5)

    jobs = {"reward_models": {"job-1": run.as_parent()}}
    graded = try_on(rig, "job-1", held_out[0]["chosen"], held_out[0]["prompt"], **jobs)
    assert graded == pytest.approx(alone[0].item(), abs=1e-3)

    [hello] = plain_scores(
        run.artifact("merged"), [conversation("Hello", "Hello! How can I help?")], together=False
    )
    monkeypatch.chdir(run.artifact("adapter" if run.plan.lora else "merged"))
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", open("README.md").read(), re.DOTALL)[1], {})  # noqa: PTH123, SIM115
    assert float(capsys.readouterr().out) == pytest.approx(hello.item(), abs=1e-3)


def test_a_decoder_is_scored_at_its_very_last_token(rig, tiny):
    run = rig.prepare(model_of(rig, tiny, "ends on pad"), pair_rows(), algorithm="reward")
    tokenizer = AutoTokenizer.from_pretrained(run.task.prepared / "tokenizer")
    assert run.plan.preview[0].spans[-1].text.endswith("</s>") and tokenizer.pad_token != "</s>"


@pytest.mark.parametrize("lora", [{"r": 4}, None], ids=["lora", "full"])
def test_a_reward_job_resumes_exactly_and_a_child_trains_its_head_on(rig, tiny, lora):
    whole = rig.run(tiny(), pair_rows(), lora=lora, **SPEC)
    stopped = rig.prepare(tiny(), pair_rows(), lora=lora, **SPEC).train(stop_after=8)
    assert_same_weights(stopped.resumed().train().weights, whole.weights)
    child = rig.run("job-1", pair_rows(), parent=whole.as_parent(), algorithm="reward")
    assert child.report.held_out.before == pytest.approx(whole.report.held_out.after, abs=1e-6)
    if lora:
        merge = rig.run("job-1", parent=whole.as_parent(), algorithm="merge")
        assert_same_weights(merge.artifact("merged"), whole.artifact("merged"))
    with pytest.raises(TuneryError, match="is a reward model, which writes no text"):
        rig.plan("job-1", parent=whole.as_parent())


@pytest.mark.parametrize("has_merge", [True, False], ids=["its export", "merged anew"])
def test_a_reward_head_starts_from_the_parents_merge(rig, tiny, has_merge):
    parent = rig.run(tiny(), quantization="nf4", lora={"r": 2})
    child = rig.run("job-1", pair_rows(), parent=parent.as_parent(merged=has_merge), **SPEC)
    assert (child.plan.spec.lora.r, child.plan.spec.quantization) == (2, None)
    base = parent.artifact("merged") if has_merge else child.task.job_folder / "artifacts/base"
    assert (
        f"| Base | {base}".replace("_", r"\_")
        in (child.artifact("adapter") / "README.md").read_text()
    )
    assert_same_weights(base, parent.artifact("merged"))
    assert "score.weight" in tensors(child.artifact("merged"))


def test_a_model_without_a_trained_head_is_refused_as_a_reward(rig, tiny):
    sft = rig.run(tiny())
    two_labels = rig.folder / "classifier"
    AutoModelForSequenceClassification.from_pretrained(tiny()).save_pretrained(two_labels)
    for model, jobs in [
        (tiny(), {}),
        (two_labels, {}),
        (sft.artifact("adapter"), {}),
        ("job-1", {"job-1": sft.as_parent()}),
        ("job-1", {"job-1": sft.as_pending()}),
    ]:
        graders = ["exact", {"type": "reward_model", "model": str(model)}]
        with pytest.raises(TuneryError, match="no trained head") as refusal:
            rig.plan(tiny(), algorithm={"name": "ppo", "graders": graders}, reward_models=jobs)
        assert refusal.value.param == "algorithm.graders.1.model"


def test_a_reward_model_with_no_chat_template_reads_prompt_and_answer_as_a_pair(rig):
    base, folder = make_encoder(rig.folder / "base", "bert"), rig.folder / "foreign"
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = AutoTokenizer.from_pretrained(base, model_input_names=names)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    inputs = tokenizer("Say red cat.", "blue", return_tensors="pt")
    expected = model(**inputs).logits.item()
    assert abs(model(inputs["input_ids"]).logits.item() - expected) > 1e-3
    assert try_on(rig, folder, "<think>cat</think>blue") == pytest.approx(expected, abs=1e-5)
    assert math.isfinite(try_on(rig, folder, "blue " * 100))  # past its context of 64


def test_an_adapter_that_leaves_part_of_its_head_random_is_refused(rig):
    base, folder = make_encoder(rig.folder / "base", "bert"), rig.folder / "foreign"
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    get_peft_model(model, LoraConfig(task_type="SEQ_CLS")).save_pretrained(folder)
    with pytest.raises(TuneryError, match="does not hold bert.pooler, and nor does its base"):
        try_on(rig, folder, "blue")
