"""A stand-in for the Hugging Face Hub, whose repositories may be gated or private."""

import hashlib
import json
import re
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs

import pytest
from huggingface_hub import constants

from core.models import hub_access, hub_records
from core.protocol.hub import HubUser
from tests.support.receiver import LoopbackServer

ADA, BOB = "hf_adas-own-token", "hf_bobs-own-token"
MODEL_FILES = {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": bytes(1000)}
_API = re.compile(r"/api/(model|dataset)s/(?P<name>[^/]+/[^/]+)(/(?P<what>[\w-]+))?.*")
_FILE = re.compile(r"(/datasets)?/(?P<name>[^/]+/[^/]+)/resolve/[^/]+/(?P<file>.+)")


@dataclass
class HubRepository:
    files: dict
    visibility: str = "public"  # or "gated", or "private"
    readers: tuple = (ADA,)
    commit: str = "c" * 40


class GatedHub(LoopbackServer):
    """As on the real hub, anyone may list a gated repository and read its card."""

    def __init__(self):
        self.repositories, self.downloads, self.is_down = {}, [], False
        super().__init__(_Handler)

    def add(self, name, files=MODEL_FILES, visibility="public", **fields):
        self.repositories[name] = HubRepository(dict(files), visibility, **fields)
        return name


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        path = self.path.partition("?")[0]
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        repository = asked and self.server.repositories.get(asked["name"])
        file = asked and asked.groupdict().get("file")
        token = self.headers.get("authorization", "").removeprefix("Bearer ")
        if self.server.is_down:
            return self._send(503)
        if not repository or (
            repository.visibility == "private" and token not in repository.readers
        ):
            return self._send(404 if token else 401, error="RepoNotFound")
        is_guarded = repository.visibility == "gated" and file not in (None, "README.md")
        if is_guarded and token not in repository.readers:
            return self._send(403 if token else 401, error="GatedRepo")
        if file is None:
            return self._send(200, json.dumps(_metadata(repository, asked, body)).encode())
        if file not in repository.files:
            return self._send(404, error="EntryNotFound", commit=repository.commit)
        if self.command == "GET":
            self.server.downloads.append((asked["name"], file, token))
        return self._send(200, repository.files[file], commit=repository.commit)

    do_GET = do_HEAD = do_POST = respond

    def _send(self, status, content=b"{}", error=None, commit=None):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "ETag": f'"{_oid(content)}"'}
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def _metadata(repository, asked, body):
    entries = [
        {"type": "file", "path": name, "size": len(content), "oid": _oid(content)}
        for name, content in repository.files.items()
    ]
    if asked["what"] == "paths-info":
        return [entry for entry in entries if entry["path"] in parse_qs(body)["paths"]]
    return entries if asked["what"] == "tree" else {"id": asked["name"], "sha": repository.commit}


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@pytest.fixture
def gated_hub(tmp_path, monkeypatch):
    """A hub for this process, with an empty cache. `act_as(token)` starts a user's stage."""
    with GatedHub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub_access.hub, "SHORT_WAITS", (0,))
        monkeypatch.setattr(hub_records, "_WORKERS_TOKEN", "")
        for name in ("HF_TOKEN", "HUB_USER_RECORDS", "HUB_USER_HAS_TOKEN"):
            monkeypatch.setenv(name, "")  # so that each is restored afterwards

        def act_as(token):
            hub_access._answers.clear()
            hub_records.act_for(HubUser(records=tmp_path / "home" / "hub-records", token=token))

        hub.act_as = act_as
        act_as(None)
        yield hub
