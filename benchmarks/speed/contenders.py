"""One trainer in a process of its own. It takes a step each time that it is sent a line.

python -m benchmarks.speed.contenders TASK.json {tunery,defaults,ROWS_IN_A_MICRO_BATCH}
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from rapidfuzz import fuzz
from transformers import AutoTokenizer, TrainerCallback, set_seed
from transformers.utils import is_flash_attn_2_available

from benchmarks.speed.arithmetic import needed_operations
from core.data.token_file import read_tokens
from core.learner import Learner
from core.models.config import load_config, skeleton
from core.protocol.tasks import JobTask, StepDone
from core.sizing.peak import peak_memory_bytes
from core.sizing.shape import Shape
from core.training.run import train
from core.workspace.job import Job


class Turns(TrainerCallback):
    def __init__(self) -> None:
        self._answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # libraries print

    def wait(self) -> None:
        if not sys.stdin.readline():
            os._exit(0)
        self._began = time.perf_counter()

    def stop_clock(self) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - self._began

    def answer(self, seconds: float, loss: float | None, **more: float) -> None:
        step = {"seconds": seconds, "loss": loss, "peak": peak_memory_bytes()} | more
        print(json.dumps(step), file=self._answers)
        self.wait()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        self.answer(self.stop_clock(), logs["loss"])


def run_tunery(task: JobTask, turns: Turns) -> None:
    base = task.plan.start.base
    shape = Shape.of(skeleton(base, load_config(base, {}), "tokens"))

    def report(update: Any) -> None:
        if isinstance(update, StepDone):
            seconds, batch = turns.stop_clock(), updates.call_args.args[1]
            operations = needed_operations(batch, shape, task.plan)
            turns.answer(seconds, update.metrics["loss"], operations=operations)

    spy = {"autospec": True, "side_effect": Learner.forward_backward}
    with patch.object(Learner, "forward_backward", **spy) as updates:
        train(Job(task), report, lambda: False)


def run_trl(task: JobTask, turns: Turns, micro_batch: int | None) -> None:
    """With no `micro_batch`, all that the job leaves open is at TRL's default."""
    plan, training, algorithm = task.plan, task.plan.spec.training, task.plan.spec.algorithm
    name, rows = algorithm.name, training.batch_size * getattr(algorithm, "group_size", 1)
    settings: dict[str, Any] = {
        "output_dir": str(task.attempt_folder / f"trl-{micro_batch}"),
        "use_cpu": plan.device.kind == "cpu",
        "bf16": plan.dtype == "bfloat16",
        "max_steps": plan.steps,
        "learning_rate": training.learning_rate,
        "per_device_train_batch_size": micro_batch or rows,
        "gradient_accumulation_steps": rows // (micro_batch or rows),
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if micro_batch:
        settings |= {"activation_checkpointing": False, "model_init_kwargs": {"dtype": plan.dtype}}
        has_flash = is_flash_attn_2_available()
        if has_flash:
            settings["model_init_kwargs"]["attn_implementation"] = "flash_attention_2"
        if name == "sft":  # on a GPU, SDPA's mask for packed rows costs more than their padding
            settings["padding_free"] = micro_batch > 1 and (has_flash or settings["use_cpu"])
    more = {}
    if name == "sft":
        settings["completion_only_loss"] = True
    if name == "grpo":
        more = {"reward_funcs": _similarity}
        settings |= {"num_generations": algorithm.group_size, "beta": algorithm.beta}
        settings |= {"max_completion_length": algorithm.max_new_tokens}
    tokenizer = AutoTokenizer.from_pretrained(task.prepared / "tokenizer")
    set_seed(training.seed)
    getattr(trl, f"{name.upper()}Trainer")(
        plan.start.base.name,
        args=getattr(trl, f"{name.upper()}Config")(**settings),
        train_dataset=_same_rows(task, tokenizer),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[turns],
        **more,
    ).train()


def _same_rows(task: JobTask, tokenizer: Any) -> Dataset:
    """The plan's own tokens; as text, for the trainers that take nothing else."""
    rows, name = [], task.plan.spec.algorithm.name
    added = len(tokenizer("")["input_ids"])  # TRL will add its BOS again
    for example in read_tokens(task.prepared)["train"]:
        (ids, *others), [trained, *_] = example["input_ids"], example["trained"]
        start = trained.index(True) if any(trained) else len(ids)
        prompt = {"prompt": tokenizer.decode(ids[added:start])}
        if name == "sft":
            rows.append({"input_ids": ids, "completion_mask": list(map(int, trained))})
        elif name == "dpo":
            chosen, rejected = (tokenizer.decode(side[start:]) for side in (ids, *others))
            rows.append(prompt | {"chosen": chosen, "rejected": rejected})
        else:
            rows.append(prompt | {"reply": json.loads(example["about"])["reference"]})
    return Dataset.from_list(rows)


def _similarity(completions: list[str], reply: list[str], **_: Any) -> list[float]:
    return [fuzz.ratio(a.lower(), b.lower()) / 100 for a, b in zip(completions, reply, strict=True)]


if __name__ == "__main__":
    job_task, who = JobTask.model_validate_json(Path(sys.argv[1]).read_bytes()), sys.argv[2]
    clock = Turns()
    clock.wait()
    if who == "tunery":
        run_tunery(job_task, clock)
    else:
        run_trl(job_task, clock, None if who == "defaults" else int(who))
