"""Fetching a model from a hub that is busy, broken or out of reach."""

import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download

from core.errors import TuneryError
from core.models import hub as hub_module
from core.models import sources
from core.protocol.tasks import Access
from core.stages.dispatch import run_stage
from tests.support.download_hub import BROKEN, COMMIT, NAME, DownloadHub
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl

WEIGHTS = "model.safetensors"
BESIDE = ["LICENSE", "LICENSE.txt", "README.md", ".gitattributes", "model.gguf", "original/a.json"]


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny(), tmp_path / "repository")
    (folder / "original").mkdir()
    for name in BESIDE:
        (folder / name).write_text(f"This is {name}.")
    with DownloadHub(folder) as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        server.waits = []
        clock = SimpleNamespace(sleep=server.waits.append, monotonic=hub_module.time.monotonic)
        monkeypatch.setattr(hub_module, "time", clock)
        yield server


def resolve(name=NAME, revision=None):
    return sources.resolve(name, revision, Access(), "model")


def refusal(function, *arguments):
    with pytest.raises(TuneryError) as raised:
        function(*arguments)
    return raised.value


def test_an_export_gets_every_top_level_file_but_weights_and_the_card(hub, tiny):
    source = resolve()
    [weights] = sources.weight_files(source)
    assert weights.read_bytes() == hub.files[WEIGHTS]
    own = {path.name for path in tiny().iterdir()} - {WEIGHTS}
    assert {path.name for path in sources.side_files(source)} == own | {"LICENSE", "LICENSE.txt"}
    assert {path.name for path in sources.side_files(sources.local(tiny()))} == own
    assert not [path for _, path in hub.requests if path.endswith((".gguf", "a.json"))]


@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("outage", ["offline", 503])
def test_a_cached_model_is_used_without_its_licence(hub, rig, monkeypatch, outage, revision):
    folder = sources.with_weights(resolve())
    for name in ("LICENSE", "LICENSE.txt"):
        (folder / name).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    hub.faults["GET", ""] = [503] * 100
    plan = rig.plan(NAME, revision=revision)
    assert sources.with_weights(plan.start.base) == folder and not hub.waits
    assert "LICENSE" not in {path.name for path in sources.side_files(plan.start.base)}


def test_a_cached_model_without_its_template_is_completed_or_refused(hub, monkeypatch):
    template = sources.with_weights(resolve()) / "chat_template.jinja"
    template.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "lacks chat_template.jinja" in refusal(resolve).message
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert resolve().revision == COMMIT and template.is_file()


def test_a_busy_hub_is_asked_again_after_the_time_that_it_names(hub):
    hub.faults["GET", "/revision/main"] = [503, 429]
    assert resolve().revision == COMMIT and hub.waits == [1, 3]


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_hub_that_stays_down_is_not_reported_as_a_missing_model(hub, status):
    hub.faults["GET", "/revision/main"] = [status] * 100
    error = refusal(resolve)
    assert error.code == "download_failed" and f"HTTP {status}" in error.message
    assert len(hub.waits) == len(hub_module.SHORT_WAITS)


def test_a_missing_model_is_refused_at_once(hub):
    assert refusal(resolve, "ada/other").code == "model_not_found" and not hub.waits


def test_a_broken_download_is_retried_and_its_progress_reported(hub, rig):
    plan, notes = rig.plan(NAME), []
    hub.faults["GET", WEIGHTS] = [BROKEN, 502]
    outcome = run_stage("download", plan.model_dump(mode="json"), notes.append, lambda: False)
    assert outcome.kind == "finished" and hub.waits == [2, 4]
    assert sources.weight_files(plan.start.base)[0].read_bytes() == hub.files[WEIGHTS]
    assert [note.type for note in notes].count("download_retry") == 2
    size = len(hub.files[WEIGHTS])
    assert notes[0].data == {"model": NAME, "bytes": 0, "total_bytes": size}
    assert notes[-1].data["bytes"] == size and "100%" in notes[-1].message


def test_a_download_that_keeps_breaking_says_so(hub):
    hub.faults["GET", WEIGHTS] = [BROKEN] * 100
    assert refusal(sources.with_weights, resolve()).code == "download_failed"


def test_the_download_counts_against_free_disk(hub, rig):
    def outcome(free):
        task = rig.plan_task(NAME).model_copy(update={"free_disk_bytes": free, "home": rig.folder})
        return run_stage("plan", task.model_dump(mode="json"), print, lambda: False)

    needed = rig.plan(NAME).disk_bytes + len(hub.files[WEIGHTS])
    assert outcome(needed).kind == "finished" and outcome(needed - 1).code == "disk_full"
    sources.with_weights(resolve())
    assert outcome(needed - 1).kind == "finished"


def test_a_pinned_model_of_which_only_the_config_is_cached_is_completed(hub):
    hf_hub_download(NAME, "config.json", revision=COMMIT)
    assert (sources.small_files(resolve(revision=COMMIT)) / "tokenizer.json").is_file()


@pytest.mark.slow
def test_a_job_shows_its_download_and_survives_a_broken_one(hub, tmp_path):
    hub.faults["GET", WEIGHTS] = [BROKEN]
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
    with Stack(tmp_path, **settings) as stack:
        data = {"train": stack.start("serve").upload(jsonl(echo_rows()))}
        job_id = stack.submit({"model": NAME, "data": data, "training": {"max_steps": 2}})
        stack.succeed(job_id)
        assert len(stack.events(job_id, "download_retry")) == 1
        assert "100%" in stack.events(job_id, "download")[-1]["message"]
        assert (stack.artifact_path(job_id, "merged") / "LICENSE").is_file()
