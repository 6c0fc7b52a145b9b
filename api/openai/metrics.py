"""A step's metrics under OpenAI's names."""

from core.store.tables import Json

# OpenAI measured `valid_` on one batch and `full_valid_` on the whole file. Here both use the whole
# file.
_OF_LOSS = {"train_loss": "loss", "valid_loss": "eval_loss", "full_valid_loss": "eval_loss"}
_OF_REPLIES = {
    "train_loss": "loss",
    "train_accuracy": "mean_token_accuracy",
    "valid_loss": "eval_loss",
    "valid_mean_token_accuracy": "eval_mean_token_accuracy",
    "train_mean_token_accuracy": "mean_token_accuracy",
    "full_valid_loss": "eval_loss",
    "full_valid_mean_token_accuracy": "eval_mean_token_accuracy",
}
_OF_PAIRS = _OF_LOSS | {"train_error_rate": "error_rate", "valid_error_rate": "eval_error_rate"}
_OF_REWARDS = {
    "train_loss": "loss",
    "train_mean_reward": "reward",
    "full_valid_mean_reward": "eval_reward",
    "completion_tokens_mean": "completion_tokens",
}


def renamed(values: Json) -> dict[str, float | None]:
    """Returns a step's metrics under OpenAI's names, with None for any not measured at it."""
    errors = {
        f"{side}error_rate": 1 - accuracy
        for side in ("", "eval_")
        if (accuracy := values.get(f"{side}accuracy")) is not None
    }
    names = (
        _OF_REWARDS if "reward" in values else _OF_PAIRS if "accuracy" in values else _OF_REPLIES
    )
    return {theirs: (values | errors).get(ours) for theirs, ours in names.items()}
