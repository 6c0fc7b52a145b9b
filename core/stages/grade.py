"""Serves a request to try graders. Their models run on the CPU, so that no job is disturbed."""

from core.graders import try_graders
from core.graders.reward_model import RewardModels
from core.planning.frozen_models import as_plan_fields, find_frozen_models
from core.protocol.tasks import PlanTask
from core.spec.grader_trial import GraderTrial, GraderTrialResult
from core.workspace.judge import judge_loader


def run_trial(task: PlanTask) -> GraderTrialResult:
    trial = GraderTrial.model_validate(task.spec)
    starts = as_plan_fields(find_frozen_models(trial, task, "training"))
    models = RewardModels(starts.get("reward_models", {}), "float32", "cpu", 1, warn=print)
    load_judge = judge_loader(starts.get("judges", {}), "float32", "cpu", print)
    return try_graders(trial, task.access, models.score, load_judge)
