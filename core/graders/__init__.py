"""Scores completions with the graders of a spec. Nothing here imports torch."""

from core.graders.answer import Answer
from core.graders.grader_set import GraderSet, Grades, ScoreWithModel
from core.graders.trial import try_graders

__all__ = ["Answer", "GraderSet", "Grades", "ScoreWithModel", "try_graders"]
