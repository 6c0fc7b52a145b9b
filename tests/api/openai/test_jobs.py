"""Each of OpenAI's methods through the official client, with a real worker."""

import base64
import csv
import io
import re

import openai
import pytest

from api.openai.events import awaits_validation
from core.store.tables import Job, Metric, PlanRequest
from tests.support.api_requests import SAMPLE
from tests.support.chat_api import chat, client_of, said
from tests.support.openai_requests import MULTI, reinforcement
from tests.support.tiny import echo_rows, jsonl, pair_rows

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
QUICK = {"exports": ["adapter"], "evaluation": {"general_text": False}}


def turn(role, content):
    return {"role": role, "content": content}


def chats(rows):
    return [
        {"messages": [turn("user", r["prompt"]), turn("assistant", r["completion"])]} for r in rows
    ]


def create(stack, model, rows, held_out=None, tunery=None, **fields):
    client = client_of(stack)

    def upload(content):
        return content and client.files.create(file=jsonl(content), purpose="fine-tune").id

    return client.fine_tuning.jobs.create(
        model=str(model),
        training_file=upload(rows),
        validation_file=upload(held_out),
        seed=1,
        extra_body={"tunery": QUICK | (tunery or {})},
        **fields,
    )


def tune(stack, *given, **fields):
    """The job as OpenAI's client sees it, and as Tunery's own routes show it."""
    own = stack.succeed(create(stack, *given, **fields).id)
    return client_of(stack).fine_tuning.jobs.retrieve(own["id"]), own


def results_of(stack, job):
    [file_id] = job.result_files
    text = base64.b64decode(client_of(stack).files.content(file_id).content).decode()
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture
def supervised(embedded, tiny):
    """Four epochs of three steps. One row is longer than a job's own default would keep."""
    if not hasattr(embedded, "supervised"):
        rows = chats([*echo_rows(13), {"prompt": "Say.", "completion": " sings" * 1100}])
        settings = {"n_epochs": 4, "batch_size": 4, "learning_rate_multiplier": 20}
        embedded.supervised = tune(
            embedded, tiny(), rows[4:], rows[:4], suffix="my bird", hyperparameters=settings
        )
    return embedded.supervised


def test_a_supervised_job_trains_on_all_that_was_sent(supervised, tiny):
    job, own = supervised
    plan = own["plan"]
    assert (plan["rows"]["train"], plan["rows"]["eval"], plan["steps"]) == (10, 4, 12)
    assert plan["lengths"]["max"] > 1024 and plan["truncation"]["tokens"] == 0
    assert own["spec"]["training"]["learning_rate"] == pytest.approx(4e-3)
    assert job.hyperparameters.learning_rate_multiplier == 20
    assert job.trained_tokens == 4 * plan["tokens"]["total"]
    assert job.fine_tuned_model == f"ft:{tiny().name}:admin:my-bird:{job.id[4:]}"
    assert (job.error, job.estimated_finish) == (None, None) and job.finished_at >= job.created_at


def test_events_hold_each_step_once_newest_first_however_they_are_paged(embedded, supervised):
    job, jobs = supervised[0], client_of(embedded).fine_tuning.jobs
    events = jobs.list_events(job.id, limit=1000).data
    assert list(jobs.list_events(job.id, limit=3)) == events
    assert jobs.list_events(job.id, limit=1, after=events[0].id).data == events[1:2]
    assert jobs.list_events(job.id, limit=1, after=events[1].id).data == events[2:3]
    assert events[0].message == "The job has successfully completed"
    assert events[1].message == f"New fine-tuned model created: {job.fine_tuned_model}"
    assert all(job.id[4:] in event.id for event in events)
    with pytest.raises(openai.BadRequestError, match="names no item of this list"):
        jobs.list_events(job.id, after=f"ftevent-{'0' * 24}-step-1")
    assert events[-1].message == "Submitted."
    steps = [event for event in events if event.data][::-1]
    losses = [step["loss"] for step in embedded.items(job.id, "metrics")]
    assert [event.data["train_loss"] for event in steps] == losses
    assert steps[0].message == f"Step 1/12: training loss={losses[0]:.2f}"


