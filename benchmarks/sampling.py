"""Tunery's sampler against transformers' `generate`, and against llama.cpp if it is given.

    python -m benchmarks.sampling [--data ROWS.jsonl] [--llama-cpp FOLDER --gguf FILE]

All write the same number of tokens after the same prompts, at temperature 1, with the same number
of rows at once. Each completion is made as long as one of the data's own, so the lengths are
unequal and chance favours nobody. The time includes reading the prompts.
"""

import argparse
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import httpx
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from benchmarks.speed.workload import make_rows, read_rows
from core.engine.sampler import SampleRequest, SamplerLimits, Sampling, as_finished

PREFILL_TOKENS = 2048
# Writes the requests' completions, and returns how many tokens they have.
Writer = Callable[[list[SampleRequest]], int]


def make_requests(arguments: argparse.Namespace) -> list[SampleRequest]:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    count = arguments.prompts * arguments.group
    rows = read_rows(arguments.data, count) if arguments.data else make_rows(count)
    requests = []
    for at, (_, completion) in enumerate(rows):
        prompt = tokenizer.encode(f"Question: {rows[at // arguments.group][0]}\nAnswer:")
        length = min(len(tokenizer.encode(completion)), arguments.max_new_tokens)
        requests.append(SampleRequest(prompt, (at,), length))
    return requests


def with_tunery(model: Any, at_once: int, requests: list[SampleRequest]) -> int:
    sampling = Sampling(max(request.max_new_tokens for request in requests), [], str)
    limits = SamplerLimits(at_once, max(len(r.prompt) for r in requests), PREFILL_TOKENS)
    return sum(len(one.ids) for _, one in as_finished(model, requests, sampling, limits))


def with_generate(model: Any, at_once: int, requests: list[SampleRequest]) -> int:
    """`generate` runs every row of a batch until its longest has ended."""
    written = 0
    for first in range(0, len(requests), at_once):
        batch = requests[first : first + at_once]
        rows = [torch.tensor(request.prompt, device=model.device) for request in batch]
        ids, mask = (
            pad_sequence(each, batch_first=True, padding_side="left")
            for each in (rows, [torch.ones_like(row) for row in rows])
        )
        longest = max(request.max_new_tokens for request in batch)
        settings = {"do_sample": True, "top_k": 0, "max_new_tokens": longest}
        new = model.generate(ids, attention_mask=mask, **settings).shape[1] - ids.shape[1]
        written += sum(min(request.max_new_tokens, new) for request in batch)
    return written


@contextmanager
def llama_cpp(programs: Path, gguf: Path, at_once: int, longest: int) -> Iterator[Writer]:
    """Starts llama-server with a slot for each row. It also replaces rows as they finish."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"-m": gguf, "--port": port, "-np": at_once, "-c": at_once * (longest + 1)}
    options["-t"] = torch.get_num_threads()
    command = [programs / "llama-server", *(str(part) for pair in options.items() for part in pair)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)

    def complete(request: SampleRequest) -> int:
        body = {"prompt": request.prompt, "n_predict": request.max_new_tokens, "ignore_eos": True}
        body |= {"samplers": ["temperature"], "temperature": 1}
        return client.post("/completion", json=body).raise_for_status().json()["tokens_predicted"]

    with subprocess.Popen(command, **quiet) as server, client, ThreadPoolExecutor(at_once) as pool:
        try:
            while not _is_ready(client):
                if server.poll() is not None:
                    sys.exit(f"llama-server has stopped. To see why, run {command}.")
                time.sleep(0.1)
            yield lambda requests: sum(pool.map(complete, requests))
        finally:
            server.kill()


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


class OperationCounter(TorchDispatchMode):
    """Counts torch's operations, without those that only make a view of a tensor."""

    count = 0

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})


def operations_a_step(write: Writer, request: SampleRequest) -> int:
    counts = []
    for tokens in (4, 6):  # On a GPU the steps between these are replays of a graph.
        with OperationCounter() as counter:
            write([replace(request, max_new_tokens=tokens)])
        counts.append(counter.count)
    return (counts[1] - counts[0]) // 2


def race(writers: dict[str, Writer], requests: list[SampleRequest], rounds: int) -> None:
    """Times each sampler and prints a table.

    They take turns, so that a slow spell of the machine affects all alike.
    """
    wanted = sum(request.max_new_tokens for request in requests)
    rates: dict[str, list[float]] = {name: [] for name in writers}
    for write in writers.values():
        write([replace(requests[0], max_new_tokens=2)])
    for _ in range(rounds):
        for name, write in writers.items():
            began = time.perf_counter()
            written = write(requests)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            rates[name].append(written / (time.perf_counter() - began))
            print(f"{name}: {rates[name][-1]:.1f} tokens a second", file=sys.stderr, flush=True)
            if written != wanted:
                sys.exit(f"{name} wrote {written} tokens, and not {wanted}.")
    print("| | Tokens a second | Rate / `generate`'s (range) | Operations a step |")
    print("|---|---|---|---|")
    for name, own in rates.items():
        ratios = [a / b for a, b in zip(own, rates["`generate`"], strict=True)]
        count = "" if name == "llama.cpp" else operations_a_step(writers[name], requests[0])
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {median(own):.0f} | {spread} | {count} |", flush=True)


def parse(given: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="JSON lines of a prompt and its completion")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--group", type=int, default=8, help="completions of each prompt")
    parser.add_argument("--at-once", type=int, default=32, help="rows that run together")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--llama-cpp", type=Path, help="the folder that holds llama-server")
    parser.add_argument("--gguf", type=Path, help="the same model, converted for llama.cpp")
    arguments = parser.parse_args(given)
    if bool(arguments.llama_cpp) != bool(arguments.gguf):
        parser.error("--llama-cpp and --gguf go together.")
    return arguments


def main(given: list[str] | None = None) -> None:
    arguments, is_gpu = parse(given), torch.cuda.is_available()
    requests, at_once = make_requests(arguments), arguments.at_once
    dtype = "bfloat16" if is_gpu else "float32"
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    model.to("cuda" if is_gpu else "cpu").eval()
    model.generation_config = GenerationConfig(pad_token_id=0)  # with no stop token
    lengths = [request.max_new_tokens for request in requests]
    print(
        f"\nsampling, {arguments.prompts} prompts x {arguments.group} completions of "
        f"{min(lengths)} to {max(lengths)} tokens (mean {mean(lengths):.0f}), {at_once} at once, "
        f"{dtype}\n"
    )
    writers: dict[str, Writer] = {
        "Tunery": partial(with_tunery, model, at_once),
        "`generate`": partial(with_generate, model, at_once),
    }
    with ExitStack() as stack:
        if arguments.gguf:
            longest = max(len(request.prompt) for request in requests) + max(lengths)
            server = llama_cpp(arguments.llama_cpp, arguments.gguf, at_once, longest)
            writers["llama.cpp"] = stack.enter_context(server)
        race(writers, requests, arguments.rounds)


if __name__ == "__main__":
    main()
