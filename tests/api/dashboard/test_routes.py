"""What the API has for the dashboard: its files, thinned curves, and download links."""

import json
import re
from pathlib import Path

import httpx
import pytest
from sqlalchemy import select

from core.protocol.tasks import HeldOutMeasured
from core.store import progress
from core.store.tables import Job
from tests.support.api_requests import SAMPLE, error_in
from tests.support.metrics import job_with_steps, train, writing
from tests.support.servers import wait_for

on_the_api = pytest.mark.xdist_group("requests")
FOLDER = Path(__file__).parents[3] / "api" / "dashboard"


@on_the_api
def test_the_files_are_served_under_a_strict_policy_and_tagged_by_content(api):
    page, script = httpx.get(f"{api.url}/"), httpx.get(f"{api.url}/dashboard/app.js")
    policy = page.headers["content-security-policy"]
    assert set(re.findall(r" ([^ ;]+)(?:;|$)", policy)) == {"'self'", "'none'"}
    assert "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert script.headers["content-type"].startswith("text/javascript")
    assert script.headers["x-content-type-options"] == "nosniff"
    assert script.headers["cache-control"] == "no-cache"
    for tag, status in ((script.headers["etag"], 304), (page.headers["etag"], 200)):
        assert httpx.get(script.url, headers={"If-None-Match": tag}).status_code == status
    for name in ("nothing.js", "%2e%2e/app.py", "lib"):
        error_in(httpx.get(f"{api.url}/dashboard/{name}"), 404)


@on_the_api
def test_the_dashboard_is_served_what_each_algorithm_declares(api):
    module = httpx.get(f"{api.url}/dashboard/lib/algorithms.js")
    assert module.headers["content-type"].startswith("text/javascript")
    declared = json.loads(module.text.removeprefix("export const ALGORITHMS = ").rstrip(";\n"))
    assert (declared["dpo"]["title"], declared["evaluate"]["title"]) == ("DPO", "Evaluation")
    assert [name for name in declared if not declared[name]["trains"]] == [
        "merge",
        "evaluate",
        "predict",
    ]
    assert declared["reward"]["head"] == "score"


def test_no_script_writes_markup():
    scripts = [path for path in FOLDER.rglob("*.js") if "vendor" not in path.parts]
    sinks = re.compile(r"(inner|outer|Adjacent)HTML|document\.write", re.IGNORECASE)
    assert len(scripts) > 30 and [path for path in scripts if sinks.search(path.read_text())] == []


@on_the_api
def test_thinned_curves_keep_spikes_gaps_and_held_out_measures(api):
    losses = [1.0] * 5001
    losses[4096], losses[4097], losses[4098], losses[5000] = 65.0, -31.0, None, None
    losses[4992:5000] = [None] * 8
    job_id = job_with_steps(api, losses)
    with writing(api) as tx:
        job = tx.scalars(select(Job).filter_by(id=job_id)).one()
        for step, loss in ((0, 9.0), (70, 8.0)):
            progress.record(tx, None, job, HeldOutMeasured(step=step, loss=loss), keep_last=1)

    whole = api.get(f"/jobs/{job_id}/curves", points=100)
    loss = whole["curves"]["loss"]
    assert (whole["width"], whole["last_step"]) == (64, 5001)
    assert loss["step"] == [*range(64, 5001, 64), 5001]
    assert (loss["min"][64], loss["max"][64], loss["mean"][64]) == (-31, 65, pytest.approx(95 / 63))
    assert loss["mean"][:64] == [1] * 64 and loss["mean"][-1] is None
    held_out = whole["curves"]["eval_loss"]
    assert (held_out["step"], held_out["mean"]) == ([0, 70], [9, 8])

    near = api.get(f"/jobs/{job_id}/curves", after=4095, until=4099)
    assert (
        near["curves"]["loss"]["mean"] == [1, 65, -31, None] and "eval_loss" not in near["curves"]
    )
    beyond = api.get(f"/jobs/{job_id}/curves", after=6001, points=2, width=2)
    assert (beyond["curves"], beyond["last_step"]) == ({}, 6001)
    train(api, job_id, [1.0], after=5001)
    assert api.get(f"/jobs/{job_id}/curves", after=5001)["revision"] == whole["revision"]
    train(api, job_id, [2.0], after=10, is_resumed=True)
    assert api.get(f"/jobs/{job_id}/curves")["revision"] != whole["revision"]


def test_a_short_curve_is_the_metrics_on_each_database(service, finished):
    metrics = service.items(finished["id"], "metrics")
    loss = service.get(f"/jobs/{finished['id']}/curves")["curves"]["loss"]
    assert (loss["step"], loss["mean"]) == ([1, 2, 3, 4, 5, 6], [each["loss"] for each in metrics])


@on_the_api
def test_a_link_opens_one_download_for_a_while_and_dies_with_its_key(api):
    owner, other = api.as_new_user("linker"), api.as_new_user("stranger")
    path, second = (f"/v1/files/{owner.upload(content)}/content" for content in (b"one", b"two"))

    def link(caller, **more):
        return api.url + caller.post("/links", json={"path": path} | more)["url"]

    url, brief = link(owner), link(owner, expires_in=1)
    assert httpx.get(url).content == b"one"
    assert httpx.get(url, headers={"Range": "bytes=1-"}).content == b"ne"
    key_id, expiry, signature = url.split("link=")[1].split(".")
    for changed in (
        url.replace(path, second),
        url.replace(path, "/v1/keys"),
        url.replace(expiry, str(int(expiry) + 1)),
        url.replace(key_id, "key-admin"),
        url.replace(signature, "é"),
    ):
        assert "link" in error_in(httpx.get(changed), 401)["message"]
    error_in(httpx.delete(url), 401)
    error_in(httpx.get(link(other)), 404)
    assert error_in(owner.http.post("/links", json={"path": "/v1/keys"}), 422)["param"] == "path"
    wait_for(lambda: httpx.get(brief).status_code == 401, "the link to expire")
    owner.http.delete(f"/keys/{key_id}")
    error_in(httpx.get(url), 401)


@on_the_api
def test_the_end_of_an_empty_log_is_empty(api):
    answer = api.http.get(f"/jobs/{api.submit(SAMPLE)}/logs", headers={"Range": "bytes=-4096"})
    assert (answer.status_code, answer.content) == (200, b"")
