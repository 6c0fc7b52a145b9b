"""Id prefixes, renaming and reruns, against an API with no worker."""

import pytest

from core.store import jobs
from tests.support.api_requests import SAMPLE, error_in
from tests.support.metrics import writing
from tests.support.store_steps import submit

pytestmark = pytest.mark.xdist_group("requests")


def test_a_prefix_must_be_unique_among_the_jobs_that_one_can_see(tunery, api, monkeypatch):
    user = api.as_new_user("abbreviator")
    ids = [f"job-{digits:0<24}" for digits in ("abcd11", "abcd12", "abcd111")]
    unused = iter(ids)
    monkeypatch.setattr(jobs, "new_id", lambda _: next(unused))
    with writing(api) as tx:
        for owner in ("abbreviator", "abbreviator", "admin"):
            submit(tx, owner, name="like job-abcd11")
    monkeypatch.setenv("TUNERY_API_KEY", user.http.headers["authorization"].split()[1])
    for typed in ("job-abcd11", "abcd11", ids[0][4:]):
        assert tunery("show", typed, "--json").last["id"] == ids[0]
    refusal = tunery("cancel", ids[0], "abcd1", "--json", code=1).last["error"]
    assert refusal["code"] == "ambiguous_name" and ids[1] in refusal["message"]
    assert ids[2] not in refusal["message"] and user.get(f"/jobs/{ids[0]}")["status"] != "cancelled"
    assert "no job 'job-abcd13'" in tunery("show", "abcd13", code=1).err
    error_in(user.http.get("/jobs/job-abcd11"), 404)

    file_id = user.upload(b"rows")
    arguments = ["abcd11", file_id[:10], "--baseline", "job-abcd12", "--detach", "--no-plan"]
    spec = tunery("evaluate", *arguments, "--json").last["submitted_spec"]
    assert [spec["model"], spec["algorithm"]["baseline"]] == ids[:2]
    assert spec["data"]["eval"] == file_id
    given = "{model: job-abcd12, algorithm: merge, metadata: {model: job-abcd12}}"
    spec = tunery("submit", "-", "--no-plan", "--json", stdin=given).last["submitted_spec"]
    assert (spec["model"], spec["metadata"]["model"]) == (ids[1], "job-abcd12")


def test_sharing_a_job_names_the_uploads_of_its_mix_that_are_still_private(tunery, api):
    first, second, held_out = (api.upload(rows) for rows in (b"one", b"two", b"three"))
    data = {"train": [first, {"file": second, "weight": 2}], "eval": held_out}
    job_id = api.submit(SAMPLE | {"data": data})
    hint = tunery("share", job_id).err
    assert all(file_id in hint for file_id in (first, second, held_out))
    assert tunery("share", job_id, first, second, held_out).err == ""
    tunery("share", "--off", job_id, first, second, held_out)


def test_a_rerun_has_the_jobs_spec_and_present_name_and_leaves_its_sweep(tunery, api):
    given = SAMPLE | {"name": "old", "metadata": {"sweep": "sweep-1", "team": "a"}}
    job_id = api.submit(given | {"training": {"learning_rate": 1e-3, "seed": 7}})
    renamed = tunery("rename", job_id, "Tickets, v2 ✓", "--json").last
    assert renamed["name"] == renamed["spec"]["name"] == "Tickets, v2 ✓"
    assert [job["id"] for job in api.get("/jobs", name=renamed["name"])["data"]] == [job_id]
    api.patch(f"/jobs/{job_id}", priority="low")
    again = tunery("rerun", job_id, "--lr", "2e-3", "--detach", "--no-plan", "--json").last
    assert again["submitted_spec"] == SAMPLE | {
        "name": renamed["name"],
        "metadata": {"team": "a"},
        "training": {"learning_rate": 2e-3, "seed": 7},
        "resources": {"priority": "low"},
    }
    assert tunery("rename", job_id, "", "--json").last["name"] is None
    for name in ("", "x" * 201, "a\0b"):
        assert (
            error_in(api.http.patch(f"/jobs/{job_id}", json={"name": name}), 422)["param"] == "name"
        )