def test_a_step_is_not_an_event_until_its_validation_is_in(supervised):
    plan = supervised[1]["plan"] | {"spec": supervised[1]["spec"]}
    plan["spec"] = plan["spec"] | {"training": plan["spec"]["training"] | {"eval_every": 5}}

    def is_held_back(step, stage="training", **values):
        job = Job(progress={"stage": stage, "step": step}, plan=PlanRequest(result=plan))
        return awaits_validation(job, Metric(step=step, values=values))

    assert [step for step in range(1, 13) if is_held_back(step)] == [3, 5, 6, 9, 10, 12]
    assert not is_held_back(3, eval_loss=1.0) and not is_held_back(3, stage=None)


def test_the_result_file_holds_every_step(embedded, supervised):
    job, files = supervised[0], client_of(embedded).files
    rows, own = results_of(embedded, job), embedded.items(job.id, "metrics")
    assert [float(row["train_loss"]) for row in rows] == [step["loss"] for step in own]
    assert float(rows[-1]["train_accuracy"]) == own[-1]["mean_token_accuracy"]
    assert (rows[0]["valid_loss"], float(rows[-1]["valid_loss"])) == ("", own[-1]["eval_loss"])
    file = files.retrieve(job.result_files[0])
    upload = files.create(file=b"x", purpose="fine-tune-results")
    listed = files.list(purpose="fine-tune-results").data
    assert upload in listed and file in listed
    assert list(files.list(purpose="fine-tune-results", limit=1)) == listed
    assert file.bytes == len(files.content(file.id).content)
    assert files.content(file.id, extra_query={"plain": True}).text.startswith("step,train_loss,")
    with pytest.raises(openai.BadRequestError, match=f"part of {job.id}"):
        files.delete(file.id)


def test_the_model_and_its_last_three_epochs_answer_by_their_names(embedded, supervised):
    job, client = supervised[0], client_of(embedded)
    saved = list(client.fine_tuning.jobs.checkpoints.list(job.id, limit=2))
    assert [each.step_number for each in saved] == [12, 9, 6]
    for metrics in (each.metrics for each in saved):
        assert metrics.full_valid_loss > 0 and 0 <= metrics.full_valid_mean_token_accuracy <= 1
    early = saved[-1].fine_tuned_model_checkpoint
    assert {job.fine_tuned_model, early} <= {model.id for model in client.models.list()}
    assert client.models.retrieve(early).step == 6
    answer = chat(embedded, job.fine_tuned_model)
    assert answer.model == job.fine_tuned_model and said(answer) == said(chat(embedded, job.id))
    assert said(chat(embedded, early)) == said(chat(embedded, saved[-1].id)) != said(answer)
    child = embedded.post(f"/jobs/{embedded.submit(SAMPLE | {'model': early})}/cancel")
    assert child["spec"]["model"] == saved[-1].id
    against = SAMPLE | {"algorithm": {"name": "evaluate", "baseline": job.fine_tuned_model}}
    child = embedded.post(f"/jobs/{embedded.submit(against)}/cancel")
    assert child["spec"]["algorithm"]["baseline"] == job.id


def test_another_user_reaches_neither_the_model_nor_the_results(embedded, supervised):
    job, other = supervised[0], embedded.as_new_user("stranger-to-ft")
    with pytest.raises(openai.NotFoundError):
        chat(other, job.fine_tuned_model)
    with pytest.raises(openai.NotFoundError):
        results_of(other, job)
    assert client_of(other).files.list(purpose="fine-tune-results").data == []


