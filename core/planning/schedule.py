"""Resolving a spec's `training`: length limit, steps, learning rate and held-out measures."""

import math
from collections.abc import Callable

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from core.data.template import RowError, render
from core.errors import TuneryError, unsupported
from core.fixes import propose
from core.models.config import context_length
from core.planning.learning_rate import default_learning_rate, peak_learning_rate
from core.sizing.memory import Load
from core.spec.data_summary import RowCounts
from core.spec.job import JobSpec, TrainingSpec
from core.spec.objective import Objective
from core.spec.plan import Plan

LONG_PREAMBLE = 256
ENOUGH_STEPS = 60  # what `"epochs": "auto"` aims for
FEWEST_STEPS = 20  # the plan warns of a shorter run
MOST_AUTO_EPOCHS = FEWEST_STEPS  # so that `auto` ends that warning even at one step an epoch


def max_length(spec: JobSpec, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    """Returns the most tokens that one sequence may have."""
    is_given = "max_length" in spec.training.model_fields_set
    new_tokens = spec.objective.sampled_tokens if spec.objective else 0
    if spec.sampling:  # An episode of several turns takes more than one completion's.
        new_tokens = spec.tokens_after_prompt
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
    if new_tokens >= min(asked, context) and spec.environment:
        raise unsupported(
            "algorithm.environment.max_tokens",
            f"An episode may add {new_tokens} tokens to its prompt, and both must together fit in "
            f"{min(asked, context)} tokens (training.max_length). Lower this, or raise that.",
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
    """Returns how many optimizer steps the job takes."""
    steps = _epochs(training, rows) * training.epoch_steps(rows.train)
    return training.max_steps or math.ceil(round(steps, 9)) or 1


def _epochs(training: TrainingSpec, rows: RowCounts) -> float:
    """Returns the number of epochs. `auto` takes whole ones, so that every row counts equally."""
    if training.epochs != "auto":
        return training.epochs
    if training.max_steps:
        return 1
    return min(math.ceil(ENOUGH_STEPS / training.epoch_steps(rows.train)), MOST_AUTO_EPOCHS)


def resolve_training(plan: Plan, width: int, load: Load, note: Callable[[str], None]) -> None:
    """Fills in what the spec leaves open about training. `width` is the model's hidden size."""
    spec, rows, steps = plan.spec, plan.rows, plan.steps
    training, algorithm = spec.training, spec.trained_objective
    if algorithm is None:
        if not spec.makes_model:
            training.micro_batch_tokens = training.micro_batch_tokens or load.tokens
        return
    plan.default_learning_rate = default_learning_rate(spec, width=width, steps=steps)
    _warn_of_short_run(training, steps, note)
    resolved = {
        "epochs": float(_epochs(training, rows)),
        "learning_rate": peak_learning_rate(spec, plan.default_learning_rate, note),
        "learning_rate_multiplier": 1.0,
        "warmup_steps": training.warmup_steps or math.ceil(training.warmup_ratio * steps),
        "warmup_ratio": 0.0,
        "eval_every": training.eval_every or _eval_every(training, algorithm, rows, steps),
        "activation_checkpointing": load.checkpointing,
        "activation_offloading": load.offloading,
        "micro_batch_tokens": training.micro_batch_tokens or load.tokens,
    }
    spec.training = training.model_copy(update=resolved)


def _eval_every(training: TrainingSpec, algorithm: Objective, rows: RowCounts, steps: int) -> int:
    """Returns the steps between held-out measures: up to ten, for a tenth of training's cost."""
    trained = steps * training.batch_size * algorithm.sequences_per_example
    # A forward pass costs about a third of training on the same sequence.
    affordable = 3 * trained // (10 * max(rows.eval, 1) * algorithm.held_out_passes)
    measures = 10 if training.keep_best else min(max(affordable, 1), 10)
    return math.ceil(steps / measures)


def _warn_of_short_run(training: TrainingSpec, steps: int, note: Callable[[str], None]) -> None:
    if steps >= FEWEST_STEPS:
        return
    fix = propose("training.epochs", "auto", '"training.epochs": "auto"')
    if training.max_steps:
        fix = propose("training.max_steps", ENOUGH_STEPS, f'"training.max_steps": {ENOUGH_STEPS}')
    note(
        f"This run has only {steps} {'step' if steps == 1 else 'steps'}, which is often too short "
        "to learn a task. For a longer one, set " + fix + "."
    )
