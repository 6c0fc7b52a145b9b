"""The Python client against the real service, through a proxy that loses answers."""

import hashlib
import json
import math
import os
import pickle
import threading
import types
import typing
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import tunery
from tests.support.proxy import Proxy
from tests.support.servers import wait_for
from tests.support.stack import Stack
from tunery import Client, downloads
from tunery import types as results

SAMPLE = {"model": "some/model", "data": {"train": {"sample": "tickets"}}}
on_api = pytest.mark.xdist_group("requests")
on_sqlite = pytest.mark.parametrize(
    "service", [pytest.param("sqlite", marks=pytest.mark.xdist_group("sqlite"))], indirect=True
)


@pytest.fixture
def lossy(api):
    """A new user's client, and the proxy between it and the API."""
    user = api.as_new_user(f"u{uuid.uuid4().hex}")
    with Proxy(api.url) as proxy, user.client(proxy.url) as client:
        yield client, proxy
        assert not proxy.faults


@pytest.fixture
def lossy_with_worker(service):
    with Proxy(service.url) as proxy, service.client(proxy.url) as client:
        yield client, proxy
        assert not proxy.faults


@on_api
def test_the_result_types_agree_with_the_schema(api):
    schemas = api.http.get(f"{api.url}/openapi.json").json()["components"]["schemas"]
    names = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
    names |= {list: "array", type(None): "null"}
    checked = set()

    def options(schema):
        if "$ref" in schema:
            return options(schemas[schema["$ref"].rpartition("/")[2]])
        return [o for each in schema.get("anyOf", []) for o in options(each)] or [schema]

    def check(kind, schema, where):
        is_union = isinstance(kind, types.UnionType)
        kinds = {name_of(k): k for k in (typing.get_args(kind) if is_union else [kind])}
        for option in options(schema) if kind is not typing.Any else []:
            assert option["type"] in kinds, where
            ours = kinds[option["type"]]
            if hasattr(ours, "model_fields"):
                checked.add(ours)
                for name, field in ours.model_fields.items():
                    if f"{where}.{name}" != "Report.error.fixes":  # none is sent, so it is empty
                        check(field.annotation, option["properties"][name], f"{where}.{name}")
            elif arguments := typing.get_args(ours):
                inner = option.get("items") or option.get("additionalProperties")
                for each in [inner] if inner else option.get("properties", {}).values():
                    check(arguments[-1], each, f"{where}[]")

    def name_of(kind):
        return names.get(typing.get_origin(kind) or kind, "object")

    views = ["File", "Plan", "Job", "Event", "Metric", "Artifact", "Checkpoint", "Sweep"]
    views += ["Alias", "AliasVersion"]
    others = ["Report", "QueueEntry", "PlanEntry", "ChatCompletion"]
    others += ["Prediction", "PredictionSummary"]
    for name in [*views, *others]:
        check(getattr(results, name), schemas[name + "View" * (name in views)], name)
    for name, view in (("DiskUsage", ""), ("PruneResult", ""), ("HubToken", "View")):
        check(getattr(results, name), schemas[name + view], name)
    assert checked == set(results.Result.__subclasses__()) - {results.ChatPiece}


@on_api
def test_what_a_newer_service_adds_is_kept(api):
    job = api.get(f"/jobs/{api.submit(SAMPLE)}") | {"status": "hibernating", "mood": "calm"}
    job["progress"]["eta"] = 3
    read = results.Job(**job)
    assert (read.mood, read.progress.eta, read.has_ended) == ("calm", 3, False)
    assert read.model_dump() == job


@on_api
def test_errors_are_typed_and_name_the_field(lossy, api):
    client, _ = lossy
    with pytest.raises(tunery.InvalidRequestError, match="Did you mean 'epochs'") as refused:
        client.submit(SAMPLE | {"training": {"epoch": 1}})
    error = pickle.loads(pickle.dumps(refused.value))
    assert (error.code, error.param, error.status) == ("unknown_field", "training.epoch", 422)
    for job_id in ("job-0", "../files", "..", "", "a?b#c"):
        with pytest.raises(tunery.NotFoundError):
            client.job(job_id)
    with pytest.raises(tunery.AuthenticationError):
        Client(api.url, "wrong").queue()
    with pytest.raises(tunery.APIError, match="No worker"):
        client.plan(SAMPLE)
    with pytest.raises(tunery.TuneryError, match="there is no file") as missing:
        client.submit(SAMPLE | {"data": {"train": "absent.jsonl"}})
    assert missing.value.param == "data.train"


