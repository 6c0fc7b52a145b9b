"""The service as real processes, and a caller of its REST API."""

import copy
import os
import re
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil

from tests.support.servers import wait_for
from tunery import Client

ENDED = ("succeeded", "failed", "cancelled")
TUNERY = [sys.executable, "-P", "-m", "tunery"]


class Stack:
    def __init__(self, folder, model_root=None, *, command=TUNERY, **environment):
        self.folder, self.home, self._command = folder, folder / "home", command
        self.processes = {}
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("TUNERY_")}
        self.environment |= {
            "TUNERY_HOME": str(self.home),
            "TUNERY_MODEL_ROOTS": os.pathsep.join(map(str, [model_root or folder, folder])),
            "TUNERY_DATA_ROOTS": str(folder),
            **environment,
        }

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self.processes.values():
            process.wait()
        for name in self.processes if failure else ():
            print(f"--- {name} ---\n{self.output(name)}")

    def start(self, name, *arguments, devices="cpu", port="0"):
        """Starts serve, api, worker or worker-N, and returns once it is ready."""
        command = name.partition("-")[0]
        if command != "worker":
            arguments += ("--port", port)
        if name != "api" and devices:
            arguments += ("--devices", devices)
        self.spawn(name, [*self._command, command, *arguments])
        if command != "worker":
            self.connect(name)
        if name != "api":
            self._await_output(name, "Ready, with")
        return self

    def spawn(self, name, command):
        with (self.folder / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                command, env=self.environment, cwd=self.folder, stdout=log, stderr=log
            )

    def connect(self, name):
        self.url = self._await_output(name, r"Tunery is at (\S+)")[1]
        key = self.environment.get("TUNERY_ADMIN_KEY") or (self.home / "admin.key").read_text()
        headers = {"Authorization": f"Bearer {key.strip()}"}
        self.http = httpx.Client(base_url=f"{self.url}/v1", headers=headers, timeout=120)

    def _await_output(self, name, pattern):
        def printed():
            assert self.processes[name].poll() is None, self.output(name)
            return re.search(pattern, self.output(name))

        return wait_for(printed, f"{name} to start")

    def stop(self, name):
        self.processes[name].terminate()
        return self.processes[name].wait(60)

    def output(self, name):
        return (self.folder / f"{name}.log").read_text()

    def descendants(self):
        running = [psutil.Process(p.pid) for p in self.processes.values() if p.poll() is None]
        return [*running, *(c for process in running for c in process.children(recursive=True))]

    def stage_processes(self):
        return [process for process, name in self._kept_processes() if name != "tunery-chat"]

    def chat_processes(self):
        return [process for process, name in self._kept_processes() if name == "tunery-chat"]

    def _kept_processes(self):
        """Returns the stage and chat processes, with their names.

        Each is a child of a keeper process, which is a child of the fork server.
        """
        found = []
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                line = [process, *process.parents()[:2]]
                if all("worker.process.forkserver" in each.cmdline() for each in line):
                    found.append((process, process.name()))
        return found

    def get(self, path, **parameters):
        answer = self.http.get(path, params=parameters)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def post(self, path, **request):
        answer = self.http.post(path, **request)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def as_new_user(self, name, **fields):
        """Adds a user, and returns a copy of this stack that calls with their key."""
        self.post("/users", json={"name": name, **fields})
        return self.with_key(self.post("/keys", json={"user": name})["secret"])

    def client(self, url=None, **options):
        key = self.http.headers["authorization"].removeprefix("Bearer ")
        return Client(url or self.url, key, **options)

    def with_key(self, key):
        other = copy.copy(self)
        headers = {"Authorization": f"Bearer {key}"}
        other.http = httpx.Client(base_url=self.http.base_url, headers=headers, timeout=120)
        return other

    def patch(self, path, **change):
        answer = self.http.patch(path, json=change)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def upload(self, content, name="data.jsonl"):
        return self.post("/files", files={"file": (name, content)})["id"]

    def submit(self, spec):
        return self.post("/jobs", json=spec)["id"]

    def wait(self, job_id, until=lambda job: False, seconds=120):
        def reached():
            job = self.get(f"/jobs/{job_id}")
            return job if job["status"] in ENDED or until(job) else None

        return wait_for(reached, job_id, seconds)

    def wait_for_step(self, job_id, step):
        job = self.wait(job_id, lambda job: job["progress"]["step"] >= step)
        assert job["status"] == "running", job["error"]
        return job

    def wait_for_status(self, job_id, status):
        job = self.wait(job_id, lambda job: job["status"] == status)
        assert job["status"] == status, job["error"]
        return job

    def events(self, job_id, kind):
        return [event for event in self.items(job_id, "events") if event["type"] == kind]

    def succeed(self, job_id, seconds=120):
        job = self.wait(job_id, seconds=seconds)
        assert job["status"] == "succeeded", (
            job["error"],
            self.http.get(f"/jobs/{job_id}/logs").text,
        )
        return job

    def wait_until_idle(self):
        wait_for(lambda: not self.stage_processes(), "the stages to end")

    def items(self, job_id, kind):
        return self.get(f"/jobs/{job_id}/{kind}", limit=10_000)["data"]

    def artifact_path(self, job_id, name):
        [path] = [a["path"] for a in self.items(job_id, "artifacts") if a["name"] == name]
        return type(self.folder)(path)
