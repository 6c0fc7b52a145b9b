"""The algorithms that train, by the name that a spec gives."""

from core.algorithms.sft import SftTrainer

TRAINERS = {"sft": SftTrainer}
