"""The jobs of `tunery doctor --self-test`, and what each must show to pass."""

import json
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tunery.client import Client
from tunery.errors import TuneryError
from tunery.types import Job, Metric

STEPS = 12
SECONDS_FOR_EACH = 900
_WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sings"]
_TRAINING = {
    "max_steps": STEPS,
    "batch_size": 4,
    "max_length": 2048,
    "learning_rate": 1e-3,
    "schedule": "constant",
    "warmup_steps": 0,
}
_GRPO = {"name": "grpo", "graders": ["similarity"], "group_size": 4, "max_new_tokens": 16}


@dataclass
class Result:
    name: str
    ok: bool = False
    detail: str = ""
    seconds: float = 0
    tokens_per_second: float | None = None
    estimated_memory_bytes: int | None = None
    peak_memory_bytes: int | None = None


class Failure(Exception):
    """A job did not do what its case demands."""


class Cases:
    def __init__(self, client: Client, folder: Path, prompt_words: int) -> None:
        """`folder` holds the model, in `model`."""
        self._client, self._folder = client, folder
        self._file = client.upload(_rows(prompt_words), name="rows.jsonl").id
        self._lora: Job | None = None
        self._job: Job | None = None  # the job of the running case

    def for_devices(self, worker: dict[str, Any]) -> Iterator[tuple[str, Callable[[], Result]]]:
        """Yields each case's name, and a function that runs it. Later ones build on the first."""
        cases: dict[str, Callable[[], str]] = {
            "LoRA": self._first_lora,
            "QLoRA": partial(self._learns, quantization="nf4"),
            "DPO": partial(self._learns, algorithm="dpo"),
            "GRPO": self._grpo,
            "resume": self._resume,
            "export": self._export,
        }
        if sum(device["id"].startswith("GPU-") for device in worker["devices"]) > 1:
            for strategy in ("data_parallel", "sharded", "layers"):
                cases[f"two GPUs, {strategy}"] = partial(self._on_two_gpus, strategy)
        for name, case in cases.items():
            yield name, partial(self._run, name, case)

    def _run(self, name: str, case: Callable[[], str]) -> Result:
        result, began, self._job = Result(name), time.monotonic(), None
        try:
            result.detail, result.ok = case(), True
        except (Failure, TuneryError) as error:
            result.detail = str(error)
        result.seconds = time.monotonic() - began
        if self._job:
            self._measure(self._client.job(self._job), result)
        return result

    def _measure(self, job: Job, result: Result) -> None:
        if not job.has_ended:
            self._client.cancel(job)
        events = list(self._client.events(job))
        peaks = [event.data["peak_memory_bytes"] for event in events if event.type == "stage"]
        result.peak_memory_bytes = max(peaks, default=None)
        if job.plan:
            result.estimated_memory_bytes = job.plan.device.model_dump()["uncorrected_memory_bytes"]
        if (metrics := self._client.metrics(job)) and job.attempts == 1:
            result.tokens_per_second = _steady_speed(metrics)
        fallbacks = (
            "fast_path",
            "triton_unavailable",
            "linear_attention_unavailable",
            "out_of_memory",
        )
        result.detail += "".join(f" {event.message}" for event in events if event.type in fallbacks)

    def _submit(self, training: dict[str, Any] | None = None, **settings: Any) -> Job:
        spec = {
            "model": str(self._folder / "model"),
            "data": {"train": self._file, "eval_fraction": 0.05},
            "training": _TRAINING | (training or {}),
            "evaluation": {"general_text": False, "answers": 2, "max_new_tokens": 8},
            "exports": ["adapter"],
        }
        self._job = self._client.submit(spec | settings)
        return self._job

    def _wait(self, job: Job, until: Callable[[Job], bool] = lambda _: False) -> Job:
        for now in self._client.watch(job, timeout=SECONDS_FOR_EACH):
            if now.error:
                raise Failure(now.error.message)
            if now.queue and now.queue.reason.code in ("other_programs", "no_device"):
                raise Failure(now.queue.reason.message)
            if until(now):
                break
        return now

    def _losses(self, job: Job) -> list[float]:
        return [math.nan if m.loss is None else m.loss for m in self._client.metrics(job)]

    def _learns(self, **settings: Any) -> str:
        job = self._wait(self._submit(**settings))
        first, *_, last = self._losses(job)
        if not last < first:
            raise Failure(f"The loss did not fall: it went from {first:.3f} to {last:.3f}.")
        return f"The loss fell from {first:.2f} to {last:.2f}."

    def _first_lora(self) -> str:
        detail = self._learns()
        self._lora = self._job
        return detail

    def _grpo(self) -> str:
        settings = {"algorithm": _GRPO, "evaluation": {"general_text": False}}
        job = self._wait(self._submit({"max_steps": 3, "batch_size": 2}, **settings))
        gap = max(m.model_dump()["sampler_gap"] or 0 for m in self._client.metrics(job))
        if gap > 0.1:
            raise Failure(f"The sampler and the trainer differ by {gap:.2g} nats a token.")
        return f"The sampler and the trainer agree to {gap:.1g} nats."

    def _resume(self) -> str:
        lora = self._client.metrics(self._needs_lora())
        # Long enough that the pause arrives before the end, on any device.
        steps = max(STEPS, math.ceil(5 * _steady_speed(lora) / lora[0].tokens))
        job = self._submit({"max_steps": steps})
        self._client.pause(self._wait(job, lambda now: now.progress.step > 0))
        paused = self._wait(job, lambda now: now.status == "paused")
        self._wait(self._client.resume(paused))
        self._compare_with_lora(job)
        return f"Paused at step {paused.progress.step}, and kept LoRA's losses."

    def _export(self) -> str:
        self._job = self._client.submit({"model": self._needs_lora().id, "algorithm": "merge"})
        report = self._client.report(self._wait(self._job))
        [check] = [check for check in report.checks if check.artifact == "merged"]
        if not check.conclusive:
            raise Failure("The merge cannot be told from the model that was not trained.")
        self._client.download(self._job, self._folder / "merged", artifact="merged")
        return f"The reloaded merge is {check.kl_export:.1g} nats from the adapter."

    def _on_two_gpus(self, strategy: str) -> str:
        self._needs_lora()
        self._compare_with_lora(
            self._wait(self._submit(resources={"devices": 2, "strategy": strategy}))
        )
        return "The losses are those of one GPU."

    def _needs_lora(self) -> Job:
        if self._lora is None:
            raise Failure("This builds on the LoRA test, which failed.")
        return self._lora

    def _compare_with_lora(self, job: Job) -> None:
        pairs = zip(self._losses(job), self._losses(self._needs_lora()), strict=False)
        for step, (ours, theirs) in enumerate(pairs, 1):
            if not math.isclose(ours, theirs, rel_tol=0.1, abs_tol=0.1):  # 16 bits round coarsely
                raise Failure(f"At step {step} the loss is {ours:.3f}, and LoRA's {theirs:.3f}.")


def _steady_speed(metrics: list[Metric]) -> float:
    """Returns the tokens a second after the first step, which compiles kernels and fills caches.

    A step's own figure is the mean over the steps so far, up to the last 20.
    """
    first, steps = metrics[0], metrics[:20]
    tokens = sum(step.tokens for step in steps)
    seconds = tokens / steps[-1].tokens_per_second - first.tokens / first.tokens_per_second
    return (tokens - first.tokens) / seconds if seconds > 0 else first.tokens_per_second


def _rows(prompt_words: int) -> bytes:
    """Returns JSONL rows with prompts of varied length, and one easily learnt chosen completion."""
    draw = random.Random(0)

    def text(words: int) -> str:
        return " ".join(draw.choices(_WORDS, k=draw.randint(words // 2, words)))

    rows = (
        {"prompt": text(prompt_words), "chosen": "The blue bird sings.", "rejected": text(6)}
        for _ in range(80)
    )
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
