"""TRL's own trainers, run as a user of TRL would run them, as the reference for our losses.

Each takes a few steps of plain SGD on all weights, with all the rows in every batch.
"""

import tempfile
from dataclasses import dataclass
from statistics import mean

import torch
import trl
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, PrinterCallback

from tests.support.replay import Replay

ROLES = {
    "prompt": "user",
    "completion": "assistant",
    "chosen": "assistant",
    "rejected": "assistant",
}
TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
    "rloo": (trl.RLOOTrainer, trl.RLOOConfig),
}
NAMES_IN_TRL = {
    "center_coefficient": "center_rewards_coefficient",
    "clip": "epsilon",
    "clip_high": "epsilon_high",
    "group_size": "num_generations",
    "max_new_tokens": "max_completion_length",
    "update_epochs": "num_iterations",
}


@dataclass
class Trained:
    """Each step's loss and gradient norm, and the weights after the last step."""

    losses: list
    grad_norms: list
    weights: dict


def train_with_trl(folder, rows, algorithm, training):
    """Trains with TRL's own trainer. `algorithm` and `training` are those sections of a spec."""
    trainer_class, config_class = TRAINERS[algorithm["name"]]
    # In RL one of our steps holds all the updates on its completions, and TRL counts each.
    updates = algorithm.get("update_epochs", 1)
    graders = algorithm.get("graders", [])
    with tempfile.TemporaryDirectory() as output:
        config = config_class(
            output,
            use_cpu=True,
            bf16=False,
            max_steps=training["max_steps"] * updates,
            per_device_train_batch_size=len(rows) * algorithm.get("group_size", 1),
            optim="sgd",
            learning_rate=training["learning_rate"],
            lr_scheduler_type="constant",
            max_grad_norm=training["max_grad_norm"],
            activation_checkpointing=False,
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
            **_settings_in_trl(algorithm),
        )
        trainer = trainer_class(
            str(folder),
            args=config,
            train_dataset=Dataset.from_list([as_messages(row) for row in rows]),
            processing_class=AutoTokenizer.from_pretrained(folder),
            **({"reward_funcs": _reward_function(graders)} if graders else {}),
        )
        trainer.remove_callback(PrinterCallback)
        if graders:
            trainer.model.generate = _replayed_generate(folder, algorithm["max_new_tokens"])
        trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    steps = [logs[first : first + updates] for first in range(0, len(logs), updates)]
    return Trained(
        losses=[mean(log["loss"] for log in step) for step in steps],
        grad_norms=[step[-1]["grad_norm"] for step in steps],
        weights=dict(trainer.model.state_dict()),
    )


def as_messages(row):
    return {
        key: [{"role": ROLES[key], "content": value}] if key in ROLES else value
        for key, value in row.items()
    }


def contains_reward(graders, text):
    return sum(grader["weight"] for grader in graders if grader["reference"] in text)


def _settings_in_trl(algorithm):
    settings = {
        NAMES_IN_TRL.get(name, name): value
        for name, value in algorithm.items()
        if name not in ("name", "graders")
    }
    if isinstance(mix := settings.get("loss_type"), dict):
        settings |= {"loss_type": list(mix), "loss_weights": list(mix.values())}
    return settings


def _reward_function(graders):
    def reward(completions, **_):
        return [float(contains_reward(graders, turns[0]["content"])) for turns in completions]

    return reward


def _replayed_generate(folder, max_new_tokens):
    replay = Replay(folder)

    def generate(input_ids, attention_mask, **_):
        prompts = [
            ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)
        ]
        completions = [torch.tensor(ids) for ids in replay.ids_for(prompts, max_new_tokens)]
        return torch.cat([input_ids, pad_sequence(completions, batch_first=True)], dim=1)

    return generate
