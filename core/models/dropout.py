"""Turning all of a model's dropout off, while it stays in training mode."""

import copy
import re
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

# Attention's dropout, and a router's noise, are numbers on a module and not modules themselves.
_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")


def disable_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        vars(module).update(_zeroed(module))
        # Some layers read the config as they run. They get a copy: the model's own is saved.
        config = None if isinstance(module, PreTrainedModel) else vars(module).get("config")
        if isinstance(config, PreTrainedConfig) and (rates := _zeroed(config)):
            vars(module)["config"] = own = copy.copy(config)
            vars(own).update(rates)


def _zeroed(holder: Any) -> dict[str, float]:
    rates = {name for name, value in vars(holder).items() if isinstance(value, float) and value}
    return {name: 0.0 for name in rates if _RATE.search(name)}
