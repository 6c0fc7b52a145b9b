"""As much of the Hugging Face Hub as `huggingface_hub` needs to download one model."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME, COMMIT = "ada/tiny", "c" * 40
BROKEN = "broken"


class DownloadHub(ThreadingHTTPServer):
    """Serves a folder as the repository NAME.

    `faults` maps a method and the end of a path to the responses that the next such requests get.
    Each is an HTTP status, or BROKEN to send half of the file.
    """

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.faults, self.requests = {}, []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def next_fault(self, method, path):
        for (its_method, end), faults in self.faults.items():
            if faults and method == its_method and path.endswith(end):
                return faults.pop(0)
        return None

    def content(self, path):
        if path.startswith(f"/api/models/{NAME}/tree/"):
            return json.dumps([_entry(*file) for file in self.files.items()]).encode()
        if path.startswith(f"/api/models/{NAME}"):
            return json.dumps({"id": NAME, "sha": COMMIT}).encode()
        return self.files.get(path.removeprefix(f"/{NAME}/resolve/{COMMIT}/"))


def _entry(name, content):
    return {"type": "file", "path": name, "size": len(content), "oid": _oid(content)}


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, path))
        fault, content = self.server.next_fault(self.command, path), self.server.content(path)
        if content is None:
            self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif isinstance(fault, int):
            self._send(fault, b"{}", {"Retry-After": "3"} if fault == 429 else {})
        else:
            headers = {"ETag": f'"{_oid(content)}"', "X-Repo-Commit": COMMIT}
            self._send(200, content[: len(content) // 2] if fault else content, headers)

    do_GET = do_HEAD = respond

    def _send(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
