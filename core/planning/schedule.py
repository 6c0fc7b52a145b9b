"""The `training` section, resolved: length limit, steps, warm-up and how often to evaluate."""

import math

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from core.data.template import RowError, render
from core.errors import TuneryError, unsupported
from core.models.config import context_length
from core.sizing.memory import Load
from core.spec.data_summary import RowCounts
from core.spec.diffusion import Diffusion
from core.spec.job import JobSpec, TrainingSpec
from core.spec.objective import Objective
from core.spec.reinforcement import Online

LONG_PREAMBLE = 256


def max_length(spec: JobSpec, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    is_given = "max_length" in spec.training.model_fields_set
    new_tokens = spec.objective.max_new_tokens if isinstance(spec.objective, Online) else 0
    asked = spec.training.max_length + (0 if is_given else new_tokens + _preamble(spec, tokenizer))
    context = context_length(config) or asked
    if spec.training.whole_context and not is_given:
        asked = context
    if asked > context and is_given:
        raise unsupported(
            "training.max_length",
            f"The model's context is {context} tokens. Lower this, or extend the context in "
            "config_overrides.",
        )
    if new_tokens >= min(asked, context):
        raise unsupported(
            "algorithm.max_new_tokens",
            f"A prompt and its answer must together fit in {min(asked, context)} tokens "
            "(training.max_length). Lower this, or raise that.",
        )
    return min(asked, context)


def _preamble(spec: JobSpec, tokenizer: PreTrainedTokenizerBase) -> int:
    """Returns the length of a long system prompt that the model's own template adds to each row."""
    if spec.chat_template or not tokenizer.chat_template or not spec.data:
        return 0
    try:
        text = render(tokenizer, [{"role": "user", "content": "Hello"}], [], {}, prompt=True)
    except (RowError, TuneryError):  # reading the data reports it, if rows need the template
        return 0
    length = len(tokenizer(text, add_special_tokens=False)["input_ids"])
    return length if length > LONG_PREAMBLE and spec.data.system_prompt is None else 0


def count_steps(training: TrainingSpec, rows: RowCounts) -> int:
    per_epoch = training.epoch_steps(rows.train)
    return training.max_steps or math.ceil(round(training.epochs * per_epoch, 9)) or 1


def resolve_training(
    training: TrainingSpec, algorithm: Objective, rows: RowCounts, load: Load
) -> TrainingSpec:
    steps = count_steps(training, rows)
    is_lora = load.adapter is not None
    default_rate = algorithm.lora_learning_rate if is_lora else algorithm.full_learning_rate
    # A forward pass costs about a third of a step, so this keeps evaluation near a tenth.
    answers = algorithm.group_size if isinstance(algorithm, Online) else 1
    passes = max(rows.eval, 1) * (algorithm.eval_draws if isinstance(algorithm, Diffusion) else 1)
    affordable = 3 * steps * training.batch_size * answers // (10 * passes)
    evaluations = 10 if training.keep_best else min(max(affordable, 1), 10)
    resolved = {
        "learning_rate": (training.learning_rate or default_rate)
        * training.learning_rate_multiplier,
        "learning_rate_multiplier": 1.0,
        "warmup_steps": training.warmup_steps or math.ceil(training.warmup_ratio * steps),
        "warmup_ratio": 0.0,
        "eval_every": training.eval_every or math.ceil(steps / evaluations),
        "activation_checkpointing": load.checkpointing,
        "activation_offloading": load.offloading,
        "micro_batch_tokens": training.micro_batch_tokens or load.tokens,
    }
    return training.model_copy(update=resolved)
