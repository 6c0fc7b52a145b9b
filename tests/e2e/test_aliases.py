"""Aliases, id prefixes, sharing and reruns through the whole service."""

import io
import tarfile

import openai
import pytest
from playwright.sync_api import expect

from tests.support.api_requests import SAMPLE, error_in
from tests.support.browser import press
from tests.support.dashboard import browser, visit  # noqa: F401
from tunery import ConflictError

# ruff: noqa: F811
pytestmark = [pytest.mark.further, pytest.mark.xdist_group("sqlite")]
HELLO = [{"role": "user", "content": "Say cat."}]
on_sqlite = pytest.mark.parametrize("service", ["sqlite"], indirect=True)


@pytest.fixture
def trained(service, spec):
    """A user, their job that has succeeded, and its first checkpoint. `prod` and `early` name
    those two."""
    if not hasattr(service, "aliased"):
        user = service.as_new_user("namer")
        job = user.succeed(user.submit(spec(user, training={"checkpoint_every": 2}, name="first")))
        with user.client() as client:
            early = client.checkpoints(job["id"])[0]
            client.set_alias("prod", job["id"])
            client.set_alias("early", early)
        service.aliased = user, job["id"], early
    return service.aliased


@on_sqlite
def test_an_alias_works_in_the_routes_of_jobs_and_downloads(service, trained, tmp_path):
    user, job_id, early = trained
    for path in ("", "/report", "/metrics", "/events", "/checkpoints", "/artifacts"):
        assert user.get(f"/jobs/prod{path}") == user.get(f"/jobs/{job_id}{path}"), path
    assert user.get("/fine_tuning/jobs/prod")["id"] == user.get("/jobs/early")["id"] == job_id
    archive = user.http.get("/jobs/prod/artifacts/merged").content
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        assert "merged/config.json" in opened.getnames()
    assert "alias" in error_in(user.http.delete("/jobs/prod"), 409)["message"]
    error_in(user.http.delete(f"/jobs/{job_id}/checkpoints/{early.id}"), 409)

    assert [each["name"] for each in user.items("early", "artifacts")] == ["checkpoint-2"]
    for path in ("report", "artifacts/merged", "artifacts/checkpoint-4/adapter_config.json"):
        assert "step 2" in error_in(user.http.get(f"/jobs/early/{path}"), 409)["message"]
    with user.client() as client:
        weights = client.download("early", tmp_path) / "adapter_model.safetensors"
        with pytest.raises(ConflictError):
            client.download("early", tmp_path, artifact="merged")
    stored = user.artifact_path(job_id, "checkpoint-2") / weights.name
    assert weights.read_bytes() == stored.read_bytes()

    stranger = service.as_new_user("no-namer")
    assert stranger.get("/aliases")["data"] == []
    for path in ("/jobs/prod", "/aliases/prod", "/aliases/prod/history", "/models/prod"):
        assert job_id not in error_in(stranger.http.get(path), 404)["message"]
    error_in(stranger.http.post("/jobs", json=SAMPLE | {"model": "prod"}), 422)
    assert error_in(user.http.put("/aliases/a/b", json={"model": "prod"}), 422)["param"] == "name"


@on_sqlite
def test_an_alias_works_as_a_model_and_is_recorded(service, trained, spec):
    user, job_id, early = trained
    key = user.http.headers["authorization"].split()[1]
    theirs = openai.OpenAI(base_url=f"{user.url}/v1", api_key=key)
    assert {"prod", "early"} <= {model.id for model in theirs.models.list()}
    assert theirs.models.retrieve("early").step == 2

    def first_logprob(model):
        settings = {"max_tokens": 1, "temperature": 0, "logprobs": True}
        completion = theirs.chat.completions.create(model=model, messages=HELLO, **settings)
        return completion.choices[0].logprobs.content[0].logprob

    assert first_logprob("early") == first_logprob(early.id) != first_logprob("prod")
    child = spec(user, model="prod")
    assert user.post("/plans", json=child)["spec"]["model"] == job_id
    sweep = user.post(
        "/sweeps", json={"spec": child, "grid": {"training.learning_rate": [1e-3, 2e-3]}}
    )
    user.post(f"/sweeps/{sweep['id']}/cancel")
    file_id = child["data"]["train"]
    made = {
        sweep["trials"][0]["id"]: ("prod", job_id),
        theirs.fine_tuning.jobs.create(model="prod", training_file=file_id).id: ("prod", job_id),
        user.post("/jobs/early/evaluate")["id"]: ("early", early.id),
    }
    for each, (alias, model) in made.items():
        job = user.post(f"/jobs/{each}/cancel")
        used = {"param": "model", "alias": alias, "version": 1, "model": model}
        assert (job["spec"]["model"], job["resolved_aliases"]) == (model, [used])


