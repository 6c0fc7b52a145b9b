"""Scoring answers with the graders of a spec. Nothing here imports torch."""

from core.evaluation.graders.answer import Answer
from core.evaluation.graders.panel import Grades, Panel, ScoreWithModel
from core.evaluation.graders.trial import try_graders

__all__ = ["Answer", "Grades", "Panel", "ScoreWithModel", "try_graders"]
