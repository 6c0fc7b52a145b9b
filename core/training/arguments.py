"""The plan as transformers' training arguments."""

from typing import Any

from core.workspace.job import Job

_OPTIMIZERS = {"adamw": "adamw_torch_fused"}
_SCHEDULES = {"constant": "constant_with_warmup"}


def training_arguments(job: Job) -> dict[str, Any]:
    training = job.spec.training
    return {
        "output_dir": str(job.task.attempt_folder / "staging"),
        "use_cpu": job.device == "cpu",
        "bf16": job.plan.dtype == "bfloat16",
        "fp16": job.plan.dtype == "float16",
        "seed": training.seed,
        "max_steps": job.plan.steps,
        # The trainer gets whole optimizer batches; ManagedTrainer cuts them.
        "per_device_train_batch_size": training.batch_size,
        "learning_rate": training.learning_rate,
        "lr_scheduler_type": _SCHEDULES.get(training.schedule, training.schedule),
        "warmup_steps": training.warmup_steps,
        "optim": _OPTIMIZERS.get(training.optimizer, training.optimizer),
        "adam_beta1": training.adam_beta1,
        "adam_beta2": training.adam_beta2,
        "adam_epsilon": training.adam_epsilon,
        "weight_decay": training.weight_decay,
        "max_grad_norm": training.max_grad_norm,
        "activation_checkpointing": training.activation_checkpointing,
        "activation_checkpointing_kwargs": {"offload": training.activation_offloading is True},
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",  # the Monitor decides
        "remove_unused_columns": False,
        "dataloader_pin_memory": False,
        "disable_tqdm": True,
        "report_to": "none",
    }
