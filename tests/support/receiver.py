"""An HTTP server on loopback that keeps what it is sent, and answers as its path says."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.support.servers import wait_for


class LoopbackServer(ThreadingHTTPServer):
    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Receiver(LoopbackServer):
    """`answers` maps a path to a status, or to `hang`, `drip`, `endless` or `garbage`."""

    def __init__(self):
        self.requests, self.answers, self.location = [], {}, "/"
        super().__init__(_Handler)

    def got(self, path):
        return [request for request in self.requests if request.path == path]

    def wait(self, path, count=1):
        wait_for(lambda: len(self.got(path)) >= count, f"request {count} to {path}")
        return self.got(path)[count - 1]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        answer = self.server.answers.get(self.path, 204)
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(SimpleNamespace(path=self.path, headers=headers, body=body))
        with suppress(ConnectionError):
            self._answer(answer)

    do_GET = do_POST

    def _answer(self, answer):
        if answer == "hang":
            self.server.closing.wait()
        elif answer == "garbage":
            self.wfile.write(b"private words\r\n\r\n")
        elif answer in ("drip", "endless"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n" + (b"a: " if answer == "drip" else b"\r\n"))
            while not self.server.closing.wait(0.02):
                self.wfile.write(b"x")
        else:
            self.send_response(answer)
            self.send_header("location", self.server.location)
            self.end_headers()
            self.wfile.write(b"" if answer == 204 else b"private words")

    def log_message(self, *_):
        pass
