"""Tunery's core against TRL on the same rows, model and batch size: time, peak memory and loss.

    python -m benchmarks.speed [--model ID | --shape llama-8b] [--data ROWS.jsonl] [--only sft dpo]

TRL runs without activation checkpointing, at the micro-batch size that is fastest in short trials.
Each trainer has its own process and the same allocator settings, and they take their steps in
turns, so that a slow spell of the machine falls on all alike. Where more than one step is timed,
another warms up first. Each row is printed and saved as soon as it is ready.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from benchmarks.speed import tables
from benchmarks.speed.arithmetic import matmul_rates
from benchmarks.speed.cases import CASES, HYBRID_SHAPE, Case
from benchmarks.speed.race import Race, run_race
from benchmarks.speed.turns import ContenderError, run_apart, share_imports
from benchmarks.speed.workload import make_rows, plan_job, read_rows
from core.engine.kernel_choice import choice_of_box, processor_name
from core.planning.downloads import download_weights
from tests.support.shapes import SHAPES, write_model

SAMPLING = "sampling"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, [*CASES, SAMPLING]
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--shape", choices=SHAPES, help="a random model in place of --model")
    add("--hybrid-model", help=f"for the hybrid rows, in place of a random {HYBRID_SHAPE}")
    add("--data", type=Path, help="JSON lines of a prompt and its completion")
    add("--only", nargs="+", choices=names, default=names, help="the rows to run")
    add("--steps", type=int, help="that are timed, in place of each row's own number")
    add("--scale", type=int, default=1, help="times the usual rows a step")
    add("--micro-batches", type=int, nargs="*", help="race TRL at each of these, with no trials")
    add("--defaults", action=argparse.BooleanOptionalAction, help="race TRL at its defaults too")
    add("--llama-cpp", help="for the sampling row: the folder that holds llama-server")
    add("--gguf", help="for the sampling row: the model, converted for llama.cpp")
    add("--output", type=Path, default=Path("build/speed.md"), help="where the tables are saved")
    return parser.parse_args()


def describe_machine() -> str:
    if torch.cuda.is_available():
        return f"# {torch.cuda.get_device_name()}, torch {torch.__version__}"
    rates = matmul_rates("cpu", "bfloat16")
    listed = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items())
    return (
        f"# {processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}\n\n"
        f"Matrix products in GFLOP/s: {listed}.\nTunery's kernels: {choice_of_box()}."
    )


def adjusted(case: Case, arguments: argparse.Namespace) -> Case:
    is_emulated = not torch.cuda.is_available() and choice_of_box().bfloat16.many_rows == "widened"
    if case.dtype == "bfloat16" and is_emulated:  # a whole step would take TRL several minutes
        title = f"{case.title}, which this processor emulates: one row"
        return replace(case, title=title, batch_size=1, timed_steps=1)
    steps = arguments.steps or case.timed_steps
    return replace(case, batch_size=case.batch_size * arguments.scale, timed_steps=steps)


def model_for(arguments: argparse.Namespace, folder: Path, *, is_hybrid: bool) -> str:
    """Returns a model's name or folder. A random one is written when it is first asked for."""
    name = arguments.hybrid_model if is_hybrid else None if arguments.shape else arguments.model
    if name:
        return str(Path(name).resolve()) if Path(name).is_dir() else name
    shape = HYBRID_SHAPE if is_hybrid else arguments.shape
    if not (folder / shape).exists():
        run_apart(write_model, shape, folder / shape)
        if not arguments.shape:
            borrow_tokenizer(arguments.model, folder / shape)
    return str(folder / shape)


def borrow_tokenizer(model: str, folder: Path) -> None:
    """Gives a random model another's tokenizer if that fits, so that its rows are as long."""
    tokenizer, config = AutoTokenizer.from_pretrained(model), AutoConfig.from_pretrained(folder)
    if len(tokenizer) <= config.vocab_size:
        for settings in (config, GenerationConfig.from_pretrained(folder)):
            settings.bos_token_id = tokenizer.bos_token_id
            settings.eos_token_id = tokenizer.eos_token_id
            settings.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def race_case(name: str, arguments: argparse.Namespace, folder: Path) -> Race:
    case = adjusted(CASES[name], arguments)
    steps = case.timed_steps + (case.timed_steps > 1)
    count = steps * case.batch_size + 1
    rows = read_rows(arguments.data, count) if arguments.data else make_rows(count)
    model = model_for(arguments, folder, is_hybrid=case.is_hybrid)
    task = plan_job(case, model, rows, steps, folder / name)
    download_weights(task.plan)
    return run_race(case, task, arguments.micro_batches, bool(arguments.defaults))


def sampling_table(arguments: argparse.Namespace, folder: Path) -> str:
    options = {
        "--model": model_for(arguments, folder, is_hybrid=False),
        "--rounds": arguments.steps or 1,
        "--data": arguments.data,
        "--llama-cpp": arguments.llama_cpp,
        "--gguf": arguments.gguf,
    }
    command = [sys.executable, "-m", "benchmarks.sampling"]
    command += [f"{option}={value}" for option, value in options.items() if value]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        raise ContenderError(run.stderr[-3000:])
    return f"## Sampling alone\n\n{run.stdout.strip()}"


def main() -> None:
    arguments, races, failed = parse_arguments(), [], []
    share_imports()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, arguments.output.open("w") as saved:

        def publish(text: str) -> None:
            for file in (sys.stdout, saved):
                print(text, end="\n\n", file=file, flush=True)

        publish(describe_machine())
        for name in dict.fromkeys(arguments.only):
            began = time.monotonic()
            try:
                if name == SAMPLING:
                    publish(sampling_table(arguments, Path(folder)))
                else:
                    races.append(race_case(name, arguments, Path(folder)))
                    publish(tables.details(races[-1]))
            except ContenderError as error:  # the other rows are still worth having
                failed.append(name)
                publish(f"## {name} failed\n\n```\n{error}\n```")
            publish(f"This row took {time.monotonic() - began:.0f} s.")
        if races:
            publish(tables.summary(races))
    if failed:
        sys.exit(f"These rows failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
