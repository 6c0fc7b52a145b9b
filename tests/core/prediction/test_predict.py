"""A `predict` job, from its plan to its artifact."""

import csv
import io

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from api.routes.predictions import csv_chunks
from core.data.planned_rows import PlannedRow
from core.errors import TuneryError
from core.graders import Answer
from core.planning.planner import make_plan
from core.prediction import sampling
from core.prediction.judging import Judge
from core.protocol.tasks import RowsAnswered
from core.spec.evaluation import EvaluationSpec
from tests.support.diffusion_checkpoints import make_published
from tests.support.predictions import answer, plan_task, predicted, prepare, summary
from tests.support.rig import further
from tests.support.tiny import WORDS, echo_rows, jsonl, pair_rows

PROMPTS = [{"prompt": row["prompt"] + " today" * (n % 5)} for n, row in enumerate(echo_rows(50))]


def shown(plan):
    return ["".join(span.text for span in row.spans) for row in plan.preview]


@pytest.mark.parametrize("family", ["llama", further("gpt2")])
def test_each_row_gets_what_transformers_generates(rig, tiny, family):
    rows = predicted(answer(prepare(rig, tiny(family), PROMPTS[:5])))
    model = AutoModelForCausalLM.from_pretrained(tiny(family))
    tokenizer = AutoTokenizer.from_pretrained(tiny(family))
    for given, row in zip(PROMPTS[:5], rows, strict=True):
        turns = [{"role": "user", "content": given["prompt"]}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        written = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0].tolist()
        stops = written[-1] in model.generation_config.eos_token_id
        assert row == given | {
            "answer": tokenizer.decode(written[len(ids) : -1 if stops else None]).strip(),
            "finish_reason": "stop" if stops else "length",
            "scores": {},
            "correct": None,
            "error": None,
        }


def test_a_job_that_is_killed_runs_the_batches_of_a_calm_one(rig, tiny, monkeypatch):
    monkeypatch.setattr(sampling, "ROUNDS_PER_BLOCK", 4)
    seen, as_finished = {}, sampling.as_finished

    def spy(model, requests, *settings, **options):
        requests = list(requests)
        for number, completion in as_finished(model, requests, *settings, **options):
            seen.setdefault(requests[number].seed, set()).add(tuple(completion.log_probs))
            yield number, completion

    monkeypatch.setattr(sampling, "as_finished", spy)
    rows = [*PROMPTS[:7], {"prompt": ""}, *PROMPTS[7:]]
    spec = {"evaluation": {"max_new_tokens": 6, "temperature": 1}, "data": {"on_bad_row": "skip"}}
    calm, rough = (prepare(rig, tiny(), rows, **spec) for _ in range(2))
    calm.plan.sampled_at_once = rough.plan.sampled_at_once = 4
    answer(calm)

    answer(rough, killed_after=8)
    [first_part] = rough.task.completions.glob("*/*")
    first_part.write_bytes(first_part.read_bytes()[:-20])  # The power went in the last row.
    rough = answer(rough.resumed(), killed_after=24)
    last = answer(rough.resumed())
    starts = [next(u.rows for u in r.updates if isinstance(u, RowsAnswered)) for r in (rough, last)]
    assert starts == [7, 24]
    assert predicted(last) == predicted(calm)
    assert [row["prompt"] for row in predicted(last)] == [row["prompt"] for row in rows]
    assert {len(log_probs) for log_probs in seen.values()} == {1}  # equal to the last bit


