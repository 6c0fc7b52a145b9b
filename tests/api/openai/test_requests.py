"""OpenAI's requests through the official client, on an API with no worker."""

import openai
import pytest
from openai.types.fine_tuning import DpoHyperparameters, ReinforcementHyperparameters

from api.openai.requests import ReinforcementMethod
from core.graders import Answer
from core.spec.formula import work_out
from tests.support.api_requests import SAMPLE
from tests.support.chat_api import client_of
from tests.support.graders import grader_set
from tests.support.openai_requests import CHECK, MULTI, NEAR, reinforcement
from tests.support.tiny import jsonl

pytestmark = [
    pytest.mark.xdist_group("requests"),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),  # all of fine_tuning.jobs
]
ROW = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}


@pytest.fixture(scope="module")
def owner(api):
    return api.as_new_user("mover")


@pytest.fixture(scope="module")
def client(owner):
    return client_of(owner)


@pytest.fixture(scope="module")
def create(owner, client):
    given = {"model": "owner/model", "training_file": owner.upload(jsonl([ROW] * 50))}
    return lambda **fields: client.fine_tuning.jobs.create(**given | fields)


@pytest.mark.parametrize(
    ("content", "epochs", "batch"),
    [
        (jsonl([ROW] * 2), 25, 1),
        (jsonl([ROW] * 10).strip(), 10, 1),
        (b"\xef\xbb\xbf" + jsonl([ROW] * 450), 3, 4),
        (jsonl([ROW] * 10_000), 2, 32),
        (b"prompt,completion\na,b\n", 3, 8),
        (jsonl([{"data": [ROW] * 450}]), 3, 8),
    ],
    ids=["2", "10", "450", "10000", "csv", "wrapped"],
)
def test_auto_goes_by_the_rows(owner, create, content, epochs, batch):
    auto = dict.fromkeys(["n_epochs", "batch_size", "learning_rate_multiplier"], "auto")
    job = create(training_file=owner.upload(content), hyperparameters=auto)
    resolved = {"n_epochs": epochs, "batch_size": batch, "learning_rate_multiplier": 1}
    assert job.hyperparameters.to_dict() == resolved
    assert job.method.supervised.hyperparameters.to_dict() == resolved
    assert (job.status, job.fine_tuned_model, job.result_files) == ("validating_files", None, [])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("dpo", DpoHyperparameters), ("reinforcement", ReinforcementHyperparameters)],
)
def test_each_of_the_clients_hyperparameters_may_be_auto(create, kind, settings):
    given = {
        "hyperparameters": dict.fromkeys(set(settings.model_fields) - {"reasoning_effort"}, "auto")
    }
    given |= {"grader": CHECK} if kind == "reinforcement" else {}
    shown = create(method={"type": kind, kind: given}).method.to_dict()[kind]["hyperparameters"]
    assert {name for name, value in shown.items() if value == "auto"} <= {"eval_interval"}


def test_a_file_for_another_method_is_not_imitated_unasked(owner, create):
    question, reply = ([turn] for turn in ROW["messages"])
    for kind, row in {
        "dpo": {
            "input": {"messages": question},
            "preferred_output": reply,
            "non_preferred_output": reply,
        },
        "reinforcement": {"messages": question, "answer": "Ho"},
    }.items():
        file_id = owner.upload(jsonl([row]))
        for field in ("training_file", "validation_file"):
            with pytest.raises(openai.BadRequestError, match=f"one for {kind}") as refusal:
                create(**{field: file_id})
            assert refusal.value.param == field
    told = {"tunery": {"data": {"columns": {"completion": "answer"}}}}
    assert create(training_file=file_id, extra_body=told).method.type == "supervised"


def test_a_request_becomes_an_ordinary_job(owner, create):
    settings = {"n_epochs": 2, "batch_size": 5, "learning_rate_multiplier": 0.3, "beta": 0.2}
    job = create(
        method={"type": "dpo", "dpo": {"hyperparameters": settings}},
        validation_file=owner.upload(b"x"),
        seed=0,
        suffix="mine",
        metadata={"k": "v"},
        extra_body={"tunery": {"lora": None, "training": {"schedule": "cosine"}}},
    )
    assert job.method.dpo.hyperparameters.to_dict() == settings
    assert (job.seed, job.metadata) == (0, {"k": "v"})
    spec = owner.get(f"/jobs/{job.id}")["spec"]
    assert (spec["name"], spec["lora"], spec["training"]["schedule"]) == ("mine", None, "cosine")
    assert spec["data"]["eval"] == job.validation_file
    assert create().seed != create().seed


