import os
import shutil

import pytest
from huggingface_hub import constants

from core.errors import TuneryError
from core.models import fingerprint, integrity, sources
from core.models.provenance import Provenance
from core.spec.plan import ModelSource

RELEASED = "1d6e857d5f1398784b0455ea83d9f7017e4748cb"  # what format version 1 recorded for `folder`


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(bytes(fingerprint.SMALLEST_CACHED_BYTES))
    return folder


def change_a_byte(folder, at):
    """Keeps the file's inode, size and modification time."""
    path = folder / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at)
        file.write(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def adapter_of(base):
    return Provenance(job_id="job-1", step=1, base=base)


def test_a_model_that_differs_only_in_the_middle_is_another_base(folder):
    pinned = sources.local(folder)
    copy = shutil.copytree(folder, folder.with_name("copy"))
    integrity.check_own_base(adapter_of(pinned), sources.local(copy))
    change_a_byte(copy, 2**22)
    with pytest.raises(TuneryError, match="made for another base"):
        integrity.check_own_base(adapter_of(pinned), sources.local(copy))
    change_a_byte(folder, 2**22)
    with pytest.raises(TuneryError, match="have changed since they were pinned"):
        sources.with_weights(pinned)


def test_a_fingerprint_of_the_released_format_stays_valid(folder):
    pinned = ModelSource(name=str(folder), revision=RELEASED)
    assert sources.with_weights(pinned) == folder
    integrity.check_own_base(adapter_of(pinned), sources.local(folder))
    change_a_byte(folder, 0)
    with pytest.raises(TuneryError, match="have changed"):
        sources.with_weights(pinned)
    with pytest.raises(TuneryError, match="made for another base"):
        integrity.check_own_base(adapter_of(pinned), sources.local(folder))


def test_weights_are_read_again_only_when_they_have_changed(folder, monkeypatch):
    read, sha256_of = [], fingerprint.sha256_of
    monkeypatch.setattr(fingerprint, "SETTLED_SECONDS", 0)
    monkeypatch.setattr(fingerprint, "sha256_of", lambda p: read.append(p.name) or sha256_of(p))
    first = sources.local(folder)
    assert sources.local(folder) == first and read.count("model.safetensors") == 1
    change_a_byte(folder, 2**22)
    assert sources.local(folder) != first
    shutil.rmtree(constants.HF_ASSETS_CACHE)  # the cache is on the disk, for other processes
    sources.local(folder)
    assert read.count("model.safetensors") == 3