def test_no_row_vanishes_and_no_column_changes(rig, tiny):
    rows = [
        {"question": "Say red.", "answer": "red", "Scores": [1, {"a": None}], "=x": "=1+1"},
        {"question": "Say cat.", "answer": "", "Scores": -2, "=x": "-5"},
        {"question": "", "answer": "dog"},
        {"question": "Say" + " red" * 100, "answer": "red", "late": "é;\n"},
    ]
    content = jsonl(rows) + b"{oops\n"
    spec = {
        "evaluation": {"max_new_tokens": 4, "graders": [{"type": "exact"}]},
        "training": {"max_length": 64},
    }
    with pytest.raises(TuneryError, match="Row at line 3") as refused:
        prepare(rig, tiny(), content, **spec)
    assert [fix.field for fix in refused.value.fixes] == ["data.on_bad_row"]

    run = answer(prepare(rig, tiny(), content, data={"on_bad_row": "skip"}, **spec))
    found = predicted(run)
    assert [{key: row[key] for key in given} for row, given in zip(found, rows)] == rows  # noqa: B905
    assert [row["model_scores"] for row in found] == [{"exact": 0}, {}, {}, {}, {}]
    assert [row["correct"] for row in found] == [False, None, None, None, None]
    assert [row["model_answer"] is None for row in found] == [False, False, True, True, True]
    assert "is empty" in found[2]["error"] and "longer than 63" in found[3]["error"]
    assert found[4]["error"].startswith("Line 5:")
    assert any("does not see 'Scores', '=x'" in warning for warning in run.plan.warnings)
    assert (summary(run).unanswered, summary(run).wrong, run.plan.steps) == (3, 1, 5)

    text = b"".join(csv_chunks(run.artifact("predictions"))).decode("utf-8-sig")
    table = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [row["'=x"] for row in table] == ["'=1+1", "-5", "", "", ""]
    assert [table[0]["Scores"], table[3]["late"]] == ['[1, {"a": null}]', "é;\n"]
    assert [row["model_scores.exact"] for row in table] == ["0.0", "", "", "", ""]


@pytest.mark.parametrize(
    ("content", "data", "references"),
    [
        (b"text,label\nSay red.,red\nSay cat.,\n", {}, 1),
        (b"id,text\n1,Say red.\n", {}, 0),
        (b'{"review": "Say red."}\n', {}, 0),
        (b"Say red.\nSay cat.\n", {"format": "lines"}, 0),
        (b'{"prompt": "Say red.", "chosen": "red", "rejected": "cat"}\n', {}, 1),
        (b'{"messages": [{"role": "user", "content": "Say red."}]}\n', {}, 0),
    ],
)
def test_the_prompt_is_found_in_each_shape(rig, tiny, content, data, references):
    plan = make_plan(plan_task(rig, tiny(), content, data=data))
    assert shown(plan)[0] == "<s><|user|>\nSay red.<|end|>\n<|assistant|>\n"
    assert (plan.prediction.references, plan.rows.rejected) == (references, 0)


@pytest.mark.parametrize(
    ("content", "spec", "words"),
    [
        (b"Say red.\nSay cat.\n", {}, "If each line is a prompt"),
        (PROMPTS, {"evaluation": {"graders": [{"type": "exact"}]}}, "No row can be graded"),
        (PROMPTS, {"data": {"columns": {"completion": "lable"}}}, "no column 'lable'"),
    ],
)
def test_the_plan_refuses(rig, tiny, content, spec, words):
    with pytest.raises(TuneryError, match=words):
        make_plan(plan_task(rig, tiny(), content, **spec))


@pytest.fixture
def trained(rig, tiny):
    """A planned job that has a mapping, a template and a system prompt."""
    rows = [{"body": word, "kind": "red"} for word in WORDS]
    data = {"columns": {"completion": "kind"}, "prompt_template": "Say {body}."}
    return rig.prepare(tiny(), rows, data=data | {"system_prompt": "cat"}).as_pending()


def test_a_job_is_asked_as_it_was_trained(rig, trained):
    def plan(content, **spec):
        return make_plan(plan_task(rig, "job-1", content, parent=trained, **spec))

    asked = "<s><|system|>\ncat<|end|>\n<|user|>\nSay dog.<|end|>\n<|assistant|>\n"
    labelled = b"body,kind\ndog,red\n"
    assert shown(plan(labelled)) == [asked] and plan(labelled).prediction.references == 1
    assert shown(plan(b"body\ndog\n")) == [asked]
    assert shown(plan(b"a,b\nred,dog\n", data={"columns": {"prompt": "b"}})) == [asked]
    assert "<|system|>" not in shown(plan(labelled, data={"system_prompt": None}))[0]
    with pytest.raises(TuneryError, match="job-1 used the column 'body'"):
        plan(b"a,b\nred,dog\n")

    assert shown(plan(labelled, algorithm="evaluate", data={"inherit": True}))[0].startswith(asked)
    unchanged = plan(b"prompt,completion\ndog,red\n", algorithm="evaluate")
    assert shown(unchanged)[0].startswith("<s><|user|>\ndog<|end|>")


