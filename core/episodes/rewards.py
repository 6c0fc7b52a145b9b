"""An episode's reward: its graders' weighted sum, plus the environment's own rewards."""

from core.graders import Answer, Grades
from core.spec.environment import ENVIRONMENT_LABEL, EnvironmentSpec


def with_environment(
    environment: EnvironmentSpec | None, grades: Grades, answers: list[Answer]
) -> Grades:
    """Adds the environment's rewards and its `limit_penalty` to the graders' scores."""
    if environment is None:
        return grades
    own = [answer.environment_reward or 0.0 for answer in answers]
    rewards = [
        graded + given - environment.limit_penalty * (not answer.finished)
        for graded, given, answer in zip(grades.rewards, own, answers, strict=True)
    ]
    gives_rewards = any(answer.environment_reward is not None for answer in answers)
    return Grades(rewards, ({ENVIRONMENT_LABEL: own} if gives_rewards else {}) | grades.scores)
