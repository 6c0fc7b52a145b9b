"""A home folder that an earlier release made opens whole, and its paused jobs resume to success.

`released_homes/make.py` made it, and stored what that release's API said of each job.
"""

import hashlib
import json
from pathlib import Path
from statistics import mean

import pytest

from tests.support.released_home import unpack
from tests.support.rig import assert_same_weights
from tests.support.stack import Stack

pytestmark = [pytest.mark.further, pytest.mark.xdist_group("released home")]
ARCHIVE = Path(__file__).with_name("released_homes") / "version-1.tar.xz"
FINISHED = "finished"
NOT_SAMPLING = ["sft lora", "dpo on the finished job", "kto full", "reward lora", "diffusion lora"]
SAMPLING = ["grpo lora", "ppo full"]


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Today's service on the old home."""
    folder = unpack(ARCHIVE, tmp_path_factory.mktemp("released"))
    # From now on GRPO's grader tells no completions apart. That job fails with `nothing_trained`,
    # unless its checkpoint remembers that the grader once did.
    (folder / "graders/flat").touch()
    with Stack(folder, TUNERY_GRADER_ROOTS=str(folder / "graders")) as stack:
        yield stack.start("serve")


@pytest.fixture(scope="module")
def recorded(upgraded):
    jobs = json.loads((upgraded.folder / "jobs.json").read_text())
    assert jobs.keys() == {FINISHED, *NOT_SAMPLING, *SAMPLING}
    return jobs


def as_far_as(found, old):
    """Returns `found` without the fields that `old` lacks, since a later release may add some."""
    if isinstance(old, dict) and isinstance(found, dict):
        return {key: as_far_as(found[key], old[key]) for key in old if key in found}
    if isinstance(old, list) and isinstance(found, list) and len(old) == len(found):
        return [as_far_as(*pair) for pair in zip(found, old, strict=True)]
    return found


def assert_kept(found, old):
    assert as_far_as(found, old) == old


def resume(stack, old):
    """Runs the job to its end, and returns the metrics of the steps before and after the pause."""
    job_id, paused_at = old["job"]["id"], old["job"]["progress"]["step"]
    assert stack.get(f"/jobs/{job_id}")["status"] == "paused"
    assert_kept(stack.items(job_id, "checkpoints"), old["checkpoints"])
    stack.post(f"/jobs/{job_id}/resume")
    job = stack.succeed(job_id, seconds=280)

    assert [event["data"]["step"] for event in stack.events(job_id, "resumed")] == [paused_at]
    assert stack.get(f"/jobs/{job_id}/report")["error"] is None
    for kind in ("events", "metrics"):
        assert_kept(stack.items(job_id, kind)[: len(old[kind])], old[kind])
    steps = [step for step in stack.items(job_id, "metrics") if step["step"]]
    assert [step["step"] for step in steps] == list(range(1, job["progress"]["total_steps"] + 1))
    return steps[:paused_at], steps[paused_at:]


def test_the_finished_job_keeps_its_spec_history_report_and_artifacts(upgraded, recorded):
    old = recorded[FINISHED]
    path = f"/jobs/{old['job']['id']}"
    assert_kept(upgraded.get(path), old["job"])
    assert_kept(upgraded.get(f"{path}/report"), old["report"])
    for kind in ("events", "metrics", "checkpoints"):
        assert old[kind]
        assert_kept(upgraded.items(old["job"]["id"], kind), old[kind])
    for artifact, found in zip(
        old["artifacts"], upgraded.get(f"{path}/artifacts")["data"], strict=True
    ):
        assert_kept(found | {"files": None}, artifact | {"files": None})
        for file in artifact["files"]:
            assert file in [as_far_as(listed, file) for listed in found["files"]]
            got = upgraded.http.get(f"{path}/artifacts/{artifact['name']}/{file['name']}")
            assert hashlib.sha256(got.content).hexdigest() == file["sha256"]


@pytest.mark.parametrize("name", NOT_SAMPLING)
def test_a_paused_job_ends_as_the_releases_uninterrupted_run_did(upgraded, recorded, name):
    old = recorded[name]
    before, after = resume(upgraded, old)
    expected = [step for step in old["uninterrupted"] if step["step"]]
    for metric in ("loss", "grad_norm", "learning_rate"):
        found, wanted = ([step[metric] for step in run] for run in (before + after, expected))
        assert found == pytest.approx(wanted, rel=1e-3, abs=1e-6), metric
    export = upgraded.artifact_path(old["job"]["id"], "merged" if "full" in name else "adapter")
    # One step of these jobs moves a weight by up to 2e-3.
    assert_same_weights(export, upgraded.folder / "uninterrupted" / name, atol=1e-4)


@pytest.mark.parametrize("name", SAMPLING)
def test_a_paused_rl_job_keeps_its_reference_and_its_state(upgraded, recorded, name):
    before, after = resume(upgraded, recorded[name])
    # The KL would be 0 if the policy had gone back to its start, or had become the reference.
    assert after[0]["kl"] > 0.2 * before[-1]["kl"] > 0
    if name == "grpo lora":
        assert mean(step["flat_group_share"] for step in after) == 1
    else:  # a new value head would start again at the first step's loss
        assert after[0]["value_loss"] < (before[0]["value_loss"] + before[-1]["value_loss"]) / 2
