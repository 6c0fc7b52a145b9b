"""Who may serve a job's graders, and what the routes refuse."""

import pytest

from tests.support.api_requests import SAMPLE, error_in

pytestmark = pytest.mark.xdist_group("requests")
GRADED = SAMPLE | {"evaluation": {"graders": [{"type": "client", "name": "sql"}]}}
SHA256 = "a" * 64


def offer(job_id, name="grader/sql"):
    return {"jobs": [job_id], "handlers": {name: SHA256}}


def test_only_a_jobs_owner_may_serve_it(api):
    owner, other = api.as_new_user("serves"), api.as_new_user("looks-on")
    job_id = owner.submit(GRADED)
    error_in(other.http.post("/connections", json=offer(job_id)), 404)
    owner.patch(f"/jobs/{job_id}", shared=True)
    path = f"/connections/{owner.post('/connections', json=offer(job_id))['id']}"
    for caller in (other, api):
        refusal = error_in(caller.http.post("/connections", json=offer(job_id)), 403)
        assert "Only the owner" in refusal["message"]
        for answer in (
            caller.http.post(f"{path}/calls", json={}),
            caller.http.post(f"{path}/results", json={}),
            caller.http.delete(path),
        ):
            error_in(answer, 404)
    assert owner.get(f"/jobs/{job_id}")["code_hashes"] == {"grader/sql": SHA256}
    owner.post(f"/jobs/{job_id}/cancel")
    owner.http.delete(f"/jobs/{job_id}").raise_for_status()
    assert owner.post(f"{path}/calls", json={})["is_finished"]
    owner.http.delete(path).raise_for_status()
    assert not (api.home / path[1:]).exists()


def test_a_wrong_name_or_id_is_refused_with_its_fix(api):
    user = api.as_new_user("mistypes")
    job_id = user.submit(GRADED)
    refusal = error_in(user.http.post("/connections", json=offer(job_id, "grader/sqll")), 422)
    assert "no grader 'sqll'" in refusal["message"] and "Did you mean 'sql'?" in refusal["message"]
    path = f"/connections/{user.post('/connections', json=offer(job_id))['id']}"
    posted = user.http.post(f"{path}/results", json={"results": [{"id": "../x-1", "result": 1}]})
    assert "not the id of a call" in error_in(posted, 422)["message"]
    assert not any(user.post(f"{path}/calls", json={"wait": False}).values())
    user.post(f"/jobs/{job_id}/cancel")
