"""The trainers that are compared: Tunery's training stage, and TRL on the same tokens."""

import gc
import json
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from rapidfuzz import fuzz
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from transformers.utils import is_flash_attn_2_available
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from benchmarks.speed.turns import Clock
from core.data.token_file import read_tokens
from core.engine.kernel_choice import JOB_FILE, KernelChoice
from core.models.parts import layer_names
from core.protocol.tasks import JobTask, StepDone
from core.training.run import train
from core.workspace.job import Job

_TRL = {
    "sft": (SFTTrainer, SFTConfig),
    "dpo": (DPOTrainer, DPOConfig),
    "grpo": (GRPOTrainer, GRPOConfig),
}


def run_tunery(clock: Clock, task: JobTask, kernels: KernelChoice | None) -> None:
    """Runs Tunery's training stage. If `kernels` is None, the job chooses its own."""
    if kernels:
        folder = task.job_folder / "given-kernels"
        (folder / "attempt").mkdir(parents=True)
        (folder / JOB_FILE).write_text(kernels.model_dump_json())
        task = task.model_copy(update={"job_folder": folder, "attempt_folder": folder / "attempt"})
    has_begun = False

    def stop() -> bool:
        """Starts the clock on its first call, which a job makes just before its first step."""
        nonlocal has_begun
        if not has_begun:
            has_begun = True
            clock.begin()
        return False

    def report(update: Any) -> None:
        if isinstance(update, StepDone):
            clock.end_step(update.metrics)

    train(Job(task), report, stop)


class _Timer(TrainerCallback):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._clock.begin()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            length = logs.get("completions/mean_length")
            self._clock.end_step({"loss": logs["loss"], "completion_tokens": length})


def run_trl(clock: Clock, task: JobTask, micro_batch: int | None) -> None:
    """Runs TRL's trainer. If `micro_batch` is None, TRL's defaults fill what the job leaves out."""
    settings = _settings(task, task.plan.spec.training.batch_size, micro_batch)
    if micro_batch:
        settings["model_init_kwargs"] = _loading_options(task)
    _trainer(clock, task, task.plan.start.base.name, settings).train()


def try_trl(clock: Clock, task: JobTask, batch_size: int, micro_batches: list[int]) -> None:
    """Takes the same short step at each micro-batch size in turn, to find TRL's fastest.

    On a CPU only the first quarter of the layers run. GRPO is given its completions, since TRL
    samples a step's completions together whatever the size.
    """
    plan = task.plan
    for micro_batch in micro_batches:
        model = AutoModelForCausalLM.from_pretrained(plan.start.base.name, **_loading_options(task))
        if plan.device.kind == "cpu":
            layers = model.get_submodule(layer_names(model)[0].rpartition(".")[0])
            del layers[-(-len(layers) // 4) :]
        settings = _settings(task, batch_size, micro_batch) | {"max_steps": 1}
        more = {}
        if plan.spec.algorithm.name == "grpo":
            more["rollout_func"] = partial(_given_completions, plan.spec.algorithm.max_new_tokens)
        _trainer(clock, task, model, settings, **more).train()
        del model
        gc.collect()


def _given_completions(longest: int, prompts: list[str], trainer: Any) -> dict[str, Any]:
    """Repeats each prompt as its completion, to between half of the limit and all of it."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    lengths = torch.linspace(longest // 2, longest, len(prompts)).int().tolist()
    completions = [list(islice(cycle(p), n)) for p, n in zip(prompt_ids, lengths, strict=True)]
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}


def _loading_options(task: JobTask) -> dict[str, Any]:
    flash = {"attn_implementation": "flash_attention_2"} if is_flash_attn_2_available() else {}
    return {"dtype": task.plan.dtype} | flash


def _settings(task: JobTask, batch_size: int, micro_batch: int | None) -> dict[str, Any]:
    plan, algorithm = task.plan, task.plan.spec.algorithm
    sequences = batch_size * getattr(algorithm, "group_size", 1)
    settings: dict[str, Any] = {
        "output_dir": str(task.attempt_folder / f"trl-{micro_batch}"),
        "use_cpu": plan.device.kind == "cpu",
        "bf16": plan.dtype == "bfloat16",
        "seed": plan.spec.training.seed,
        "max_steps": plan.steps,
        "learning_rate": plan.spec.training.learning_rate,
        "per_device_train_batch_size": micro_batch or sequences,
        "gradient_accumulation_steps": sequences // (micro_batch or sequences),
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    if micro_batch:
        settings["activation_checkpointing"] = False
    if algorithm.name == "sft":
        settings["completion_only_loss"] = True
        # On a GPU, SDPA's mask for packed rows costs more than their padding.
        can_pack = settings["use_cpu"] or is_flash_attn_2_available()
        settings["padding_free"] = can_pack and (micro_batch or 0) > 1
    if algorithm.name == "grpo":
        settings |= {"num_generations": algorithm.group_size, "beta": algorithm.beta}
        settings |= {"max_completion_length": algorithm.max_new_tokens}
    return settings


def _trainer(clock: Clock, task: JobTask, model: Any, settings: dict[str, Any], **more: Any) -> Any:
    spec = task.plan.spec
    trainer_class, config_class = _TRL[spec.algorithm.name]
    if spec.algorithm.name == "grpo":
        more["reward_funcs"] = _similarity
    tokenizer = AutoTokenizer.from_pretrained(task.prepared / "tokenizer")
    set_seed(spec.training.seed)
    return trainer_class(
        model,
        args=config_class(**settings),
        train_dataset=_same_rows(task, tokenizer),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[_Timer(clock)],
        **more,
    )


def _same_rows(task: JobTask, tokenizer: Any) -> Dataset:
    """Returns the plan's own tokens, as text for the trainers that take nothing else."""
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
            rows.append(prompt | {"reference": json.loads(example["about"])["reference"]})
    return Dataset.from_list(rows)


def _similarity(completions: list[str], reference: list[str], **_: Any) -> list[float]:
    pairs = zip(completions, reference, strict=True)
    return [fuzz.ratio(a.lower(), b.lower()) / 100 for a, b in pairs]
