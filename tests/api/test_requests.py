import hashlib
import re
import socket

import httpx
import psutil
import pytest

from tests.support.api_requests import SAMPLE, error_in

pytestmark = pytest.mark.xdist_group("requests")


@pytest.mark.parametrize(
    ("has_key", "path", "status"),
    [(False, "files", 401), (True, "files", 413), (True, "jobs", 413)],
)
def test_a_refusal_comes_before_the_body_is_sent(api, has_key, path, status):
    key = api.http.headers["authorization"] if has_key else "Bearer wrong"
    with socket.create_connection(("127.0.0.1", httpx.URL(api.url).port), timeout=30) as client:
        head = f"POST /v1/{path} HTTP/1.1\r\nHost: box\r\nAuthorization: {key}\r\n"
        client.sendall(f"{head}Content-Length: {10**12}\r\n\r\n".encode())
        assert client.recv(100).startswith(f"HTTP/1.1 {status}".encode())


def test_a_body_of_unstated_length_is_limited_too(api):
    chunks = iter([b" " * 2**19] * 3)
    answer = api.http.post("/jobs", content=chunks, headers={"Content-Type": "application/json"})
    assert "1,048,576 bytes" in error_in(answer, 413)["message"]


@pytest.mark.parametrize(
    ("change", "param", "fix"),
    [
        ({"trainng": {}}, "trainng", "Did you mean 'training'?"),
        ({"training": {"learning_rat": 1}}, "training.learning_rat", "'learning_rate'"),
        ({"lora": {"rank": 8}}, "lora.rank", "Known fields: r, alpha"),
        ({"lora_r": 8}, "lora_r", "a setting of Axolotl. Use `lora.r`."),
        ({"training": {"cutoff_len": 8}}, "training.cutoff_len", "Use `training.max_length`."),
        ({"lora": {"r": 0}}, "lora.r", "greater than or equal to 1"),
        ({"lora": {"r": True}}, "lora.r", "valid integer"),
        ({"lora": {"targets": "q_proj"}}, "lora.targets", "or a list of names"),
        ({"lora": {"targets": []}}, "lora.targets", "at least 1"),
        ({"dtype": "bf16"}, "dtype", "'bfloat16'"),
        ({"algorithm": "sgt"}, "algorithm", "Use one of 'sft'"),
        ({"algorithm": {"name": "sft", "beta": 1}}, "algorithm.beta", "Unknown field"),
        ({"quantization": "4bit"}, "quantization", "'nf4'"),
        ({"quantization": "nf4", "lora": None}, "quantization", "Set `lora`"),
        ({"data": None}, "data", "Upload a file"),
        ({"data": {}}, "data.train", "required"),
        ({"data": {"train": 7}}, "data.train", "Give a file id"),
        ({"data": {"train": {"hub": "a/b", "splt": "x"}}}, "data.train.splt", "'split'"),
        ({"data": {"train": "data.jsonl"}}, "data.train", "POST /v1/files"),
        ({"model": "job-1"}, "model", "There is no job"),
        ({"model": "ckpt-1"}, "model", "There is no checkpoint"),
        ({"algorithm": "merge"}, "data", "Leave `data` out"),
        ({"algorithm": "merge", "data": None, "lora": {"r": 2}}, "lora", "as it is"),
        ({"algorithm": "merge", "data": None, "training": {"epochs": 2}}, "training", "nothing"),
        ({"data": {"train": {"sample": "tickets"}, "max_rows": 10**20}}, "data.max_rows", "less"),
        ({"resources": {"devices": 65}}, "resources.devices", "less than or equal to 64"),
        ({"name": "a\0b"}, "name", "NUL"),
        ({"metadata": {"k": 1}}, "metadata.k", "string"),
    ],
)
def test_an_invalid_spec_is_refused_with_its_field_and_the_fix(api, change, param, fix):
    error = error_in(api.http.post("/jobs", json=SAMPLE | change), 422)
    assert error["param"] == param and fix in error["message"]


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (b'{"model": ', "application/json", "not JSON"),
        (
            b'{"model": "a/b"}',
            "application/x-www-form-urlencoded",
            "Content-Type: application/json",
        ),
        (b"", "application/json", "body is required"),
        (b"[]", "application/json", "valid dictionary"),
        (b'{"model": "\\ud800"}', "application/json", "surrogate"),
        (b'{"\\ud800": 1}', "application/json", "surrogate"),
        (b'{"config_overrides": {"a": NaN}}', "application/json", "finite"),
        (b'{"config_overrides": ' + b"[" * 99 + b"]" * 99 + b"}", "application/json", "Nested"),
    ],
)
def test_a_malformed_body_is_refused_with_its_cause(api, body, kind, words):
    answer = api.http.post("/jobs", content=body, headers={"Content-Type": kind})
    assert words in error_in(answer, 422)["message"]


