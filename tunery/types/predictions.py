"""The results of a `predict` job."""

from tunery.types.base import Result


class Confusion(Result):
    reference: str
    answer: str
    rows: int


class PredictionSummary(Result):
    rows: int
    unanswered: int
    cut_off: int
    compared: int
    wrong: int
    decided_by: str | None
    measures: dict[str, float]
    graded: int
    scores: dict[str, float]
    confusions: list[Confusion]
    added_columns: dict[str, str]


class Prediction(Result):
    number: int
    columns: dict[str, str]
    prompt: str | None
    reference: str | None
    answer: str | None
    finish_reason: str | None
    scores: dict[str, float]
    correct: bool | None
    error: str | None
