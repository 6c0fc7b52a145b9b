"""A full disk, the limit on storage, a revoked admin key, and other upkeep of the box."""

import hashlib
import io
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from api.http.errors import invalid_request
from core.folders import find_damage
from core.spec.job import JobSpec
from tests.support.servers import wait_for
from tests.support.stack import TUNERY, Stack


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"loss_type": "simpo"}, "algorithm.loss_type", ", or a valid dictionary."),
        ({"loss_type": {"simpo": 1}}, "algorithm.loss_type.simpo", "'sigmoid'"),
        ({"loss_type": {"sigmoid": -1}}, "algorithm.loss_type.sigmoid", "greater than 0"),
        ({"loss_type": {}}, "algorithm.loss_type", "at least 1 item"),
    ],
)
def test_a_union_gives_one_error_at_its_field(fields, param, words):
    spec = {"model": "a/b", "data": {"train": {"sample": "tickets"}}}
    with pytest.raises(ValueError, match="loss_type") as raised:
        JobSpec.model_validate(spec | {"algorithm": {"name": "dpo", **fields}})
    error = invalid_request([e | {"loc": ("body", *e["loc"])} for e in raised.value.errors()])
    assert error.param == param and words in error.message
    assert error.message.count("algorithm.") == 1 and "[" not in error.message


def test_an_upload_of_unstated_length_is_cut_off_at_the_users_limit(api):
    user, written = api.as_new_user("streamer", limits={"max_stored_bytes": 100_000}), []

    def form():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        for _ in range(40):
            yield bytes(50_000)
            time.sleep(0.01)
            with suppress(FileNotFoundError):
                written.extend(path.stat().st_size for path in api.home.glob("files/*.partial"))
        yield b"\r\n--b--\r\n"

    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    answer = user.http.post("/files", content=form(), headers=headers)
    assert (answer.status_code, answer.json()["error"]["code"]) == (429, "limit_reached")
    assert max(written, default=0) <= 100_000
    user.upload(bytes(100_000))


def test_a_download_has_its_manifest(service, finished, tmp_path):
    job_id = finished["id"]
    tar = service.http.get(f"/jobs/{job_id}/artifacts/adapter").content
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        archive.extractall(tmp_path, filter="data")
    assert find_damage(tmp_path / "adapter") is None
    for artifact in service.items(job_id, "artifacts"):
        [listed] = [file for file in artifact["files"] if file["name"] == "manifest.json"]
        sent = service.http.get(f"/jobs/{job_id}/artifacts/{artifact['name']}/manifest.json")
        assert hashlib.sha256(sent.content).hexdigest() == listed["sha256"]


def test_deleting_a_file_that_a_job_used_warns(embedded, spec):
    given = spec(embedded)
    job_id, file_id = embedded.submit(given), given["data"]["train"]
    embedded.post(f"/jobs/{job_id}/cancel")
    warning = embedded.get(f"/files/{file_id}/usage")["warning"]
    command = [*TUNERY, "files", "delete", file_id]
    done = subprocess.run(
        command, env=embedded.environment, input="", capture_output=True, text=True
    )
    assert done.returncode == 0 and job_id in warning and warning in done.stderr


def test_a_second_serve_on_one_home_is_refused(embedded):
    command = [sys.executable, "-m", "worker", "--devices=cpu", "--exclusive"]
    done = subprocess.run(command, env=embedded.environment, capture_output=True, text=True)
    assert done.returncode == 1 and "already offers the memory" in done.stderr
    assert len(embedded.get("/workers")["data"]) == 1


@pytest.mark.slow
def test_a_revoked_admin_key_is_not_shown_and_the_way_back_works(tmp_path):
    with Stack(tmp_path) as stack:
        stack.start("api").http.delete("/keys/key-admin")
        assert "delete admin.key" in stack.http.get("/jobs").json()["error"]["message"]
        stack.stop("api")
        stack.start("api", "--show-key")
        wait_for(lambda: "Admin key" in stack.output("api"), "the line on the key")
        assert "delete admin.key" in stack.output("api") and "tk-" not in stack.output("api")
        stack.stop("api")
        (stack.home / "admin.key").unlink()
        assert stack.start("api").get("/users/me")["is_admin"]


@pytest.mark.slow
def test_the_api_starts_and_deletes_on_a_full_disk_with_no_reserve(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("this user may not mount a file system")
    (tmp_path / "home").mkdir()
    with Stack(tmp_path) as holder:
        mount = 'mount -t tmpfs -o size=16m tmpfs "$TUNERY_HOME" && echo mounted && exec sleep 600'
        holder.spawn("disk", [*private, "sh", "-c", mount])
        wait_for(lambda: "mounted" in holder.output("disk"), "the small disk")
        pid = holder.processes["disk"].pid
        home = Path(f"/proc/{pid}/root{holder.home}")
        inside = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]

        def fill():
            (home / "reserve").unlink(missing_ok=True)
            with pytest.raises(OSError, match="No space"), (home / "other").open("ab") as other:
                other.write(bytes(16 * 2**20))

        with Stack(tmp_path, command=[*inside, *TUNERY], TUNERY_ADMIN_KEY="key") as stack:
            stack.start("api")
            file_ids = [stack.upload(bytes(2**20)) for _ in range(2)]
            job_id = stack.submit({"model": "a/b", "data": {"train": {"sample": "tickets"}}})
            stack.post(f"/jobs/{job_id}/cancel")
            (home / "jobs" / job_id).mkdir()
            (home / "jobs" / job_id / "job.log").write_bytes(bytes(2**20))
            stack.stop("api")
            fill()
            stack.start("api")
            listing = [*inside, *TUNERY, "files", "list"]
            assert file_ids[0] in subprocess.check_output(listing, env=stack.environment, text=True)
            for path in (f"/files/{file_ids[0]}", f"/jobs/{job_id}", f"/files/{file_ids[1]}"):
                fill()
                assert stack.http.delete(path).status_code == 200
                assert stack.http.get(path).status_code == 404