def test_a_reinforcement_job_can_be_sent_again_as_it_is_shown(owner, create):
    settings = {"compute_multiplier": 0.5, "eval_interval": 3, "eval_samples": 1}
    first = create(
        **reinforcement(MULTI, hyperparameters=settings),
        hyperparameters={"n_epochs": 7},
    )
    again = create(method=first.method.to_dict(), hyperparameters=first.hyperparameters.to_dict())
    assert again.hyperparameters.n_epochs == 7
    one, other = (owner.get(f"/jobs/{job.id}")["spec"] for job in (first, again))
    assert again.method == first.method and one["algorithm"] == other["algorithm"]
    assert (one["algorithm"]["group_size"], one["training"]["eval_every"]) == (4, 3)
    assert [each["name"] for each in one["algorithm"]["graders"]] == ["name", "b", "multi"]


@pytest.mark.parametrize(
    ("grader", "answer", "reward"),
    [
        (CHECK, '{"city": "Oslo"}', 1),
        (CHECK, '{"city": "oslo"}', 0),
        (CHECK, "Oslo", 0),
        (CHECK | {"operation": "ne"}, '{"city": "Rome"}', 1),
        (CHECK | {"operation": "neq"}, '{"city": "Oslo"}', 0),
        (CHECK | {"input": "{{sample.choices[0].message.content}}"}, "Oslo", 1),
        (CHECK | {"operation": "like"}, '{"city": "In Oslo"}', 1),
        (CHECK | {"operation": "like"}, '{"city": "In OSLO"}', 0),
        (CHECK | {"operation": "ilike"}, '{"city": "In OSLO"}', 1),
        (CHECK | {"input": "{{sample.output_text}}", "reference": "{{{item.n}}}"}, "{7}", 1),
        (NEAR | {"evaluation_metric": "fuzzy_match"}, '{"why": "it"}', 2 * 2 / 7),
        (MULTI, '{"city": "Oslo", "why": "it was"}', 1.25),
    ],
)
def test_a_grader_scores_as_openai_describes_it(grader, answer, reward):
    row = {"truth": {"city": "Oslo"}, "why": ["it is"], "n": 7}
    with grader_set(*ReinforcementMethod(grader=grader).grader.tunery_graders()) as graders:
        grades = graders.grade([Answer(completion=answer, columns=row)])
    assert grades.rewards == [pytest.approx(reward)]


RL = "method.reinforcement"
REFUSED = [
    ({"model": "gpt-4o-mini-2024-07-18"}, "model", "Name an open model"),
    ({"model": "o4-mini"}, "model", "Name an open model"),
    ({"model": "ft:gpt-4o:org::BTz2REMH"}, "model", "trained again here"),
    ({"training_file": "file-abc"}, "training_file", "There is no file"),
    ({"validation_file": "file-abc"}, "validation_file", "There is no file"),
    ({"seed": -1}, "seed", "greater than"),
    ({"hyperparameters": {"n_epoch": 1}}, "hyperparameters.n_epoch", "'n_epochs'"),
    ({"hyperparameters": {"n_epochs": 0}}, "hyperparameters.n_epochs", "greater than"),
    ({"method": {"type": "supervised", "dpo": {}}}, "method.dpo", "would ignore"),
    ({"method": {"type": "reinforcement"}}, RL, "grader"),
    (
        reinforcement(hyperparameters={"n_epochs": 1}) | {"hyperparameters": {"n_epochs": 2}},
        "hyperparameters.n_epochs",
        "1 under `method`",
    ),
    (reinforcement({"type": "python"}), f"{RL}.grader.type", "A python grader cannot"),
    (
        reinforcement(MULTI | {"graders": {"a": {"type": "python"}}}),
        f"{RL}.grader.graders.a.type",
        "plug-in",
    ),
    *[
        (reinforcement(grader | {field: value}), f"{RL}.grader.{field}", words)
        for grader, field, value, words in [
            (NEAR, "evaluation_metric", "cosine", "embedding"),
            (CHECK, "input", "{{sample.output_audio}}", "cannot be read"),
            (CHECK, "reference", "{{item.tools[*].name}}", "cannot be read"),
            (CHECK, "input", "{{item.city}}", "Neither side"),
            (MULTI, "calculate_output", "names + b", "Did you mean 'name'"),
            (MULTI, "calculate_output", "name * b / (name + b)", "no finite value"),
            (MULTI, "calculate_output", "1", "names no grader"),
            (MULTI, "calculate_output", "log(1 + name - b)", "b = 1, name = 0"),
            (MULTI | {"graders_by_name": {"name": NEAR, "b": NEAR}}, "graders", CHECK, "differs"),
        ]
    ],
    (reinforcement(response_format={"type": "json_schema"}), f"{RL}.response_format", "prompts"),
    *[
        (reinforcement(hyperparameters={name: value}), f"{RL}.hyperparameters.{name}", words)
        for name, value, words in [
            ("reasoning_effort", "medium", "Leave this out"),
            ("eval_samples", 3, "Leave this out"),
            ("compute_multiplier", 0.1, "0.25"),
        ]
    ],
    ({"integrations": [{"type": "wandb", "wandb": {"project": "a/b"}}]}, "integrations", "project"),
    (
        {"integrations": [{"type": "wandb", "wandb": {"project": "p"}}]},
        "integrations",
        "not set up",
    ),
    (
        {"integrations": [{"type": "wandb", "wandb": {"type": "mlflow"}}]},
        "integrations.0.wandb.type",
        "Unknown field",
    ),
    ({"extra_body": {"tunery": {"name": "a"}}, "suffix": "b"}, "tunery.name", "too"),
    ({"extra_body": {"sufix": "x"}}, "sufix", "'suffix'"),
    ({"extra_body": {"tunery": {"lora": {"rank": 1}}}}, "tunery.lora.rank", "Known fields"),
    ({"extra_body": {"tunery": {"algorithm": "dpo"}}}, "tunery.algorithm", "not supervised"),
    (
        {"extra_body": {"tunery": {"training": {"seed": 1}}}, "seed": 2},
        "tunery.training.seed",
        "too",
    ),
    (
        {
            "extra_body": {
                "tunery": {"training": {"max_steps": 1}},
                "hyperparameters": {"n_epochs": 1},
            }
        },
        "tunery.training.max_steps",
        "n_epochs",
    ),
]


