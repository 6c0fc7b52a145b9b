"""Sweeps through the real service: the API, the client, the command line and the dashboard."""

import json
import os
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, visits
from tests.support.rig import assert_same_weights
from tests.support.servers import wait_for
from tests.support.stack import TUNERY, Stack
from tests.support.tiny import echo_rows, jsonl
from tunery import InvalidRequestError, NotFoundError, TuneryError

RATE = "training.learning_rate"
SAMPLE = {"model": "some/model", "data": {"train": {"sample": "tickets"}}}


@pytest.mark.xdist_group("requests")
def test_a_sweep_is_its_owners_and_is_refused_or_cancelled_whole(api):
    client = api.as_new_user("sweeper", limits={"max_queued_jobs": 6}).client()
    sweep = client.submit_sweep(SAMPLE)
    assert [trial.outcome for trial in sweep.trials] == ["competing"] * 5
    assert {job.id for job in client.jobs(metadata={"sweep": sweep.id})} == {
        trial.id for trial in sweep.trials
    }
    with pytest.raises(NotFoundError):
        api.as_new_user("bystander").client().sweep(sweep.id)
    with pytest.raises(TuneryError, match="max_queued_jobs"):
        client.submit_sweep(SAMPLE)
    with pytest.raises(InvalidRequestError) as refused:
        client.submit_sweep(SAMPLE | {"algorithm": {"name": "dpo", "beta": -1}})
    assert refused.value.param == "spec.algorithm.beta"
    assert len([*client.jobs()]) == 5 and [each.id for each in client.sweeps()] == [sweep.id]
    assert client.cancel_sweep(sweep).status == "cancelled"
    assert {job.status for job in client.jobs()} == {"cancelled"}
    with pytest.raises(TuneryError, match="cancelled"):
        client.wait_for_sweep(sweep)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_sweep_survives_a_kill_and_its_winner_has_the_weights_of_a_plain_job(
    tmp_path, model_root, tiny
):
    with Stack(tmp_path, model_root, HF_HUB_OFFLINE="1") as stack:
        stack.start("api").start("worker")
        (data := tmp_path / "rows.jsonl").write_bytes(jsonl(echo_rows(200)))
        flags = ["--max-steps", "16", "--lr", "1e-6,1e-5,1e-4,1e-3,1e-2", "--detach", "--json"]
        [submitted] = tunery(stack, "tune", tiny(), data, *flags)
        sweep_id = submitted["id"]
        wait_for(lambda: stack.get(f"/sweeps/{sweep_id}")["rounds_done"], "the first round", 300)
        for name in ("worker", "api"):
            stack.processes[name].kill()
            stack.processes[name].wait()
        stack.start("api").start("worker")

        sweep = tunery(stack, "watch", sweep_id, "--json")[-1]
        winner, *losers = trials = sweep["trials"]
        assert (sweep["status"], sweep["best"]) == ("succeeded", winner["id"])
        assert [trial["settings"][RATE] for trial in trials] == [1e-2, 1e-3, 1e-4, 1e-5, 1e-6]
        assert [trial["step"] for trial in trials] == [16, 16, 8, 4, 4]
        assert [finding["code"] for finding in sweep["findings"]] == ["edge_of_grid"]
        assert winner["value"] == pytest.approx(sweep["report"]["held_out"]["after"], rel=1e-4)
        for loser in losers:
            names = {artifact["name"] for artifact in stack.items(loser["id"], "artifacts")}
            assert not names & {"adapter", "merged"}

        plain = stack.submit(
            stack.get(f"/jobs/{winner['id']}")["submitted_spec"] | {"metadata": {}}
        )
        stack.succeed(plain)
        assert_same_weights(*(stack.artifact_path(id, "adapter") for id in (plain, winner["id"])))

        with chromium() as browser, visits(browser) as visit:
            page = visit(stack, f"compare?sweep={sweep_id}")
            rows = page.get_by_role("table", name="Ranking").locator("tbody tr")
            expect(rows).to_have_count(5)
            expect(rows.first).to_contain_text("learning_rate=0.01")
            expect(rows.first).to_contain_text("Best")
            expect(page.get_by_text("at the edge of the grid")).to_be_visible()


def tunery(stack, *arguments):
    """Runs a command beside the service, and returns the JSON objects that it prints."""
    environment = os.environ | {"TUNERY_HOME": str(stack.home)}
    command = [*TUNERY, *map(str, arguments)]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert printed.returncode == 0, printed.stderr
    return [json.loads(line) for line in printed.stdout.splitlines()]
