"""As much of the Hugging Face Hub as `huggingface_hub` needs to push, through LFS or Xet."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_the_users_own"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs, self.heads = {}, [], []
        self.xet_bytes = 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    @property
    def environment(self):
        """The variables that keep `huggingface_hub` and `hf_xet` from reaching a real hub."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": self.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": TOKEN,
        }

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path, body):
        match path.strip("/").split("/"):
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                name = f"{asked['organization'] or 'ada'}/{asked['name']}"
                made = {"private": asked.get("visibility") == "private", "files": {}}
                is_new = self.repositories.setdefault(name, made) is made
                return 200 if is_new else 409, {"url": f"{self.url}/{name}"}
            case ["api", "models", user, name]:
                repository = self.repositories[f"{user}/{name}"]
                files = [{"rfilename": f} for f in [".gitattributes", *repository["files"]]]
                info = {"id": f"{user}/{name}", "private": repository["private"]}
                return 200, info | {"siblings": files}
            case ["api", "validate-yaml"]:
                return 200, {}
            case ["api", "models", _, _, "preupload", "main"]:
                return 200, {"files": [_mode(file) for file in json.loads(body)["files"]]}
            case [_, _, "info", "lfs", "objects", "batch"]:
                return 200, {"objects": [self._place(each) for each in json.loads(body)["objects"]]}
            case ["blobs", oid] if hashlib.sha256(body).hexdigest() == oid:
                self.blobs.append(oid)
                return 200, {}
            case ["api", "models", _, _, "xet-write-token", "main"]:
                return 200, {"casUrl": f"{self.url}/blobs", "accessToken": "x", "exp": 2**33}
            case ["blobs", "v1", "xorbs", _, _]:
                self.xet_bytes += len(body)
                return 200, {"was_inserted": True}
            case ["blobs", "v1", "shards"]:
                return 200, {"result": 1}
            case ["api", "models", user, name, "commit", "main"]:
                self._commit(self.repositories[f"{user}/{name}"]["files"], body)
                url = f"{self.url}/{user}/{name}/commit/{'c' * 40}"
                return 200, {"commitUrl": url, "commitOid": "c" * 40}
        return 404, {"error": f"No route {path}"}

    def _place(self, blob):
        return blob | {"actions": {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}}

    def _commit(self, files, body):
        """Applies a commit to a repository's `files`, which hold only each file's SHA-256."""
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = hashlib.sha256(
                    base64.b64decode(value["content"])
                ).hexdigest()
            elif line["key"] == "lfsFile":
                files[value["path"]] = value["oid"]
            elif line["key"] == "deletedFile":
                del files[value["path"]]


def _mode(file):
    mode = "lfs" if file["path"].endswith(".safetensors") else "regular"
    return {"path": file["path"], "uploadMode": mode, "shouldIgnore": False}


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        self.server.heads.append(f"{self.requestline}\n{self.headers}")
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, answer = 401, {"error": "Invalid credentials"}
        if self.path.startswith("/blobs/") or self.headers["authorization"] == f"Bearer {TOKEN}":
            status, answer = self.server.answer(self.path.partition("?")[0], body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(sent := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(sent)

    do_GET = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass
