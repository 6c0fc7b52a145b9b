"""As much of W&B's server as its library needs to make, feed and resume one run."""

import gzip
import json
from http.server import BaseHTTPRequestHandler

from tests.support.receiver import LoopbackServer

_PROJECT = {"id": "p", "name": "tunery", "entity": {"id": "e", "name": "team"}}


class WandbServer(LoopbackServer):
    def __init__(self):
        self.history, self.summary = [], None
        super().__init__(_Handler)

    def store(self, files):
        self.history += files.get("wandb-history.jsonl", {}).get("content", [])
        self.summary = files.get("wandb-summary.json", {}).get("content", [self.summary])[-1]
        return {"exitcode": None, "limits": {}}

    def answer(self, query, variables):
        run = {"id": "r", "name": "job-1", "config": "{}", "historyLineCount": len(self.history)}
        if "upsertBucket" in query:
            return {"upsertBucket": {"bucket": run | {"project": _PROJECT}}}
        if "RunResumeStatus" in query:
            run |= {"summaryMetrics": self.summary, "historyTail": json.dumps(self.history[-1:])}
            run |= {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"}
            run |= {"wandbConfig": '{"t": 1}'}
            return {"model": _PROJECT | {"bucket": run if self.summary else None}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": self.url} for name in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        viewer = {"id": "u", "entity": "team", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        body = gzip.decompress(body) if self.headers.get("content-encoding") == "gzip" else body
        answer = {}
        if self.path.endswith("/file_stream"):
            answer = self.server.store(json.loads(body).get("files", {}))
        elif self.path == "/graphql":
            asked = json.loads(body)
            answer = {"data": self.server.answer(asked["query"], asked.get("variables"))}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass
