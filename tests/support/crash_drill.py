"""Tiny jobs under random faults, then a check that nothing was lost, doubled or changed."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from core.folders import find_damage, sha256_of
from tests.support import servers
from tests.support.stack import ENDED, Stack
from tests.support.tiny import echo_rows, jsonl, make_model

STEPS, LEASE_SECONDS = 24, 6
_RL = {"name": "grpo", "graders": ["similarity"], "group_size": 2, "max_new_tokens": 4}
# Jobs take these in turn: an algorithm, and whether the job starts from the one before it.
KINDS = [("sft", False), (_RL, True), (_RL, False)]
_MEASURES = ("step", "loss", "eval_loss", "reward", "eval_reward")
BACKLOG = 4  # the next fault waits until at most this many jobs are unfinished


class Drill:
    def __init__(self, kind: str, folder: Path, seed: int, cleanup: ExitStack) -> None:
        self._draw, self._port = random.Random(seed), str(servers.free_port())
        self._model, self._is_apart = make_model(folder / "model"), kind == "apart"
        self._ids: dict[int, str] = {}
        self._thaws: list[threading.Timer] = []
        self.faults: dict[str, Callable[[], None]] = {
            "API killed": self._kill_the_api,
            "worker killed": lambda: self._kill("worker"),
            "job process killed": self._kill_a_stage,
            "worker frozen": self._freeze,
        }
        settings = {
            "TUNERY_LEASE_SECONDS": str(LEASE_SECONDS),
            # Faults are so frequent that three in a row without a checkpoint are common.
            "TUNERY_MAX_FAILURES": "100",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "DRILL": str(folder),  # every process of this service inherits it
        }
        if self._is_apart:
            database = cleanup.enter_context(servers.postgresql_server())
            redis = cleanup.enter_context(servers.redis())
            settings |= {"TUNERY_DATABASE_URL": database.url, "TUNERY_BROKER_URL": redis.url}
            settings["TUNERY_API_PROCESSES"] = "2"
            self.faults |= {"Redis emptied": redis.restart, "PostgreSQL crashed": database.restart}
        self.stack = cleanup.enter_context(Stack(folder, **settings))
        for name in ("api", "worker-1", "worker-2", "worker-3") if self._is_apart else ["serve"]:
            self.stack.start(name, port=self._port)
        self._data = self.stack.upload(jsonl(echo_rows(40)))

    def submit(self, number: int) -> str:
        algorithm, is_chained = KINDS[number % len(KINDS)]
        training = {
            "max_steps": STEPS,
            "batch_size": 4,
            "checkpoint_every": 4,
            "learning_rate": 4e-3,
        }
        spec = {
            "model": self._ids[number - 1] if is_chained else str(self._model),
            "algorithm": algorithm,
            "data": {"train": self._data},
            "training": training | {"seed": number % len(KINDS)},
        }
        if algorithm == "sft":
            spec["lora"] = {"dropout": 0.1}
        job = self._call("POST", "/jobs", json=spec, headers={"Idempotency-Key": str(number)})
        self._ids[number] = job["id"]
        return job["id"]

    def unfinished(self) -> int:
        return len(self._call("GET", "/queue")["data"])

    def wait_until_at_most(self, count: int) -> None:
        def is_reached() -> bool:
            time.sleep(0.3)
            return self.unfinished() <= count

        servers.wait_for(is_reached, f"at most {count} unfinished jobs", 900)

    def run(self, jobs: int, faults: int) -> tuple[list[str], Counter[str]]:
        """Submits jobs and injects faults.

        Returns the jobs' ids, and a count of each fault. Every kind of fault comes equally often,
        each while some job is unfinished. If the jobs run out before the faults do, more are added.
        """
        kinds = (list(self.faults) * faults)[:faults]
        self._draw.shuffle(kinds)
        submitted: list[str] = []
        for number, kind in enumerate(kinds):
            while len(submitted) < min(jobs, 2 + (jobs - 2) * number / faults):
                submitted.append(self.submit(len(submitted)))
            self.wait_until_at_most(BACKLOG)
            time.sleep(self._draw.uniform(0, 1))
            if not self.unfinished():
                submitted.append(self.submit(len(submitted)))
            self.faults[kind]()
            print(f"Fault {number + 1}: {kind}; {len(submitted)} jobs so far", flush=True)
        submitted += map(self.submit, range(len(submitted), jobs))
        for thaw in self._thaws:
            thaw.join()
        self.wait_until_at_most(0)
        return submitted, Counter(kinds)

    def strays(self) -> list[psutil.Process]:
        """Returns the stages that still run, and this service's orphaned processes."""
        own, found = self.stack.descendants(), self.stack.stage_processes()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("DRILL") == str(self.stack.folder) and process not in own:
                    found.append(process)
        return found

    def _call(self, method: str, path: str, **request: object) -> dict:
        def answer() -> httpx.Response | None:
            self._revive()
            with suppress(httpx.TransportError):
                got = self.stack.http.request(method, path, **request)
                return None if got.status_code == 503 else got.raise_for_status()
            return None

        return servers.wait_for(answer, "the API").json()

    def _revive(self) -> None:
        """Restarts dead processes, as systemd or Docker would. `tunery serve` restarts its own."""
        for name, process in self.stack.processes.items():
            if self._is_apart and process.poll() is not None:
                self.stack.spawn(name, process.args)

    def _one(self, module: str) -> psutil.Process:
        def running() -> list[psutil.Process]:
            self._revive()
            with suppress(psutil.Error):
                lines = {process: process.cmdline() for process in self.stack.descendants()}
                return [each for each, line in lines.items() if line[2:4] == ["-m", module]]
            return []

        return self._draw.choice(servers.wait_for(running, f"a running {module}"))

    def _kill(self, module: str) -> None:
        with suppress(psutil.NoSuchProcess):
            self._one(module).kill()

    def _kill_the_api(self) -> None:
        """Kills the API's main process or, if it has several, any one of them."""
        with suppress(psutil.NoSuchProcess):
            first = self._one("api")
            others = [each for each in first.children() if "spawn_main" in str(each.cmdline())]
            self._draw.choice([first, *others]).kill()

    def _kill_a_stage(self) -> None:
        def has_killed() -> bool:
            with suppress(psutil.NoSuchProcess, IndexError):
                self._draw.choice(self.stack.stage_processes()).kill()
                return True
            return not self.unfinished()

        servers.wait_for(has_killed, "a stage to kill")

    def _freeze(self) -> None:
        """Suspends a worker for a random time, which may be shorter or longer than a lease."""
        worker = self._one("worker")

        def thaw() -> None:
            with suppress(psutil.NoSuchProcess):
                worker.resume()

        worker.suspend()
        self._thaws.append(threading.Timer(self._draw.uniform(0.3, 1.5) * LEASE_SECONDS, thaw))
        self._thaws[-1].start()


