"""How soon chat starts answering, and its memory against the estimate, on a running service.

    python -m benchmarks.chat

Each time runs from the `openai` client's call to the first piece of text.
"""

import statistics
import tempfile
import time
from pathlib import Path

import openai

from benchmarks.service import MODEL, peak_megabytes
from tests.support.stack import Stack

QUESTIONS = [f"Tell me a story about {n} cats." for n in range(2, 9)]


def first_text(client: openai.OpenAI, model: str, question: str) -> float:
    began, seconds = time.monotonic(), []
    messages = [{"role": "user", "content": question}]
    for chunk in client.chat.completions.create(
        model=model, messages=messages, temperature=0, max_tokens=4, stream=True
    ):
        if chunk.choices[0].delta.content:
            seconds.append(time.monotonic() - began)
    return seconds[0]


def say(what: str, times: list[float]) -> None:
    median = statistics.median(times)
    print(f"{what}: median {median:.2f} s, most {max(times):.2f} s, of {len(times)}")


def say_memory(stack: Stack, when: str) -> None:
    [process], [worker] = stack.chat_processes(), stack.get("/workers")["data"]
    estimate, peak = worker["chat"]["memory_bytes"] / 1e6, peak_megabytes(process.pid)
    print(f"Memory {when}: peak {peak:.0f} MB, {peak / estimate:.2f} of the estimate")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        spec = {
            "model": MODEL,
            "data": {"train": {"sample": "tickets"}, "max_rows": 4, "eval_fraction": 0},
            "training": {"max_steps": 2, "batch_size": 1, "checkpoint_every": 1},
            "exports": ["adapter"],
            "evaluation": {"answers": 0},
        }
        job_id = stack.start("serve").succeed(stack.submit(spec), seconds=600)["id"]
        adapters = [job_id, stack.items(job_id, "checkpoints")[0]["id"]]
        key = (stack.home / "admin.key").read_text().strip()
        client = openai.OpenAI(base_url=f"{stack.url}/v1", api_key=key, max_retries=0)

        say("The first request", [first_text(client, job_id, "Hello!")])
        say("The second request", [first_text(client, job_id, "Hello again!")])
        say("Later ones", [first_text(client, job_id, each) for each in QUESTIONS])
        say("A checkpoint, for the first time", [first_text(client, adapters[1], "Hello!")])
        swaps = [first_text(client, adapters[n % 2], each) for n, each in enumerate(QUESTIONS)]
        say("The two by turns", swaps)
        say_memory(stack, "so far")
        long = [{"role": "user", "content": "One more cat. " * 500}]
        answer = client.chat.completions.create(model=job_id, messages=long, max_tokens=4, n=4)
        say_memory(stack, f"with 4 answers to {answer.usage.prompt_tokens} tokens")


if __name__ == "__main__":
    main()
