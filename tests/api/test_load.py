"""Stored rows cannot break a list, polls take the short way, and plans can be cancelled."""

import json
import subprocess
from contextlib import ExitStack

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select

from api.schemas.jobs import JobView
from core.errors import TuneryError
from core.spec.job import JobSpec
from core.spec.stored import from_stored
from core.store import plans
from core.store.database import Database
from core.store.tables import PlanRequest
from tests.support.servers import wait_for
from tests.support.stack import TUNERY, Stack
from tests.support.store_steps import SPEC, add_worker


def database_of(stack):
    url = stack.environment.get("TUNERY_DATABASE_URL", f"sqlite:///{stack.home}/tunery.db")
    return Database(url.replace("postgresql:", "postgresql+psycopg:"))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"algorithm": "dpo", "quantization": "int8", "trackers": ["tensorboard", "mlflow"]},
        {"algorithm": {"name": "ppo", "graders": ["exact", "exact", {"type": "length", "max": 3}]}},
        {"algorithm": {"name": "evaluate", "objective": "kto"}},
        {"lora": None, "training": {"keep_best": {}}, "evaluation": {"graders": ["json"]}},
    ],
)
def test_a_stored_spec_reads_as_the_validated_one(fields):
    spec = JobSpec.model_validate(SPEC | fields)
    for stored in (spec.as_submitted(), spec.model_dump(mode="json")):
        read = from_stored(JobSpec, stored)
        assert read.model_dump_json(warnings="error") == spec.model_dump_json()
        assert read.algorithm == spec.algorithm


def test_a_row_that_todays_rules_refuse_is_shown_whole(service, finished):
    def store(change):
        with database_of(service).write() as tx:
            row = tx.scalars(select(PlanRequest).filter_by(job_id=finished["id"])).one()
            before, row.result = row.result, change(json.loads(json.dumps(row.result)))
            return before, row.result

    def spoil(plan):
        plan["spec"]["training"]["max_length"] = 20_000_000
        del plan["spec"]["training"]["keep_epochs"], plan["reward_models"]  # as if added since
        return plan

    sound, spoilt = store(spoil)
    try:
        [listed] = service.get("/jobs", name="first", limit=100)["data"][-1:]
        assert listed == service.get(f"/jobs/{finished['id']}")
        assert service.get("/fine_tuning/jobs", limit=100)["data"]
    finally:
        store(lambda _: sound)
    assert listed["spec"]["training"] == finished["spec"]["training"] | {"max_length": 20_000_000}
    assert listed["plan"] | {"spec": None} == finished["plan"] | {"spec": None}
    with pytest.raises(TuneryError, match="16777216") as refusal:
        plans.check_result(spoilt)
    assert refusal.value.param == "training.max_length"


def test_a_context_beyond_the_limit_breaks_no_list(embedded, spec):
    overrides = {"max_position_embeddings": 20_000_000}
    given = spec(embedded, training={"whole_context": True}, config_overrides=overrides)
    job_id = embedded.submit(given)
    job = embedded.wait(job_id)
    assert embedded.get("/jobs")["data"][0]["id"] == job_id
    assert (job["plan"], job["error"]["param"]) == (None, "training.max_length")


def test_a_poll_gets_what_its_route_would_answer(service, finished):
    job, stranger = f"/jobs/{finished['id']}", service.as_new_user("poller")
    [_, second, *_] = service.items(finished["id"], "events")
    # The short way takes only the usual spelling of the scheme.
    by_route = {"Authorization": service.http.headers["authorization"].replace("Bearer", "bearer")}
    for url in (
        *(job, f"{job}/metrics", f"{job}/metrics?after=2&limit=3", f"{job}/metrics?limit=0"),
        *(f"{job}/events", f"{job}/events?limit=2&after={second['id']}", f"{job}/events?after=2"),
        *("/queue?limit=10001", "/jobs/job-unknown"),
    ):
        quick, routed = service.http.get(url), service.http.get(url, headers=by_route)
        assert (quick.status_code, quick.text) == (routed.status_code, routed.text)
        assert quick.headers["content-type"] == routed.headers["content-type"]
    assert JobView.model_validate(service.get(job)).model_dump(mode="json") == service.get(job)
    for url in (job, f"{job}/metrics", f"{job}/events"):
        assert stranger.http.get(url).status_code == 404
        assert service.with_key("wrong").http.get(url).status_code == 401