def test_a_pass_threshold_is_said_to_change_no_reward(client, create):
    def warnings(grader):
        events = client.fine_tuning.jobs.list_events(create(**reinforcement(grader)).id)
        return [event.message for event in events if event.level == "warn"]

    [warning] = warnings(NEAR)
    assert warnings(MULTI) == [warning] and warnings(NEAR | {"pass_threshold": None}) == []
    mend = warning.partition(" is like ")[2].rstrip(".")
    assert [work_out(mend, {"score": score}) for score in (0.89, 0.9, 1)] == [0, 1, 1]


@pytest.mark.parametrize(("fields", "param", "words"), REFUSED, ids=[case[1] for case in REFUSED])
def test_what_cannot_be_honoured_is_refused_by_name(create, fields, param, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(**fields)
    assert refusal.value.param == param and words in refusal.value.body["message"]


def test_permissions_and_chat_with_openais_models_are_refused_by_name(client):
    with pytest.raises(openai.BadRequestError, match="Share the job"):
        client.fine_tuning.checkpoints.permissions.create("ft:a:b::c", project_ids=["p"])
    with pytest.raises(openai.NotFoundError, match="Name an open model"):
        client.chat.completions.create(model="gpt-4o", messages=ROW["messages"][:1])


def test_a_refusal_is_not_sent_again(api):
    user = api.as_new_user("limited", limits={"max_queued_jobs": 1})
    user.submit(SAMPLE)
    jobs = client_of(user).with_options(max_retries=2).fine_tuning.jobs
    with pytest.raises(openai.RateLimitError, match="max_queued_jobs") as refusal:
        jobs.create(model="a/b", training_file=user.upload(b"x"))
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"


def test_jobs_of_any_origin_are_listed_by_pages_and_by_metadata(api):
    user = api.as_new_user("pager")
    jobs, given = client_of(user).fine_tuning.jobs, {"training_file": user.upload(b"x")}
    labels = [{"a": "1", "b": "&"}, {"a": "1"}, {"a": "2"}, None]
    made = [jobs.create(model="a/b", metadata=each, **given).id for each in labels]
    for algorithm in ("kto", {"name": "ppo", "graders": ["exact"]}):
        made.append(user.submit(SAMPLE | {"algorithm": algorithm, "training": {"max_steps": 2}}))

    def listed(**filters):
        return [made.index(job.id) for job in jobs.list(limit=2, **filters)]

    assert listed() == [5, 4, 3, 2, 1, 0]
    assert (listed(metadata={"a": "1"}), listed(metadata=labels[0])) == ([1, 0], [0])
    assert (
        listed(extra_query={"metadata": "null"}) == [5, 4, 3] and listed(metadata=None) == listed()
    )
    assert [job.method and job.method.type for job in jobs.list(limit=2).data] == [
        "reinforcement",
        None,
    ]


def test_a_job_is_paused_resumed_and_cancelled(client, create):
    jobs, job_id = client.fine_tuning.jobs, create().id
    paused = jobs.pause(job_id)
    assert (paused.status, paused.tunery_status) == ("queued", "paused")
    assert jobs.resume(job_id).status == "validating_files"
    assert jobs.cancel(job_id).status == jobs.retrieve(job_id).status == "cancelled"
    with pytest.raises(openai.BadRequestError, match="is cancelled") as refusal:
        jobs.resume(job_id)
    assert refusal.value.request_id.startswith("req-")
    said = [event.message for event in jobs.list_events(job_id, limit=1)]
    assert said == ["Cancelled.", "Resumed. Planning.", "Paused.", "Submitted."]