def test_unknown_routes_and_ids_answer_in_the_error_shape(api):
    assert "/docs" in error_in(api.http.get("/nothing"), 404)["message"]
    assert error_in(api.http.put("/jobs"), 405)["code"] == "method_not_allowed"
    assert error_in(api.http.get("/jobs/a%00b"), 400)["code"] == "invalid_request"
    assert error_in(api.http.get("/jobs?after=job-0"), 422)["param"] == "after"
    assert error_in(api.http.get("/jobs?limit=0"), 422)["param"] == "limit"


def test_a_file_is_stored_listed_downloaded_and_deleted(service):
    content, name = bytes(range(256)) * 999, 'naïve; <b>"x.jsonl'
    form = {"files": {"file": (name, content)}, "data": {"purpose": "held-out"}}
    file = service.post("/files", **form)
    assert (file["bytes"], file["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())
    assert file["filename"].startswith("naïve; <b>")
    assert (
        service.get("/files", purpose="held-out")["data"]
        == [file]
        == [service.get(f"/files/{file['id']}")]
    )
    path = f"/files/{file['id']}/content"
    assert service.http.get(path).content == content
    assert service.http.get(path, headers={"Range": "bytes=10-19"}).content == content[10:20]
    assert service.http.delete(f"/files/{file['id']}").json()["deleted"]
    assert service.http.get(path).status_code == 404
    assert not (service.home / "files" / file["id"]).exists()


def test_a_bad_upload_stores_nothing(api):
    before = sorted((api.home / "files").iterdir())
    cut = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nhalf a fi'
    for request, words in [
        ({"json": {}}, "not a form"),
        ({"files": {"data": ("a", b"x")}}, "unknown field 'data'"),
        ({"files": {"file": ("a", b"")}}, "empty"),
        ({"files": {"file": (None, b"data.jsonl")}}, "text field"),
        ({"files": [("file", ("a", b"x")), ("file", ("b", b"y"))]}, "more than one"),
        (
            {"content": cut, "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
            "cut short",
        ),
    ]:
        assert words in error_in(api.http.post("/files", **request), 422)["message"]
    assert sorted((api.home / "files").iterdir()) == before


@pytest.mark.further
def test_a_large_file_streams_both_ways_through_a_small_api(api, tmp_path):
    with (tmp_path / "large").open("wb+") as large:
        large.truncate(250 * 2**20)
        file_id = api.upload(large)
    with api.http.stream("GET", f"/files/{file_id}/content") as answer:
        assert sum(map(len, answer.iter_raw())) == 250 * 2**20
    api.http.delete(f"/files/{file_id}")
    process = psutil.Process(api.processes["api"].pid)
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        assert int(re.search(r"VmHWM:\s+(\d+) kB", status.read())[1]) * 1024 < 200 * 10**6
    assert not any("torch" in mapped.path for mapped in process.memory_maps())


def test_the_docs_need_no_internet(api):
    page = httpx.get(f"{api.url}/docs").text
    links = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(links) == 3 and '"validatorUrl": null' in page
    assert all(link.startswith("/") and httpx.get(api.url + link).is_success for link in links)


def test_every_field_parameter_and_route_is_described(api):
    schema = httpx.get(f"{api.url}/openapi.json").json()
    described = {
        f"{name}.{field}": value
        for name, model in schema["components"]["schemas"].items()
        for field, value in model.get("properties", {}).items()
    }
    for path, item in schema["paths"].items():
        for method, operation in item.items():
            described[f"{method} {path}"] = operation
            described |= {f"{path}?{p['name']}": p for p in operation.get("parameters", [])}
    assert len(described) > 200
    assert [name for name, value in described.items() if not value.get("description")] == []
