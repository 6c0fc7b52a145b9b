"""Turning all of a model's dropout off, while it stays in training mode."""

import re

import torch

# Attention's dropout, and a router's noise, are numbers on a module and not modules themselves.
_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")


def disable_dropout(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and _RATE.search(name):
                setattr(module, name, 0.0)
