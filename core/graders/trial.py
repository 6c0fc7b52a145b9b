"""Tries graders on one sample completion, as a job would run them."""

from core.data.example import Message
from core.graders.answer import Answer
from core.graders.grader_set import GraderSet, LoadJudge, ScoreWithModel
from core.protocol.tasks import Access
from core.spec.grader_trial import GraderTrial, GraderTrialResult


def try_graders(
    trial: GraderTrial,
    access: Access,
    score_with_model: ScoreWithModel,
    load_judge: LoadJudge | None = None,
) -> GraderTrialResult:
    if isinstance(trial.prompt, str):
        messages = [Message(role="user", content=trial.prompt)]
    else:
        messages = [Message(role=turn.role, content=turn.content) for turn in trial.prompt or []]
    answer = Answer(
        messages=messages,
        completion=trial.completion,
        reference=trial.reference,
        columns=trial.columns,
        tokens=trial.tokens,
        opened_thinking=trial.opened_thinking,
    )
    with GraderSet(
        trial.graders, access, score_with_model, param="graders", load_judge=load_judge
    ) as graders:
        grades = graders.grade([answer])
    scores = {label: scores[0] for label, scores in grades.scores.items()}
    return GraderTrialResult(reward=grades.rewards[0], scores=scores, answer=answer.text)
