"""Two users, a gated model and the disk, through the service, its commands and its pages."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from core.store.encryption import KEY_FILE
from tests.support.api_requests import error_in
from tests.support.browser import press
from tests.support.dashboard import browser, visit  # noqa: F401
from tests.support.gated_hub import ADA, BOB, GatedHub
from tests.support.stack import TUNERY, Stack
from tests.support.tiny import echo_rows, jsonl

pytestmark = [pytest.mark.further, pytest.mark.xdist_group("box")]
MODEL = "ada/gated"


@pytest.fixture(scope="module")
def stack(tmp_path_factory, tiny):
    """A service on which Ada has stored her token, trained on a gated model and shared the job."""
    folder = tmp_path_factory.mktemp("box")
    with GatedHub() as hub:
        hub.add(MODEL, {path.name: path.read_bytes() for path in tiny().iterdir()}, "gated")
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "0"}
        with Stack(folder, HF_TOKEN="", **settings) as stack:
            stack.start("serve")
            stack.hub, stack.ada, stack.bob = hub, *map(stack.as_new_user, ("ada", "bob"))
            assert "stored" in run(stack.ada, "hub-token", "set", input=f"{ADA}\n").stdout
            stack.job_id = stack.ada.succeed(stack.ada.submit(spec_of(stack.ada)), 600)["id"]
            stack.ada.patch(f"/jobs/{stack.job_id}", shared=True)
            yield stack


def run(user, *arguments, **options):
    key = user.http.headers["authorization"].split()[1]
    environment = user.environment | {"TUNERY_URL": user.url, "TUNERY_API_KEY": key}
    return subprocess.run(
        [*TUNERY, *arguments], env=environment, capture_output=True, text=True, **options
    )


def spec_of(user, model=MODEL):
    training = {"max_steps": 2, "checkpoint_every": 1, "learning_rate": 4e-3}
    data = {"train": user.upload(jsonl(echo_rows(20)))}
    return {"model": model, "data": data, "training": training}


def chat(user, model):
    asked = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    return user.http.post("/chat/completions", json=asked)


def test_a_model_that_ada_has_cached_and_loaded_stays_closed_to_bob(stack):
    ada, bob, job_id = stack.ada, stack.bob, stack.job_id
    assert (MODEL, "model.safetensors", ADA) in stack.hub.downloads
    [snapshot] = stack.folder.glob("hf/hub/*/snapshots/*")
    for model in (MODEL, job_id):
        assert chat(ada, model).status_code == 200
        assert error_in(chat(bob, model), 422)["code"] == "model_gated"
    for model in (MODEL, job_id, str(snapshot)):
        refusal = error_in(bob.http.post("/plans", json=spec_of(bob, model)), 422)
        assert refusal["code"] == "model_gated" and "tunery hub-token set" in refusal["message"]
    merged = f"/jobs/{job_id}/artifacts/merged"
    for path in (merged, f"{merged}/model.safetensors"):
        assert "gated" in error_in(bob.http.get(path), 403)["message"]
    assert bob.http.get(f"/jobs/{job_id}/artifacts/adapter").status_code == 200
    assert bob.get("/disk")["cache"] == []

    stack.hub.repositories[MODEL].readers += (BOB,)
    bob.client().set_hub_token(BOB)
    assert chat(bob, job_id).status_code == bob.http.get(merged).status_code == 200
    assert bob.client().delete_hub_token().status == "none"
    assert error_in(chat(bob, job_id), 422)["code"] == "model_gated"


def test_the_token_is_never_shown_or_written_and_a_lost_key_is_named(stack):
    ada, key = stack.ada, stack.home / KEY_FILE
    on_the_line = run(ada, "hub-token", "set", BOB)
    assert on_the_line.returncode == 2 and BOB not in on_the_line.stderr + on_the_line.stdout
    for wrong in (f"Bearer {BOB}", "", "hf_\0", "tk-" + "a" * 43):
        refused = ada.http.put("/users/me/hub-token", json={"token": wrong})
        assert error_in(refused, 422)["param"] == "token" and BOB not in refused.text
    error_in(stack.bob.http.get("/users/ada/hub-token"), 404)
    assert set(stack.get("/users/ada/hub-token")) == {"object", "user", "status", "created_at"}
    written = (path for path in stack.folder.rglob("*") if path.is_file())
    assert [path for path in written if ADA.encode() in path.read_bytes()] == []

    aside = key.rename(stack.folder / "aside")
    try:
        assert ada.client().hub_token().status == "unreadable"
        for refused in (chat(ada, MODEL), ada.http.post("/plans", json=spec_of(ada))):
            assert KEY_FILE in error_in(refused, 422)["message"]
    finally:
        aside.rename(key)
    assert ada.client().hub_token().status == "stored"


def test_the_commands_and_the_pages_show_the_disk_and_free_it(stack, visit):  # noqa: F811
    ada, job_id = stack.ada, stack.job_id
    shown = run(stack, "du").stdout
    assert all(word in shown for word in (job_id, "ada", "bob", MODEL))
    assert "bob" not in run(ada, "du").stdout
    error_in(ada.http.post("/disk/prune", json={"dry_run": False, "kinds": ["cache"]}), 403)
    assert stack.bob.client().prune(dry_run=False, older_than_days=0).removed == []
    dry_run = ("prune", "--dry-run", "--older-than-days", "0")
    assert "This would free" in run(stack, *dry_run, "--only", "checkpoints").stdout
    planned = json.loads(run(stack, *dry_run, "--json").stdout)
    assert {item["kind"] for item in planned["removed"]} == {"checkpoints"}

    before = ada.client().disk_usage().bytes
    page = visit(ada, "disk")
    expect(page.get_by_role("table", name="By job")).to_contain_text(job_id)
    expect(page.get_by_role("table", name="Model cache")).to_contain_text(MODEL)
    press(page, "Prune")
    page.get_by_label("Older than, in days").fill("0")
    press(page, "Show what would go")
    page.get_by_role("button", name="Remove").click()
    expect(page.get_by_role("heading", name=re.compile("^Removed"))).to_be_visible()
    assert before - ada.client().disk_usage().bytes == planned["bytes"] > 0
    assert chat(ada, job_id).status_code == 200

    press(page, "Keys", "link")
    press(page, "Remove the token")
    press(page, "Remove")
    press(page, "Add a token")
    page.get_by_label("Token", exact=True).fill(ADA)
    press(page, "Store it")
    expect(page.get_by_role("button", name="Replace the token")).to_be_visible()
    assert ADA not in page.content() and chat(ada, MODEL).status_code == 200
