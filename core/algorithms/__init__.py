"""The algorithms that train, by the name that a spec gives."""

from core.algorithms.diffusion import DiffusionTrainer
from core.algorithms.dpo import DpoTrainer
from core.algorithms.grpo import GrpoTrainer
from core.algorithms.kto import KtoTrainer
from core.algorithms.ppo import PpoTrainer
from core.algorithms.reward import RewardModelTrainer
from core.algorithms.rloo import RlooTrainer
from core.algorithms.sft import SftTrainer

TRAINERS = {
    "sft": SftTrainer,
    "dpo": DpoTrainer,
    "kto": KtoTrainer,
    "reward": RewardModelTrainer,
    "grpo": GrpoTrainer,
    "rloo": RlooTrainer,
    "ppo": PpoTrainer,
    "diffusion": DiffusionTrainer,
}