@on_api
def test_an_upload_and_a_job_are_made_once_whatever_is_lost(lossy, tmp_path):
    client, proxy = lossy
    (tmp_path / "rows.jsonl").write_bytes(content := os.urandom(200_000))
    proxy.lose_answer("POST /v1/files")
    proxy.lose_answer("POST /v1/jobs")
    proxy.cut_answer("POST /v1/jobs", 300)
    job = client.submit(SAMPLE | {"data": {"train": tmp_path / "rows.jsonl"}})
    [file] = client.files()
    assert [each.id for each in client.jobs()] == [job.id] and job.spec["data"]["train"] == file.id
    assert (file.filename, file.sha256) == ("rows.jsonl", hashlib.sha256(content).hexdigest())
    assert client.upload(content).id == file.id and len(proxy.seen("POST /v1/files")) == 1
    assert client.download_file(file.id, tmp_path / "back").read_bytes() == content


@on_api
def test_an_upload_reports_progress_reads_pipes_and_reuses_only_the_callers_own(lossy, api):
    client, _ = lossy
    content, seen, (out, into) = os.urandom(150_000), [], os.pipe()
    theirs = api.upload(content)
    api.patch(f"/files/{theirs}", shared=True)
    api.upload(b"another")
    found = api.get("/files", sha256=hashlib.sha256(content).hexdigest())["data"]
    assert [file["id"] for file in found] == [theirs]
    threading.Thread(target=lambda: (os.write(into, content), os.close(into))).start()
    file = client.upload(f"/dev/fd/{out}", on_progress=lambda *both: seen.append(both))
    os.close(out)
    assert file.id != theirs and file.bytes == 150_000
    assert seen[0] < seen[-1] == (150_000, 150_000)
    api.patch(f"/files/{theirs}", shared=False)  # or later tests would find it in their lists


@on_api
def test_a_control_whose_answer_is_lost_takes_effect_once_and_reports_no_conflict(lossy):
    client, proxy = lossy
    job = client.submit(SAMPLE)
    steps = [("pause", "paused"), ("resume", "validating"), ("cancel", "cancelled")]
    for action, status in [*steps, ("retry", "validating")]:
        proxy.lose_answer(f"POST .*/{action}")
        assert getattr(client, action)(job).status == status
    told = [event.data["status"] for event in client.events(job)]
    assert told == ["validating", "paused", "validating", "cancelled", "validating"]
    proxy.lose_answer("POST .*/retry")
    with pytest.raises(tunery.ConflictError):  # a true one stays
        client.retry(job)
    client.cancel(job)
    proxy.lose_answer("DELETE")
    client.delete(job)
    with pytest.raises(tunery.NotFoundError):
        client.delete(job)


@on_api
def test_what_is_not_safe_to_repeat_is_not_repeated(lossy):
    client, proxy = lossy
    proxy.lose_answer("POST /v1/keys")
    with pytest.raises(tunery.Unreachable, match="may have been carried out"):
        client.request("POST", "/keys", json={})
    assert len(proxy.seen("POST /v1/keys")) == 1


@on_api
def test_lists_page_by_themselves(lossy):
    client, _ = lossy
    ids = [client.submit(SAMPLE | {"metadata": {"a&b": str(n % 2)}}).id for n in range(5)]
    assert [job["id"] for job in client.pages("/jobs", limit=2)] == ids[::-1]
    assert [job.id for job in client.jobs(metadata={"a&b": "1"})] == [ids[3], ids[1]]
    assert set(ids) <= {entry.id for entry in client.queue()}


@on_api
def test_a_list_of_several_pages_can_be_deleted_as_it_is_read(lossy):
    client, _ = lossy
    mine = {client.upload(f"row {number}".encode()).id for number in range(5)}
    for file in client.pages("/files", limit=2):
        if file["id"] in mine:  # other tests' files are listed too
            client.delete_file(file["id"])
    assert not mine & {file.id for file in client.files()}


@on_api
def test_waiting_outlasts_a_pause_and_raises_the_end(lossy):
    client, _ = lossy
    job = client.pause(client.submit(SAMPLE))
    with pytest.raises(tunery.WaitTimeout, match="still paused"):
        client.wait(job, timeout=0.1)
    client.cancel(job)
    with pytest.raises(tunery.JobCancelled) as ended:
        client.wait(job.id)
    assert ended.value.job.status == "cancelled"