def test_plans_are_listed_and_cancelled_by_their_owner_or_by_hanging_up(tmp_path):
    with Stack(tmp_path, TUNERY_PLAN_WAIT_SECONDS="1", TUNERY_MAX_OPEN_PLANS="1") as admin:
        ada, bob = admin.start("api").as_new_user("ada"), admin.as_new_user("bob")
        with database_of(admin).write() as tx:
            add_worker(tx)  # it never takes a plan
        plan_id, client = ada.http.post("/plans", json=SPEC).json()["id"], ada.client()
        assert ada.http.post("/plans", json=SPEC).status_code == 429
        job_id = bob.submit(SPEC)
        [own] = client.plans()
        assert (own.id, own.owner, own.model, own.status) == (plan_id, "ada", "a/b", "pending")
        assert [plan.job_id for plan in admin.client().plans()] == [job_id, None]
        assert bob.http.post(f"/plans/{plan_id}/cancel").status_code == 404
        assert client.cancel_plan(plan_id).status == "cancelled"
        assert ada.http.get(f"/plans/{plan_id}").json()["error"]["code"] == "cancelled"
        with pytest.raises(httpx.ReadTimeout):
            ada.http.post("/plans", json=SPEC, timeout=0.3)
        wait_for(lambda: [p.status for p in client.plans()] == ["cancelled"] * 2, "the cancel", 20)
        command = [*TUNERY, "plans"]
        listed = subprocess.check_output(command, env=admin.environment, text=True)
        assert job_id in listed and plan_id not in listed


@pytest.mark.slow
def test_several_processes_share_a_port_their_metrics_and_one_sweeper(tmp_path, model_root, spec):
    with Stack(tmp_path, model_root, TUNERY_API_PROCESSES="2") as stack, ExitStack() as cleanup:
        first = psutil.Process(stack.start("api").processes["api"].pid)

        def children():
            lines = {each: each.as_dict(["cmdline"])["cmdline"] for each in first.children()}
            return [each for each, line in lines.items() if "spawn_main" in str(line)]

        def ask(path):
            """Asks over a new connection, which either process may take."""
            return httpx.get(f"{stack.url}{path}", headers=stack.http.headers, timeout=120)

        wait_for(lambda: len(children()) == 2, "both children")
        for asleep in children():  # so that each answers once
            asleep.suspend()
            ask("/v1/queue").raise_for_status()
            asleep.resume()
        samples = [
            s for f in text_string_to_metric_families(ask("/metrics").text) for s in f.samples
        ]
        counts = [s for s in samples if s.name == "tunery_request_seconds_count"]
        assert [s.value for s in counts if s.labels["route"] == "list_queue"] == [2]
        pids = {int(s.labels["pid"]) for s in samples if s.name == "process_cpu_seconds_total"}
        assert pids >= {first.pid, *(child.pid for child in children())}

        killed = children()[0]
        killed.kill()
        wait_for(lambda: len(set(children()) - {killed}) == 2, "a new child")
        job = stack.start("worker").succeed(stack.submit(spec(stack, trackers=["tensorboard"])))
        said = {
            "model": job["id"],
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 2,
        }
        assert stack.post("/chat/completions", json=said)["usage"]["completion_tokens"]
        wait_for(lambda: stack.get(f"/jobs/{job['id']}")["trackers"][0]["step"] == 4, "the tracker")

        orphans = children()
        for orphan in orphans:
            cleanup.callback(lambda each=orphan: each.is_running() and each.kill())
        first.kill()
        wait_for(lambda: not any(map(is_alive, orphans)), "the children to follow", 30)


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
