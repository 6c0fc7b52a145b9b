"""The flags that stand for fields of the spec: each one's field, metavar and help."""

# Each is short for --set FIELD=VALUE, so it can be swept. A column's name is not split at commas.
FLAGS = {
    "eval": ("data.eval", "DATA", "Held-out data. By default a share of the training data."),
    "prompt_column": ("data.columns.prompt", "NAME", "The column that holds the prompt."),
    "completion_column": ("data.columns.completion", "NAME", "The column to answer it with."),
    "text_column": (
        "data.columns.text",
        "NAME",
        "The column of documents, or of texts to classify.",
    ),
    "label_column": ("data.columns.label", "NAME", "The column of labels."),
    "algorithm": ("algorithm", "NAME", "The training algorithm, such as sft, dpo or classify."),
    "teacher": ("algorithm.teacher", "MODEL", "With --algorithm distill, the model to learn from."),
    "epochs": ("training.epochs", "N", "Passes over the data, or auto for enough steps."),
    "max_steps": ("training.max_steps", "N", "Optimizer steps, in place of --epochs."),
    "batch_size": ("training.batch_size", "N", "Rows a step."),
    "lr": ("training.learning_rate", "RATE", "The peak learning rate."),
    "max_length": ("training.max_length", "N", "Tokens a sequence."),
    "seed": ("training.seed", "N", "Seeds the split, the order and the adapter."),
    "lora_r": ("lora.r", "N", "The adapter's rank."),
    "quantization": ("quantization", "KIND", "nf4, fp4 or int8, for the frozen base."),
    "gguf": ("gguf_quantization", "TYPE", "Also export for Ollama: Q8_0, Q4_K_M or another type."),
    "devices": ("resources.devices", "N", "Devices to train on."),
    "priority": ("resources.priority", "LEVEL", "low, normal or high."),
    "name": ("name", "TEXT", "A name for people."),
}

# The flags of predict and evaluate, which run a model without training it.
RUNNING_FLAGS = {
    "prompt_column": FLAGS["prompt_column"],
    "completion_column": ("data.columns.completion", "NAME", "The column to compare with."),
    "prompt_template": ("data.prompt_template", "TEXT", "Builds the prompt: 'Classify: {text}'."),
    "system_prompt": ("data.system_prompt", "TEXT", "A system message for each row without one."),
    "max_new_tokens": ("evaluation.max_new_tokens", "N", "The most tokens in a completion."),
    "temperature": ("evaluation.temperature", "T", "The default, 0, takes the likeliest token."),
    "max_rows": ("data.max_rows", "N", "Read only the first rows, for a quick trial."),
    "seed": ("training.seed", "N", "Seeds the sampling."),
    **{name: FLAGS[name] for name in ("max_length", "quantization", "priority", "name")},
}