@on_api
def test_an_outage_does_not_hold_a_wait_past_its_timeout(api):
    with Proxy(api.url) as proxy, api.client(proxy.url, retry_seconds=math.inf) as client:
        job = client.submit(SAMPLE)
        next(watching := client.watch(job, timeout=2))
        for _ in range(1000):
            proxy.lose_answer("GET")
        for wait in (lambda: list(watching), lambda: client.wait(job, timeout=0)):
            with pytest.raises(tunery.WaitTimeout):
                wait()
        with pytest.raises(tunery.Unreachable):  # of an id alone, no job is known
            client.wait(job.id, timeout=0)
        proxy.faults.clear()
        proxy.lose_answer("GET")
        assert client.job(job).id == job.id  # the deadline has gone with the wait


@on_api
def test_a_callers_key_gives_one_job_and_an_empty_argument_is_no_default(lossy, api, monkeypatch):
    client, _ = lossy
    assert len({client.submit(SAMPLE, idempotency_key="nächtlich 1").id for _ in range(2)}) == 1
    for key in ("", " a", "a\nb"):
        with pytest.raises(tunery.TuneryError, match="An idempotency key is"):
            client.submit(SAMPLE, idempotency_key=key)
    monkeypatch.setenv("TUNERY_URL", api.url)
    monkeypatch.setenv("TUNERY_API_KEY", client.connection.key)
    with pytest.raises(tunery.AuthenticationError, match="is empty"):
        Client(api_key="")
    with pytest.raises(tunery.TuneryError, match="must look like"):
        Client("")


def test_another_server_at_the_url_is_named_as_such():
    answers = [(200, b"[]"), (200, b"<html>"), (404, b'{"error": {"message": "", "code": 404}}')]
    for status, content in answers:
        client = Client("http://service.invalid", "key")
        answer = httpx.Response(status, content=content)
        client._transport.http = httpx.Client(transport=httpx.MockTransport(lambda _, a=answer: a))
        with pytest.raises(tunery.APIError, match="not as Tunery does. Check the URL"):
            client.queue()


