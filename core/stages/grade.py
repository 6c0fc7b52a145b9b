"""Serves a request to try graders. Reward models run on the CPU, so that no job is disturbed."""

from core.graders import try_graders
from core.graders.reward_model import RewardModels
from core.planning.frozen_models import find_frozen_models
from core.protocol.tasks import PlanTask
from core.spec.grader_trial import GraderTrial, GraderTrialResult


def run_trial(task: PlanTask) -> GraderTrialResult:
    trial = GraderTrial.model_validate(task.spec)
    starts = {model.label: model.start for model in find_frozen_models(trial, task, "training")}
    models = RewardModels(starts, "float32", "cpu", token_budget=1, warn=print)
    return try_graders(trial, task.access, models.score)