def outcome(stack: Stack, job_id: str) -> dict[str, object]:
    """Returns everything about a job's result that must be the same as in an undisturbed run."""
    job = stack.get(f"/jobs/{job_id}")
    if job["status"] != "succeeded":
        return {"status": (job["status"], job["error"])}
    statuses = [event["data"]["status"] for event in stack.events(job_id, "status")]
    folders = [Path(artifact["path"]) for artifact in stack.items(job_id, "artifacts")]
    return {
        "status": job["status"],
        "endings": sum(status in ENDED for status in statuses),
        "metrics": [list(map(step.get, _MEASURES)) for step in stack.items(job_id, "metrics")],
        "samples": stack.get(f"/jobs/{job_id}/samples")["data"],
        "adapter": sha256_of(stack.artifact_path(job_id, "adapter") / "adapter_model.safetensors"),
        "artifacts": {folder.name: find_damage(folder) for folder in folders},
    }


def drill(kind: str, folder: Path, jobs: int, faults: int, seed: int) -> list[str]:
    """Runs the drill, and returns a description of each problem that it found."""
    with ExitStack() as cleanup:
        drill = Drill(kind, folder, seed, cleanup)
        stack, began = drill.stack, time.monotonic()
        calm = [drill.submit(number) for number in range(-len(KINDS), 0)]
        expected = [outcome(stack, stack.succeed(job_id, 600)["id"]) for job_id in calm]
        submitted, dealt = drill.run(jobs, faults)
        problems = [
            f"{job_id}: {name} is {value}, not {expected[number % len(KINDS)][name]}"
            for number, job_id in enumerate(submitted)
            for name, value in outcome(stack, job_id).items()
            if value != expected[number % len(KINDS)][name]
        ]
        stored = stack.get("/jobs", limit=100)["data"]
        if len(stored) != min(len(calm + submitted), 100):
            problems.append(f"{len(stored)} jobs are stored, not {len(calm + submitted)}")
        with suppress(AssertionError):  # a process that is ending is no stray
            servers.wait_for(lambda: not drill.strays(), "processes to end", 30)
        problems += [f"stray process: {process}" for process in drill.strays()]
        attempts = [job["attempts"] for job in stored if job["id"] in submitted]
        print(f"{kind}: {dealt.total()} faults while jobs were unfinished: {dict(dealt)}")
        print(
            f"{len(submitted)} jobs took {sum(attempts)} attempts (at most {max(attempts)}), "
            f"in {time.monotonic() - began:.0f} s. Problems: {problems or 'none'}"
        )
        return problems
