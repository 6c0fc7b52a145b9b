"""The `training` section, resolved: length limit, steps, warm-up and how often to evaluate."""

import math

from transformers import PreTrainedConfig

from core.errors import unsupported
from core.planning.memory import Load
from core.spec.algorithms import Sft
from core.spec.job import JobSpec, TrainingSpec
from core.spec.plan import RowCounts


def max_length(spec: JobSpec, config: PreTrainedConfig) -> int:
    asked = spec.training.max_length
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or asked
    if asked > context > 0 and "max_length" in spec.training.model_fields_set:
        raise unsupported(
            "training.max_length",
            f"The model's context is {context} tokens. Lower this, or extend the context in "
            "config_overrides.",
        )
    return min(asked, context) if context > 0 else asked


def count_steps(training: TrainingSpec, rows: RowCounts) -> int:
    per_epoch = math.ceil(rows.train / training.batch_size)
    return training.max_steps or math.ceil(round(training.epochs * per_epoch, 9)) or 1


def resolve_training(
    training: TrainingSpec, algorithm: Sft, rows: RowCounts, load: Load
) -> TrainingSpec:
    steps = count_steps(training, rows)
    is_lora = load.adapter is not None
    default_rate = algorithm.lora_learning_rate if is_lora else algorithm.full_learning_rate
    # A forward pass costs about a third of a step, so this keeps evaluation near a tenth.
    affordable = 3 * steps * training.batch_size // (10 * max(rows.eval, 1))
    evaluations = min(max(affordable, 1), 10)
    resolved = {
        "learning_rate": training.learning_rate or default_rate,
        "warmup_steps": training.warmup_steps or math.ceil(training.warmup_ratio * steps),
        "warmup_ratio": 0.0,
        "eval_every": training.eval_every or math.ceil(steps / evaluations),
        "activation_checkpointing": load.checkpointing,
        "micro_batch_tokens": training.micro_batch_tokens or load.tokens,
    }
    return training.model_copy(update=resolved)
