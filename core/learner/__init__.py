"""Training one model with any loss. Nothing here knows about jobs or algorithms."""

from core.learner.learner import Learner
from core.learner.losses import Loss, LossFunction, MeanOver, Outputs
from core.learner.metrics import Metrics
from core.learner.optimizer import OptimizerSettings
from core.learner.reference import ReferencePolicy
from core.learner.settings import LearnerSettings

__all__ = [
    "Learner",
    "LearnerSettings",
    "Loss",
    "LossFunction",
    "MeanOver",
    "Metrics",
    "OptimizerSettings",
    "Outputs",
    "ReferencePolicy",
]
