"""What one user's token has put in the shared cache is not thereby open to another."""

from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

from core.data.readers.hub import read_hub
from core.errors import TuneryError
from core.models import hub_access, hub_records, sources
from core.protocol.tasks import Access
from core.spec.data import HubData
from tests.support.gated_hub import ADA, BOB, MODEL_FILES, gated_hub  # noqa: F401

REFUSALS = {"gated": "model_gated", "private": "model_not_found"}


@pytest.fixture
def hub(gated_hub):  # noqa: F811
    return gated_hub


def fetch(hub, token, name, revision=None, roots=()):
    hub.act_as(token)
    source = sources.resolve(name, revision, Access(model_roots=list(roots)), "model")
    assert sources.weight_files(source)
    return source


def refusal(function, *arguments, **options):
    with pytest.raises(TuneryError) as raised:
        function(*arguments, **options)
    return raised.value.code


@pytest.mark.parametrize("visibility", REFUSALS)
def test_a_cached_model_opens_only_for_those_whom_the_hub_lets_in(hub, visibility):
    name, code = hub.add("ada/closed", visibility=visibility), REFUSALS[visibility]
    assert refusal(fetch, hub, BOB, name) == code
    source = fetch(hub, ADA, name)
    assert (name, "model.safetensors", ADA) in hub.downloads
    for token in (BOB, None):
        assert refusal(fetch, hub, token, name) == code
        assert refusal(fetch, hub, token, name, source.revision) == code
        assert refusal(sources.with_weights, source) == code  # as an adapter's base is loaded
        assert refusal(hub_access.check_sources, source) == code  # as a merge's origin is checked
    hub.repositories[name].readers = (BOB,)
    assert fetch(hub, BOB, name) == source and refusal(fetch, hub, ADA, name) == code


@pytest.mark.parametrize("outage", ["down", "offline"])
def test_without_the_hub_its_last_answer_stands(hub, monkeypatch, outage):
    closed = hub.add("ada/closed", visibility="gated", readers=(ADA, BOB))
    public = hub.add("ada/public")
    for token, name in ((ADA, closed), (BOB, closed), (ADA, public)):
        fetch(hub, token, name)
    hub.repositories[closed].readers = (ADA,)
    assert refusal(fetch, hub, BOB, closed) == "model_gated"
    hub.is_down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    fetch(hub, ADA, closed)
    for token in (BOB, None):
        assert refusal(fetch, hub, token, closed) == "download_failed"
        fetch(hub, token, public)


def test_nothing_is_downloaded_with_a_users_token_before_the_hub_has_said_who_may_read_it(hub):
    name = hub.add("ada/closed", MODEL_FILES | {"README.md": b"Open to all."}, "gated")
    snapshot_download(name, allow_patterns="README.md")
    hub.is_down = True
    hub.act_as(ADA)
    assert refusal(hub_access.admit, name) == "download_failed"


def test_the_workers_token_serves_users_who_have_none(hub, monkeypatch):
    name = hub.add("team/closed", visibility="private", readers=(ADA, "hf_of-the-team"))
    monkeypatch.setattr(hub_records, "_WORKERS_TOKEN", "hf_of-the-team")
    assert fetch(hub, ADA, name) == fetch(hub, None, name)
    assert refusal(fetch, hub, BOB, name) == "model_not_found"


def test_what_the_operator_has_cached_stays_open_to_the_team(hub):
    name = hub.add("team/closed", visibility="private")
    snapshot_download(name, token=ADA)
    assert fetch(hub, None, name) == fetch(hub, BOB, name)


def test_a_path_into_the_cache_is_checked_as_the_name_is(hub, tmp_path):
    folder = sources.small_files(fetch(hub, ADA, hub.add("ada/closed", visibility="gated")))
    public = sources.small_files(fetch(hub, ADA, hub.add("ada/public")))
    (tmp_path / "link").symlink_to(folder)
    # Newer caches keep a large file once, outside its repository's folder.
    blob, shared = (folder / "model.safetensors").resolve(), tmp_path / "cache" / "blobs" / "ab"
    shared.parent.mkdir()
    blob.symlink_to(blob.rename(shared))
    for path in (folder, tmp_path / "link"):
        fetch(hub, ADA, str(path), roots=[tmp_path])
        assert refusal(fetch, hub, BOB, str(path), roots=[tmp_path]) == "model_gated"
    for path in (folder / "config.json", shared, Path(constants.HF_HUB_CACHE), tmp_path):
        assert refusal(hub_access.check_path, path) == "model_gated"
    fetch(hub, BOB, str(public), roots=[tmp_path])


@pytest.mark.parametrize("visibility", REFUSALS)
def test_a_data_set_is_read_with_the_users_token_and_kept_from_others(
    hub, monkeypatch, tmp_path, visibility
):
    for setting, value in {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": False,
        "HF_DATASETS_CACHE": tmp_path / "datasets",
        "DOWNLOADED_DATASETS_PATH": tmp_path / "datasets",
        "USE_PARQUET_EXPORT": False,  # These two would call other hosts than the stand-in.
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
    }.items():
        monkeypatch.setattr(f"datasets.config.{setting}", value)
    files = {"README.md": b"Rows.", "train.jsonl": b'{"text": "private words"}\n'}
    name = hub.add(f"ada/{visibility}-rows", files, visibility)

    def read(token):
        hub.act_as(token)
        rows = hub_access.guarded_rows(name, read_hub(HubData(hub=name), name, print))
        return [row.fields for row in rows]

    assert read(ADA) == [{"text": "private words"}]
    assert (name, "train.jsonl", ADA) in hub.downloads
    assert [refusal(read, token) for token in (BOB, None)] == ["unreadable_dataset"] * 2
    hub.is_down = True
    assert refusal(read, BOB) == "download_failed"