@on_sqlite
def test_the_command_line_takes_aliases_and_prefixes(
    service, trained, tunery, monkeypatch, tmp_path
):
    user, job_id, early = trained
    monkeypatch.setenv("TUNERY_API_KEY", user.http.headers["authorization"].split()[1])
    assert tunery("alias", "set", "cli", early.id[:12], "--json").last["model"] == early.id
    assert tunery("download", "cli").out == "cli-checkpoint-2\n"
    assert tunery("alias", "set", "cli", job_id[4:12], "--json").last["model"] == job_id
    assert tunery("download", "cli", "--to", "cli", "--json").last["job_id"] == job_id
    assert "./cli" in tunery("chat", "cli", "Hello", code=1).err
    (tmp_path / "cli").rename(tmp_path / "downloaded")
    assert "cli points at its result" in tunery("show", job_id[:12]).out
    assert tunery("plan", "cli", "--json").last == tunery("plan", job_id, "--json").last

    quick = ["--detach", "--no-plan", "--json"]
    child = tunery("train", "cli", "sample:tickets", *quick).last["id"]
    assert tunery("alias", "rollback", "cli", "--json").last["model"] == early.id
    same = tunery("rerun", child[:12], *quick).last
    moved = tunery("rerun", child, "--current-aliases", *quick).last
    tunery("cancel", child, same["id"], moved["id"])
    assert (same["spec"]["model"], moved["spec"]["model"]) == (job_id, early.id)
    assert "back to version 1" in tunery("alias", "history", "cli").out

    teammate = service.as_new_user("alias-reader")
    try:
        assert "tunery share file-" in tunery("share", "cli").err
        assert teammate.get("/jobs/cli")["id"] == job_id
    finally:
        tunery("share", "cli", "--off")
    error_in(teammate.http.get("/jobs/cli"), 404)
    tunery("alias", "delete", "cli")
    assert [each["name"] for each in tunery("alias", "--json").last["data"]] == ["early", "prod"]


@on_sqlite
def test_the_dashboard_sets_rolls_back_and_deletes_an_alias_and_renames_a_job(trained, visit):
    user, job_id, early = trained
    page = visit(user, f"jobs/{job_id}?tab=checkpoints", refusals=["422"])
    press(page, "Settings")
    page.get_by_label("Name", exact=True).fill("<b>renamed</b>")
    press(page, "Save")
    expect(page.get_by_role("heading", level=1)).to_have_text("<b>renamed</b>")
    press(page, "Set alias")
    name = page.get_by_role("dialog").get_by_label("Alias", exact=True)
    name.fill("not valid")
    press(page, "Set the alias")
    expect(page.get_by_role("dialog")).to_contain_text("Choose another name")
    name.fill("web")
    press(page, "Set the alias")
    press(page, "Set an alias for checkpoint-2")
    name.fill("web")
    expect(page.get_by_role("dialog")).to_contain_text("This moves web away from")
    press(page, "Set the alias")
    press(page, "alias web: step 2", "link")
    assert user.get("/aliases/web")["model"] == early.id
    press(page, "Roll back to version 1")
    press(page, "Roll back")
    expect(page.get_by_role("table", name="History")).to_contain_text("Version 3, back to 1")
    page.get_by_role("main").get_by_role("link", name="Chat").click()
    expect(page.locator(".chat select").last).to_have_value("web")
    page.go_back()
    press(page, "Delete the alias")
    press(page, "Delete")
    expect(page.get_by_role("table", name="Aliases").locator("tbody tr")).to_have_count(2)
