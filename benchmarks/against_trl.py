"""One SFT job through the service, and the same in stock TRL: held-out loss, time and memory.

    python -m benchmarks.against_trl TRAIN.jsonl HELD_OUT.jsonl [--seed 42]

Rows have `prompt` and `completion`. Both results are scored by one function, in plain transformers.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from core.sizing.peak import peak_memory_bytes
from tests.support.stack import Stack

MODEL, SYSTEM, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", "Answer.", 5e-4


def conversations(path: Path) -> list[dict]:
    return [
        {
            "prompt": [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": row["prompt"]},
            ],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in map(json.loads, path.read_text().splitlines())
    ]


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, path: Path) -> float:
    """Returns the mean loss over the completions' tokens, end-of-turn tokens included."""
    tokenizer, losses = AutoTokenizer.from_pretrained(MODEL), []
    for row in conversations(path):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)[
            "input_ids"
        ]
        reply = tokenizer.encode(row["completion"][0]["content"] + tokenizer.eos_token)
        ids = torch.tensor([prompt + reply], device=model.device)
        logits = model.eval()(ids).logits[0, len(prompt) - 1 : -1].float()
        losses.append(
            torch.nn.functional.cross_entropy(logits, ids[0, len(prompt) :], reduction="none")
        )
    return torch.cat(losses).mean().item()


def with_tunery(train: Path, held_out: Path, seed: int, folder: Path) -> tuple[float, float, int]:
    with Stack(folder) as stack:
        stack.start("serve", devices=None)
        data = {
            "train": stack.upload(train.read_bytes()),
            "system_prompt": SYSTEM,
            "eval_fraction": 0,
        }
        spec = {"model": MODEL, "data": data, "training": {"learning_rate": RATE, "seed": seed}}
        job_id = stack.succeed(stack.submit(spec), seconds=3600)["id"]
        events, merged = stack.items(job_id, "events"), stack.artifact_path(job_id, "merged")
    training = next(event["data"] for event in events if event["type"] == "stage")
    loss = held_out_loss(AutoModelForCausalLM.from_pretrained(merged), held_out)
    return loss, training["seconds"], training["peak_memory_bytes"]


def with_trl(train: Path, held_out: Path, seed: int, folder: Path) -> tuple[float, float, int]:
    began = time.monotonic()
    settings = {"num_train_epochs": 1, "learning_rate": RATE, "seed": seed, "disable_tqdm": True}
    trainer = SFTTrainer(
        MODEL,
        SFTConfig(str(folder), bf16=torch.cuda.is_available(), **settings),
        train_dataset=Dataset.from_list(conversations(train)),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )
    trainer.train()
    seconds, peak = time.monotonic() - began, peak_memory_bytes()
    return held_out_loss(trainer.model, held_out), seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--seed", type=int, default=42)
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    results = {}
    for name, run in (("TRL", with_trl), ("Tunery", with_tunery)):
        with tempfile.TemporaryDirectory() as folder:
            results[name] = run(arguments.train, arguments.held_out, arguments.seed, Path(folder))
        loss, seconds, peak = results[name]
        print(f"{name}: loss {loss:.4f}, {seconds:.0f} s to load and train, {peak / 2**30:.2f} GiB")
    ratios = [ours / theirs for ours, theirs in zip(results["Tunery"], results["TRL"], strict=True)]
    print("Tunery / TRL: loss {:.2f}, time {:.2f}, memory {:.2f}".format(*ratios))


if __name__ == "__main__":
    main()