@pytest.mark.further
def test_a_stream_outlasts_cuts_and_a_restart_and_the_admin_key_follows_only_its_api(
    tmp_path, monkeypatch
):
    for name in ("TUNERY_URL", "TUNERY_API_KEY", "TUNERY_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("TUNERY_HOME", str(tmp_path / "home"))
    with Stack(tmp_path).start("api") as stack, Proxy(stack.url) as proxy:
        beside, seen = Client(), []
        assert beside.url == stack.url
        with pytest.raises(tunery.AuthenticationError, match="no key for"):
            Client(proxy.url)
        with monkeypatch.context() as named:
            named.setenv("TUNERY_URL", proxy.url)
            assert Client().queue() == []
        job = beside.submit(SAMPLE)
        for action in ["pause", "resume"] * 3:
            getattr(beside, action)(job)
        proxy.cut_answer("GET .*/events", 700)  # within the third event
        proxy.lose_answer("GET .*/events")
        following = stack.client(proxy.url).events(job, follow=True)
        reading = ThreadPoolExecutor().submit(lambda: [seen.append(e) for e in following])
        wait_for(lambda: len(seen) == 7, "the first events")

        stack.stop("api")
        for url in (None, stack.url):
            with pytest.raises(tunery.Unreachable, match="is not running"):
                Client(url)
        with monkeypatch.context() as named:
            named.setenv("TUNERY_URL", proxy.url)
            with pytest.raises(tunery.Unreachable, match="is not running"):
                Client()
            named.setenv("TUNERY_ADMIN_KEY", "key")  # set together, they are meant for each other
            assert Client().connection.key == "key"
        proxy.target = stack.start("api").url
        beside.pause(job)
        wait_for(lambda: len(seen) == 8, "the stream to come back")
        beside.cancel(job)
        reading.result(120)
        assert [event.id for event in seen] == [e["id"] for e in stack.items(job.id, "events")]
        assert len(seen) == 9 and proxy.seen("GET .*Last-Event-ID") and not proxy.faults
        assert beside.url == stack.url and len(list((stack.home / "addresses").iterdir())) == 1


def test_an_event_is_whole_whatever_its_text_and_its_chunks():
    from tunery.transport import sent_events

    data = json.dumps({"message": "a\u2028b\x85c"}, ensure_ascii=False).encode()
    stream = b": still here\n\nid: 1\r\ndata: " + data + b"\r\n\r\n: idle\n\ndata: cut sho"
    headers = {"content-type": "text/event-stream"}
    answer = httpx.Response(200, headers=headers, content=(bytes([byte]) for byte in stream))
    assert list(sent_events(answer)) == [data.decode()]


@on_sqlite
def test_a_finished_job_is_read_whole(service, finished):
    client = service.client()
    job = client.wait(finished["id"])
    assert job.plan.model_dump() == finished["plan"]
    assert [metric.step for metric in client.metrics(job, after=2)] == [3, 4, 5, 6]
    assert client.report(job).model_dump() == service.get(f"/jobs/{job.id}/report")
    log = service.http.get(f"/jobs/{job.id}/logs").text
    assert client.logs(job) == "".join(client.follow_logs(job)) == log
    assert client._log_from(job, 5) == log.encode()[5:]
    assert client._log_from(job, len(log.encode())) == b""
    events = [event.model_dump() for event in client.events(job, follow=True)]
    assert events == service.items(job.id, "events")
    assert {"status": "succeeded"} in [event["data"] for event in events]
    assert client.checkpoints(job)[-1].step == 6


@on_sqlite
def test_a_download_goes_on_after_cuts_and_mends_a_damaged_part(
    lossy_with_worker, finished, tmp_path
):
    client, proxy = lossy_with_worker
    artifact = client.artifact(finished["id"])

    def stop_within_the_weights(done, total):
        if proxy.seen("GET .*safetensors.*Range: bytes=[1-9]"):
            raise KeyboardInterrupt

    proxy.cut_answer("GET .*safetensors", 5000)
    proxy.cut_answer("GET .*safetensors", 5000)
    with pytest.raises(KeyboardInterrupt):
        client.download(finished["id"], tmp_path, on_progress=stop_within_the_weights)
    assert [path.name for path in tmp_path.iterdir()] == [downloads.PARTIAL]
    for part in (tmp_path / downloads.PARTIAL).iterdir():
        part.write_bytes(part.read_bytes()[::-1])

    client.download(finished["id"], tmp_path)
    got = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in tmp_path.iterdir()}
    assert got == {file.name: file.sha256 for file in artifact.files}
    starts = [int(h.split("bytes=")[1].split("-")[0]) for h in proxy.seen(r"GET \S*safetensors")]
    assert 0 == starts[0] < starts[1] < starts[2] and starts[3:] == [0]


@on_sqlite
def test_a_download_spares_the_users_files_and_stays_in_its_folder(
    lossy_with_worker, finished, tmp_path
):
    client, proxy = lossy_with_worker
    folder, outside = tmp_path / "model", tmp_path / "outside"
    client.download(finished["id"], folder, artifact="adapter")
    (folder / "README.md").write_text("mine")
    with pytest.raises(tunery.TuneryError, match="README.md exists, with other content"):
        client.download(finished["id"], folder, artifact="adapter")
    assert (folder / "README.md").read_text() == "mine"
    proxy.requests.clear()
    client.download(finished["id"], folder, artifact="adapter", overwrite=True)
    assert len(proxy.seen(r"GET \S*/adapter/")) == 1

    with pytest.raises(tunery.TuneryError, match="adapter_config.json.* of another model"):
        client.download(finished["id"], folder, artifact="merged", overwrite=True)
    with pytest.raises(tunery.TuneryError, match="is not a folder"):
        client.download(finished["id"], folder / "README.md")
    os.mkfifo(folder / "pipe")
    with pytest.raises(tunery.TuneryError, match="not a plain file"):
        client.download_file(client.upload(b"rows").id, folder / "pipe", overwrite=True)

    (folder / "link").symlink_to(tmp_path)
    route = f"/jobs/{finished['id']}/artifacts/adapter/README.md"
    refusals = dict.fromkeys(["../outside", str(outside), "link/outside"], "unsafe_path")
    for name, code in (refusals | {"damaged": "checksum_mismatch"}).items():
        wanted = downloads.Wanted(name, 10, "0" * 64, route)
        with pytest.raises(tunery.TuneryError) as refused:
            downloads.download(client._transport, [wanted], folder, True, None)
        assert refused.value.code == code
    assert not outside.exists() and not (folder / "damaged").exists()
