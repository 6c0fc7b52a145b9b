"""Users, keys, sharing and limits, on an API with no worker."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from core.store.database import Database
from core.store.tables import Checkpoint, PlanRequest, Webhook
from tests.support.api_requests import SAMPLE, error_in
from tests.support.stack import TUNERY

pytestmark = pytest.mark.xdist_group("requests")
BODIES = {"checkpoints": {"tag": "x"}, "files": {"shared": True}, "hub-token": {"token": "hf_abc"}}


def routes(api):
    paths = httpx.get(f"{api.url}/openapi.json").json()["paths"]
    return [(verb, path[3:]) for path, item in paths.items() for verb in item if "/v1/" in path]


def request(caller, verb, path, **ids):
    body = next((body for kind, body in BODIES.items() if kind in path), {})
    if verb == "put" and path.startswith("/aliases/"):
        body = {"model": ids.get("checkpoint_id", "x")}
    url = re.sub("{(.*?)}", lambda name: ids.get(name[1], "x"), path)
    return caller.http.request(verb, url, json=body)


def owned_ids(api, owner, name):
    """One of everything that has an id. What a worker would make is put in by hand."""
    job_id, me = owner.submit(SAMPLE | {"name": f"{name}'s secret"}), owner.get("/users/me")
    with Database(f"sqlite:///{api.home}/tunery.db").write() as tx:
        stored = {"step": 1, "path": "none", "manifest": {"files": {}}, "created_at": 0}
        tx.add(Checkpoint(id=f"ckpt-{name}", job_id=job_id, **stored))
        asked = {"stage": "plan", "status": "pending", "spec": SAMPLE, "created_at": tx.now}
        tx.add(PlanRequest(id=f"plan-{name}", owner_id=me["id"], **asked))
        hook = {"url": "http://a.invalid", "events": [], "format": "tunery", "secret": ""}
        tx.add(Webhook(id=f"hook-{name}", owner_id=me["id"], created_at=0, **hook))
    return {
        "job_id": job_id,
        "model": f"ckpt-{name}",
        "file_id": owner.upload(b"mine"),
        "checkpoint_id": f"ckpt-{name}",
        "plan_id": f"plan-{name}",
        "key_id": owner.get("/keys")["data"][0]["id"],
        "user": name,
        "webhook_id": f"hook-{name}",
    }


def test_every_route_refuses_no_key_a_revoked_key_and_an_inactive_user(api):
    revoked, inactive = api.as_new_user("revoked", is_admin=True), api.as_new_user("inactive")
    [key] = revoked.get("/keys", user="me")["data"]
    assert revoked.http.delete(f"/keys/{key['id']}").json()["revoked_at"]
    api.patch("/users/inactive", is_active=False)
    keyless = api.with_key("wrong")
    del keyless.http.headers["authorization"]
    assert len(routes(api)) > 35
    for verb, path in routes(api):
        for caller in (keyless, api.with_key("wrong"), revoked, inactive):
            assert error_in(request(caller, verb, path), 401)["code"] == "invalid_api_key"
    api.patch("/users/inactive", is_active=True)
    assert inactive.get("/users/me")["name"] == "inactive"
    assert httpx.get(f"{api.url}/healthz").json() == {"status": "ok", "workers": 0}


def test_no_route_and_no_spec_reaches_what_another_user_owns(api):
    owner, other = api.as_new_user("ada"), api.as_new_user("bo")
    ids = owned_ids(api, owner, "ada") | {"name": "adas-model"}
    assert request(owner, "put", "/aliases/{name}", **ids).status_code == 200
    for verb, path in routes(api):
        answer = request(other, verb, path, **ids)
        if re.match(r"/(users|workers)(?!.*hub-token)", path) and verb != "get":
            assert error_in(answer, 403)["code"] == "forbidden"
        elif (verb, path) == ("put", "/aliases/{name}"):  # A team shares one set of names.
            assert "is taken" in error_in(answer, 409)["message"]
            assert ids["checkpoint_id"] not in answer.text
        elif "{" in path:
            assert "There is no" in error_in(answer, 404)["message"]
        elif path == "/queue":
            [entry] = [each for each in answer.json()["data"] if each["id"] == ids["job_id"]]
            assert (entry["owner"], entry["name"]) == ("ada", None)
            assert "secret" not in answer.text and SAMPLE["model"] not in answer.text
        else:
            assert not any(f'"{each}"' in answer.text for each in ids.values())

    def refused(answer, param):
        error = error_in(answer, 422)
        assert error["param"] == param and "There is no" in error["message"]

    for route in ("/jobs", "/plans"):
        for field in ("train", "eval"):
            data = SAMPLE["data"] | {field: ids["file_id"]}
            refused(other.http.post(route, json=SAMPLE | {"data": data}), f"data.{field}")
    for model in (ids["job_id"], ids["checkpoint_id"]):
        grader = {"type": "reward_model", "model": model}
        for route in ("/jobs", "/plans"):
            refused(other.http.post(route, json=SAMPLE | {"model": model}), "model")
            graded = SAMPLE | {"algorithm": {"name": "grpo", "graders": ["exact", grader]}}
            refused(other.http.post(route, json=graded), "algorithm.graders.1.model")
        asked = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
        for route, more in (("/chat/completions", {}), ("/scores", {"completions": ["a"]})):
            error = error_in(other.http.post(route, json=asked | more), 404)
            assert "There is no" in error["message"]
        refused(other.http.get("/modules", params={"model": model}), "model")
        trial = {"graders": [grader], "completion": "a"}
        refused(other.http.post("/graders/try", json=trial), "graders.0.model")
    refused(other.http.post("/keys", json={"user": "ada"}), "user")
    refused(other.http.get("/keys", params={"user": "ada"}), "user")
    assert (
        error_in(other.http.get("/jobs", params={"after": ids["job_id"]}), 422)["param"] == "after"
    )
    assert [job["id"] for job in api.get("/jobs", owner="ada")["data"]] == [ids["job_id"]]


def test_what_is_shared_can_be_read_and_built_on_and_not_changed(api):
    owner, other = api.as_new_user("cy"), api.as_new_user("di")
    ids = owned_ids(api, owner, "cy")
    job, file = f"/jobs/{ids['job_id']}", f"/files/{ids['file_id']}"
    older = other.submit(SAMPLE)
    for path in (job, file):
        assert owner.patch(path, shared=True)["shared"]
    assert other.http.get(f"{file}/content").content == b"mine"
    child = other.submit({"model": ids["job_id"], "data": {"train": ids["file_id"]}})
    first = other.get("/jobs", limit=2)
    rest = other.get("/jobs", after=older)
    assert [each["id"] for each in first["data"] + rest["data"]] == [child, older, ids["job_id"]]
    assert first["has_more"] and owner.get(job)["lineage"]["children"] == []
    for verb, path in routes(api):
        changes = verb != "get" and not path.endswith("/evaluate")  # that makes a job of one's own
        if changes and ("{job_id}" in path or "{file_id}" in path):
            assert error_in(request(other, verb, path, **ids), 403)["code"] == "forbidden"

    with other.http.stream("GET", f"{job}/events?stream=true") as stream:
        for path in (job, file):
            owner.patch(path, shared=False)
        assert b"Submitted" in stream.read()  # the stream ends, though the job has not
    assert other.http.get(job).status_code == 404


def test_a_key_is_shown_once_and_stored_hashed(api):
    user = api.as_new_user("ed")
    made = user.post("/keys", json={"name": "laptop"})
    assert api.with_key(made["secret"]).get("/users/me")["name"] == "ed"
    assert user.get("/keys")["data"][0] | {"secret": made["secret"]} == made
    assert made["secret"] not in api.http.get("/keys").text
    assert not any(made["secret"].encode() in f.read_bytes() for f in api.home.glob("tunery.db*"))


def test_the_first_admin_stays_and_a_user_goes_only_with_nothing_left(api):
    assert api.http.patch("/users/admin", json={"is_admin": False}).status_code == 409
    assert api.http.delete("/users/me").status_code == 409
    user = api.as_new_user("flo")
    assert api.http.post("/users", json={"name": "flo"}).status_code == 409
    file_id = user.upload(b"x")
    assert file_id in error_in(api.http.delete("/users/flo"), 409)["message"]
    api.http.delete(f"/files/{file_id}")
    assert api.http.delete("/users/flo").json()["deleted"]
    assert user.http.get("/jobs").status_code == 401


def test_limits_are_refused_with_their_name_and_deleting_makes_room(api):
    limits = {"max_queued_jobs": 1, "max_running_devices": 1, "max_stored_bytes": 1000}
    user = api.as_new_user("gus", limits=limits)

    def refusal(path, **given):
        error = error_in(user.http.post(path, **given), 429)
        assert error["code"] == "limit_reached"
        return error["message"]

    assert "max_running_devices" in refusal("/jobs", json=SAMPLE | {"resources": {"devices": 2}})
    job_id = user.submit(SAMPLE)
    assert "max_queued_jobs" in refusal("/jobs", json=SAMPLE)
    user.post(f"/jobs/{job_id}/cancel")
    user.submit(SAMPLE)
    assert "max_queued_jobs" in refusal(f"/jobs/{job_id}/retry")

    file_id, before = user.upload(bytes(600)), set((api.home / "files").iterdir())
    for size in (600, 200_000):
        assert "max_stored_bytes is 1,000" in refusal("/files", files={"file": bytes(size)})
    assert set((api.home / "files").iterdir()) == before
    used = user.get("/users/me")["usage"]
    assert (used["queued_jobs"], used["stored_bytes"]) == (1, 600)
    user.http.delete(f"/files/{file_id}")
    user.upload(bytes(1000))
    changed = api.patch("/users/gus", limits={"max_queued_jobs": None})
    assert changed["limits"] == limits | {"max_queued_jobs": 1000}


def test_one_idempotency_key_makes_one_job_for_each_user(api):
    user, header = api.as_new_user("hal", limits={"max_queued_jobs": 1}), {"Idempotency-Key": "k"}
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda _: user.post("/jobs", json=SAMPLE, headers=header), range(8))
        [job_id] = {answer["id"] for answer in answers}
    other_spec = user.http.post("/jobs", json=SAMPLE | {"name": "x"}, headers=header)
    assert job_id in error_in(other_spec, 409)["message"]
    assert api.post("/jobs", json=SAMPLE, headers=header)["id"] != job_id


def test_the_commands_manage_users_and_keys(api):
    def tunery(*arguments, code=0, **settings):
        environment = api.environment | {"TUNERY_URL": api.url} | settings
        done = subprocess.run(
            [*TUNERY, *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        return (done.stderr if code else done.stdout).strip()

    key = tunery("users", "add", "ivy", "--max-queued-jobs", "7")
    api.with_key(key).submit(SAMPLE | {"name": "red \x1b[31m"})
    assert re.search(r"ivy +red \\x1b\[31m +validating", tunery("queue"))
    assert "1 of 7" in tunery("users", "set", "ivy", "--max-stored-bytes", "default")
    assert "Only an admin" in tunery("users", "remove", "ivy", code=1, TUNERY_API_KEY=key)
    [key_id] = re.findall(r"key-\w+", tunery("keys", "list", TUNERY_API_KEY=key))
    tunery("keys", "revoke", key_id)
    assert api.with_key(key).http.get("/jobs").status_code == 401


def test_prometheus_metrics_count_jobs_and_requests_and_name_nobody(api):
    def scrape():
        text = httpx.get(f"{api.url}/metrics").text
        assert "job-" not in text and "admin" not in text
        families = text_string_to_metric_families(text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = scrape()
    api.get(f"/jobs/{api.submit(SAMPLE)}")
    after = scrape()
    for name in (("tunery_jobs", "validating"), ("tunery_request_seconds_count", "get_job", "200")):
        assert after[name] == before.get(name, 0) + 1