def test_dpo_goes_on_from_a_fine_tuned_model(embedded, supervised):
    rows = [
        {
            "input": {"messages": [turn("user", row["prompt"])], "parallel_tool_calls": True},
            "preferred_output": [turn("assistant", row["chosen"])],
            "non_preferred_output": [turn("assistant", row["rejected"])],
        }
        for row in pair_rows(12)
    ]
    parent, settings = supervised[0], {"n_epochs": 1, "batch_size": 4, "beta": 0.5}
    method = {"type": "dpo", "dpo": {"hyperparameters": settings}}
    job, own = tune(embedded, parent.fine_tuned_model, rows, method=method)
    assert (job.model, own["lineage"]["ancestors"]) == (parent.fine_tuned_model, [parent.id])
    assert (own["plan"]["rows"]["train"], own["spec"]["algorithm"]["beta"]) == (12, 0.5)
    assert job.fine_tuned_model.split(":")[:2] == parent.fine_tuned_model.split(":")[:2]
    first = results_of(embedded, job)[0]
    assert (round(float(first["train_loss"]), 3), first["train_error_rate"]) == (0.693, "0.5")
    assert said(chat(embedded, job.fine_tuned_model)) != said(chat(embedded, parent.id))


def test_reinforcement_grades_by_any_field_of_a_row(apart, tiny):
    """On PostgreSQL, so that the routes' own queries run there too."""
    extra = {"answer": {"text": "blue bird"}, "system": "QQ", "label": True, "history": 1}
    rows = [{"messages": [turn("user", row["prompt"])]} | extra for row in echo_rows(10)]
    texts = {"input": "{{sample.output_text}}", "reference": "{{item.answer.text}}"}
    parts = {key: part | texts for key, part in MULTI["graders"].items()}
    parts["b"]["evaluation_metric"] = "fuzzy_match"
    settings = {"n_epochs": 1, "batch_size": 4, "compute_multiplier": 0.5, "eval_interval": 1}
    method = reinforcement(MULTI | {"graders": parts}, hyperparameters=settings)
    job, own = tune(
        apart, tiny(), rows[2:], rows[:2], {"algorithm": {"max_new_tokens": 6}}, **method
    )
    assert "QQ" not in str(own["plan"]["preview"]) and job.trained_tokens > 0
    events = client_of(apart).fine_tuning.jobs.list_events(job.id)
    [last, _] = [event.data for event in events if event.type == "metrics"]
    means = {each["name"]: each["train_reward_mean"] for each in last["scores"]["graders"]}
    assert last["train_mean_reward"] == pytest.approx(means["name"] + means["b"] / 2) != 0
    assert (
        float(results_of(apart, job)[-1]["full_valid_mean_reward"])
        == last["full_valid_mean_reward"]
    )
    assert chat(apart, job.fine_tuned_model).usage.completion_tokens > 0


def test_a_bad_row_fails_the_job_and_names_its_file(embedded, tiny):
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    wandb = [{"type": "wandb", "wandb": {"project": "p", "name": None, "tags": ["t"]}}]
    for held_out, words in (
        (chats([{"prompt": picture, "completion": "A cat."}]), "line 1.*image"),
        ([{"x": 1, "y": 2}], "which column"),
    ):
        made = create(embedded, tiny(), chats(echo_rows(4)), held_out, integrations=wandb)
        assert embedded.wait(made.id)["spec"]["trackers"][0]["project"] == "p"
        job = client_of(embedded).fine_tuning.jobs.retrieve(made.id)
        assert (job.status, job.error.param) == ("failed", "validation_file")
        assert re.search(words, job.error.message) and job.integrations[0].wandb.tags == ["t"]


def test_a_grader_is_validated_and_run(embedded):
    graders = client_of(embedded).fine_tuning.alpha.graders
    assert graders.validate(grader=MULTI).grader.calculate_output == MULTI["calculate_output"]
    item, sample = (
        {"truth": {"city": "Oslo"}, "why": ["it is"]},
        '{"city": "Oslo", "why": "it was"}',
    )
    run = graders.run(grader=MULTI, model_sample=sample, item=item)
    assert (run.reward, run.sub_rewards) == (1.25, {"name": 1, "b": 0.5})
    with pytest.raises(openai.BadRequestError, match="no column 'truth.city'") as refusal:
        graders.run(grader=MULTI, model_sample=sample)
    assert refusal.value.param == "grader"
