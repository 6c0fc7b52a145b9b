"""A stand-in for an OpenAI-compatible server that judges completions."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

KEY = "sk-of-the-operator"


def completions_in(request):
    return re.findall(
        r"<completion[^>]*>\n(.*?)\n</completion>", request["messages"][0]["content"], re.S
    )


def by_length(request):
    """Prefers long completions, alone or in a group."""
    lengths = [len(text) for text in completions_in(request)]
    if len(lengths) == 1:
        return f"It has {lengths[0]} characters.\nScore: {lengths[0] % 11}"
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    return "Ranking: " + " > ".join(str(at + 1) for at in order)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def mock_judge(answer=by_length):
    """Yields the server's `endpoint` and `requests`.

    Its `answer` takes a request, and returns the judge's text or a status with a body.
    """
    judge = SimpleNamespace(requests=[], answer=answer, key=KEY)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            judge.requests.append(request)
            if self.path != "/v1/chat/completions":
                given = 404, {}
            elif self.headers["authorization"] != (judge.key and f"Bearer {judge.key}"):
                given = 401, {"error": f"Wrong key: {self.headers['authorization']}"}
            elif isinstance(given := judge.answer(request), str):
                given = 200, {"choices": [{"message": {"content": given}, "finish_reason": "stop"}]}
            body = json.dumps(given[1]).encode()
            self.send_response_only(given[0])
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        judge.endpoint = {"url": url, "model": "large", "key_variable": "JUDGE_API_KEY"}
        yield judge
        server.shutdown()