def test_predictions_train_with_the_models_completion(rig, tiny):
    rows = [{"text": word, "label": "today"} for word in WORDS]
    data = {"prompt_template": "Say {text}.", "columns": {"completion": "label"}}
    run = answer(prepare(rig, tiny(), rows, data=data))

    def plan(**source):
        task = rig.plan_task(tiny(), data={"train": {"predictions": "job-2", **source}})
        return make_plan(task.model_copy(update={"files": {"job-2": run.artifact("predictions")}}))

    student = plan()
    for row, preview in zip(predicted(run), student.preview):  # noqa: B905
        prompt, completion, *_ = preview.spans
        assert prompt.text == f"<s><|user|>\nSay {row['text']}.<|end|>\n<|assistant|>\n"
        assert (completion.text, completion.trained) == (row["answer"] + "<|end|>", True)
    assert student.spec.data.prompt_template == "Say {text}."
    assert any("cut off" in warning for warning in student.warnings)
    with pytest.raises(TuneryError, match="No row of data.train can be used"):
        plan(keep="correct")


def test_labels_are_judged_and_their_confusions_counted():
    pairs = [("red", "red"), ("red", "cat"), ("red", " cat"), ("cat", "dog"), ("cat", "cat")]
    rows = [PlannedRow({}, about={"reference": wanted}) for wanted, _ in pairs]
    judge = Judge([], rows)
    answers = [Answer(completion=given, reference=wanted) for wanted, given in pairs]
    assert [judge.is_correct(each, {}) for each in answers] == [True, False, False, False, True]
    assert [tuple(dict(each).values()) for each in judge.confusions()] == [
        ("red", "cat", 2),
        ("cat", "dog", 1),
    ]
    by_grader = Judge(EvaluationSpec(graders=[{"type": "numeric"}]).graders, rows)
    assert by_grader.is_correct(Answer(completion="So 5.", reference="5"), {"numeric": 1})


@pytest.mark.further
def test_a_reward_model_grades_and_does_not_answer(rig, tiny):
    reward = rig.run(tiny(), pair_rows(), algorithm="reward").as_parent()
    with pytest.raises(TuneryError, match="is a reward model"):
        prepare(rig, "job-1", PROMPTS, parent=reward)
    evaluation = {"max_new_tokens": 4, "graders": [{"type": "reward_model", "model": "job-1"}]}
    run = prepare(rig, tiny(), PROMPTS[:4], evaluation=evaluation, reward_models={"job-1": reward})
    assert len({row["scores"]["reward_model"] for row in predicted(answer(run))}) == 4


@pytest.mark.further
def test_a_diffusion_checkpoint_answers_and_resumes(rig, tiny):
    job = rig.run(tiny(), algorithm="diffusion")
    spec = {"parent": job.checkpoint(4), "evaluation": {"max_new_tokens": 8, "temperature": 1}}
    calm, rough = (prepare(rig, "ckpt-4", PROMPTS[:10], **spec) for _ in range(2))
    calm.plan.sampled_at_once = rough.plan.sampled_at_once = 4
    rows = predicted(answer(calm))
    assert len({row["answer"] for row in rows}) > 1
    assert predicted(answer(answer(rough, killed_after=4).resumed())) == rows


@pytest.mark.further
def test_a_published_diffusion_model_answers(rig):
    run = answer(prepare(rig, make_published(rig.folder / "llada", "llada"), PROMPTS[:3]))
    assert run.plan.diffusion.sampler.reply_length == 6
    assert [row["answer"] is None for row in predicted(run)] == [False] * 3


@pytest.mark.further
def test_a_long_prompt_gets_what_is_left_of_the_context(rig, tiny):
    rows = [{"prompt": "Say" + " red" * count} for count in (1, 240, 300)]
    run = answer(prepare(rig, tiny("gpt2"), rows, evaluation={"max_new_tokens": 40}))
    assert [row["error"] is None for row in predicted(run)] == [True, True, False]
    assert any("leaves room for only" in warning for warning in run.plan.warnings)


@pytest.mark.further
@pytest.mark.parametrize(("thinks", "limit"), [(True, 1024), (False, 256)])
def test_a_model_that_thinks_gets_a_longer_default_limit(rig, published, thinks, limit):
    spec = {"evaluation": {}, "chat_template_args": {"enable_thinking": thinks}}
    plan = make_plan(plan_task(rig, published("qwen3.5"), PROMPTS[:2], **spec))
    assert plan.spec.evaluation.max_new_tokens == min(limit, plan.spec.training.max_length - 1)
