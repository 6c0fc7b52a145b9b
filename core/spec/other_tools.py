"""The settings of Axolotl and LLaMA-Factory, and what to write for each in a Tunery spec.

The API's error for an unknown field and the manual's table both come from `EQUIVALENTS`.
"""

from collections.abc import Iterator
from typing import NamedTuple


class Equivalent(NamedTuple):
    """One of our settings, and the other tools' keys for it, separated by spaces."""

    field: str | None  # None if Tunery has no such setting
    axolotl: str = ""
    llama_factory: str = ""
    both: str = ""
    note: str = ""

    def keys(self, tool: str) -> list[str]:
        """Returns the keys that Axolotl or LLaMA-Factory has for this setting."""
        own = self.axolotl if tool == "Axolotl" else self.llama_factory
        return [*own.split(), *self.both.split()]

    @property
    def advice(self) -> str:
        """What to write in Tunery, as whole sentences."""
        return f"{f'Use `{self.field}`.' if self.field else 'Leave it out.'} {self.note}".strip()


TOOLS = ("Axolotl", "LLaMA-Factory")
EQUIVALENTS = [
    # The model
    Equivalent("model", "base_model", "model_name_or_path"),
    Equivalent("model", "lora_model_dir", "adapter_name_or_path", note="Name the adapter itself."),
    Equivalent("revision", "revision_of_model", "model_revision"),
    Equivalent("config_overrides", "overrides_of_model_config", both="rope_scaling"),
    Equivalent(
        "quantization",
        "load_in_4bit load_in_8bit",
        "quantization_bit quantization_method",
        note="Give `nf4` for 4 bits, or `int8` for 8.",
    ),
    Equivalent("dtype", both="bf16 fp16", note="By default the best for the GPU is chosen."),
    Equivalent("attention", "flash_attention sdp_attention attn_implementation", "flash_attn"),
    Equivalent(
        "chat_template",
        "chat_template_jinja",
        "template",
        note="Leave it out to use the model's own template.",
    ),
    Equivalent("chat_template_args", "chat_template_kwargs", "enable_thinking"),
    Equivalent("added_tokens", "tokens", "add_tokens"),
    Equivalent(
        "special_tokens",
        "bos_token eos_token pad_token",
        "add_special_tokens",
        note="Its fields are `bos`, `eos`, `pad` and `additional`.",
    ),
    # The method
    Equivalent(
        "algorithm",
        "rl",
        "stage",
        note="The stage `rm` is `reward`, and `pt` is `sft` on rows of plain text.",
    ),
    Equivalent("algorithm.beta", "rl_beta dpo_beta orpo_alpha", "pref_beta"),
    Equivalent(
        "algorithm.loss_type",
        llama_factory="pref_loss",
        note="For `orpo` or `simpo`, give that as the `algorithm`.",
    ),
    Equivalent("algorithm.label_smoothing", both="dpo_label_smoothing"),
    Equivalent("algorithm.gamma", both="simpo_gamma"),
    Equivalent("algorithm.desirable_weight", "kto_desirable_weight", "kto_chosen_weight"),
    Equivalent("algorithm.undesirable_weight", "kto_undesirable_weight", "kto_rejected_weight"),
    Equivalent("algorithm.group_size", "num_generations"),
    Equivalent("algorithm.max_new_tokens", "max_completion_length"),
    Equivalent("algorithm.graders", "reward_funcs reward_weights"),
    Equivalent(
        "algorithm",
        both="reward_model",
        note="`reward` trains a reward model. To train against one, name it in a `reward_model` "
        "grader under `algorithm.graders`.",
    ),
    # LoRA
    Equivalent(
        "lora",
        "adapter",
        "finetuning_type",
        note="LoRA is the default, and null trains all weights. QLoRA also needs `quantization`.",
    ),
    Equivalent("lora.r", "lora_r", "lora_rank"),
    Equivalent("lora.alpha", both="lora_alpha"),
    Equivalent("lora.dropout", both="lora_dropout"),
    Equivalent(
        "lora.targets",
        "lora_target_modules lora_target_linear",
        "lora_target",
        note="It takes a list of names. The default is all linear layers.",
    ),
    Equivalent("lora.modules_to_save", "lora_modules_to_save", "additional_target"),
    Equivalent("lora.dora", "peft_use_dora", "use_dora"),
    Equivalent("lora.rslora", "peft_use_rslora", "use_rslora"),
    # The data
    Equivalent(
        "data.train",
        "datasets pretraining_dataset",
        "dataset dataset_dir",
        note="It takes one source or a list of them, and the format of the rows is detected.",
    ),
    Equivalent("data.eval", "test_datasets", "eval_dataset"),
    Equivalent("data.eval_fraction", "val_set_size", "val_size"),
    Equivalent("data.max_rows", llama_factory="max_samples"),
    Equivalent("data.system_prompt", "default_system_message", "default_system"),
    Equivalent("data.train_on", llama_factory="mask_history", note="Give `last_turn`."),
    Equivalent(
        None,
        "train_on_inputs",
        "train_on_prompt",
        note="Prompts get no loss. To train on every token, give rows of plain text.",
    ),
    # Training
    Equivalent("training.max_length", "sequence_len", "cutoff_len"),
    Equivalent("training.epochs", "num_epochs", "num_train_epochs"),
    Equivalent("training.max_steps", both="max_steps"),
    Equivalent(
        "training.batch_size",
        "micro_batch_size batch_size",
        "per_device_train_batch_size",
        both="gradient_accumulation_steps",
        note="It counts the rows of a whole step: the micro-batch size times the accumulation "
        "steps times the GPUs. Tunery splits a step to fit the memory.",
    ),
    Equivalent("training.learning_rate", both="learning_rate"),
    Equivalent("training.schedule", "lr_scheduler", "lr_scheduler_type"),
    Equivalent("training.warmup_steps", both="warmup_steps"),
    Equivalent("training.warmup_ratio", both="warmup_ratio"),
    Equivalent("training.optimizer", "optimizer", "optim", note="`adamw_torch` is `adamw`."),
    Equivalent("training.weight_decay", both="weight_decay"),
    Equivalent("training.max_grad_norm", both="max_grad_norm"),
    Equivalent("training.seed", both="seed"),
    Equivalent(
        "training.activation_checkpointing",
        llama_factory="disable_gradient_checkpointing",
        both="gradient_checkpointing",
        note="By default it is on only if the memory needs it.",
    ),
    Equivalent(
        "training.train_vision_tower",
        llama_factory="freeze_vision_tower freeze_multi_modal_projector",
        note="It trains the tower and its projector. By default both are frozen.",
    ),
    Equivalent("training.eval_every", "evals_per_epoch", both="eval_steps eval_strategy"),
    Equivalent("training.checkpoint_every", "saves_per_epoch", both="save_steps save_strategy"),
    Equivalent("training.keep_checkpoints", both="save_total_limit"),
    Equivalent(
        "training.keep_best",
        "early_stopping_patience",
        "early_stopping_steps",
        both="load_best_model_at_end",
        note="Its `patience` stops training early.",
    ),
    Equivalent(
        None,
        "sample_packing eval_sample_packing pad_to_sequence_len group_by_length",
        "packing neat_packing",
        note="The fast path computes no padding, so rows need no packing.",
    ),
    # Running the job
    Equivalent(
        "resources.devices",
        both="deepspeed fsdp fsdp_config",
        note="`resources.strategy` says how the GPUs share the work.",
    ),
    Equivalent(
        "trackers", "wandb_project wandb_entity wandb_name use_tensorboard use_mlflow", "report_to"
    ),
    Equivalent("name", llama_factory="run_name"),
    Equivalent(
        None,
        "hub_model_id",
        "overwrite_output_dir export_dir",
        both="output_dir",
        note="Get the result with `tunery download` or `tunery push`.",
    ),
    Equivalent(None, both="resume_from_checkpoint", note="An interrupted job resumes by itself."),
    Equivalent(
        None, both="trust_remote_code", note="The operator allows it in `TUNERY_REMOTE_CODE`."
    ),
    Equivalent(
        None,
        "model_type tokenizer_type dataset_prepared_path eval_batch_size",
        "do_train do_eval overwrite_cache preprocessing_num_workers per_device_eval_batch_size "
        "plot_loss",
        both="logging_steps ddp_timeout",
        note="Tunery does this by itself.",
    ),
]
_BY_KEY = {key: each for each in EQUIVALENTS for tool in TOOLS for key in each.keys(tool)}
_MOST_CHARACTERS = 1800  # The API cuts a message at 2,000.


def advice_on(keys: list[str]) -> str | None:
    """Returns what to write in place of the first key, or None if neither tool has that key.

    The other keys' equivalents follow, so that a pasted config needs few rounds of corrections.
    """
    first = _BY_KEY.get(keys[0])
    if first is None:
        return None
    tools = " and ".join(tool for tool in TOOLS if keys[0] in first.keys(tool))
    advice = f"It is a setting of {tools}. {first.advice}"
    for sentence in _on_the_others(keys[1:]):
        if len(advice) + len(sentence) < _MOST_CHARACTERS:
            advice += f" {sentence}"
    return advice


def _on_the_others(keys: list[str]) -> Iterator[str]:
    by_setting: dict[Equivalent, list[str]] = {}
    for key in keys:
        if key in _BY_KEY:
            by_setting.setdefault(_BY_KEY[key], []).append(key)
    if unneeded := [key for each, own in by_setting.items() if not each.field for key in own]:
        yield f"Leave out {', '.join(unneeded)}."
    for each, own in by_setting.items():
        if each.field:
            yield f"For {' and '.join(own)}, use `{each.field}`. {each.note}".strip()
