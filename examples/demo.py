"""`make demo`: starts Tunery, teaches a small model to triage support tickets, and tries it.

It uses the Python client as any program would, and then plain transformers on the merged model.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.progress import Progress

from tunery import Client, TuneryError
from tunery.types import Job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".tunery" / "demo"
ROWS = (ROOT / "core/data/samples/tickets.jsonl").read_text().splitlines()
TRAINING, HELD_OUT = ROWS[:184], ROWS[184:]


@contextmanager
def service() -> Iterator[Client]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TUNERY_")}
    command = [sys.executable, "-P", "-m", "tunery", "serve", "--port", "0"]
    with subprocess.Popen(
        command, env=environment | {"TUNERY_HOME": str(HOME)}, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            started = re.search(r"http://\S+", process.stdout.readline())
            if started is None:
                sys.exit("The service did not start.")
            yield Client(started[0], (HOME / "admin.key").read_text())
        except TuneryError as error:
            sys.exit(error.message)
        finally:
            process.terminate()


def fine_tune(client: Client) -> Job:
    # A demo that was interrupted would resume, ahead of this one.
    for job in client.jobs(status=["validating", "queued", "running"]):
        client.cancel(job)
    train, held_out = (
        client.upload("\n".join(rows).encode(), name="tickets.jsonl").id
        for rows in (TRAINING, HELD_OUT)
    )
    spec = {
        "model": MODEL,
        "name": "demo",
        "data": {"train": train, "eval": held_out},
    }
    with Progress() as bar:
        task = bar.add_task("starting", total=None)
        for job in client.watch(client.submit(spec)):
            now = job.progress
            label = (now.stage or job.status) + (f", loss {now.loss:.3f}" if now.loss else "")
            bar.update(task, description=label, completed=now.step, total=now.total_steps)
    return client.wait(job)


def answers(model_name: str, conversations: list[list[dict[str, str]]]) -> list[str]:
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return tokenizer.batch_decode(
        output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )


def main() -> None:
    print(f"Fine-tuning {MODEL} on {len(TRAINING)} support tickets.", flush=True)
    with service() as client:
        job = fine_tune(client)
        report, merged = client.report(job), client.artifact(job, "merged").path

    shown = [json.loads(row)["messages"] for row in HELD_OUT[:4]]
    before, after = (answers(name, [row[:-1] for row in shown]) for name in (MODEL, merged))
    for (_, ticket, wanted), old, new in zip(shown, before, after, strict=True):
        print(f"\n{ticket['content']}")
        print(f"  before: {' '.join(old.split())}\n  after:  {new}\n  wanted: {wanted['content']}")
    loss = report.held_out
    print(f"\nHeld-out loss: {loss.before:.2f} -> {loss.after:.2f} ({report.verdict})")
    print(f"The merged model is in {merged}")


if __name__ == "__main__":
    main()
