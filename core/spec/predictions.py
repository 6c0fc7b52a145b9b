"""What a `predict` job plans to write, and what it has found once every row is answered."""

from typing import Any

from core.spec.base import Record


class AddedColumns(Record):
    """The names of the columns that the job adds to each row. If the data has a column of such a
    name already, that column stays as it is, and the added one gets the prefix `model_`."""

    answer: str = "answer"
    """The model's completion, without its reasoning and tool calls. Null if there is an error."""
    reasoning: str = "reasoning"
    """The model's thinking. It is present only in rows that have some."""
    tool_calls: str = "tool_calls"
    """The calls, each with its `name` and `arguments`. It is present only in rows that have any."""
    finish_reason: str = "finish_reason"
    """`stop` if the completion ended by itself, and `length` if it was cut off."""
    scores: str = "scores"
    """Each grader's score, by name. It is empty if the row was not graded."""
    correct: str = "correct"
    """Whether the completion is right. Null if there is nothing to compare it with."""
    error: str = "error"
    """Why the row has no completion. Null if it has one."""


class PredictionPlan(Record):
    """What a `predict` job will write."""

    added_columns: AddedColumns
    """The names under which each row gets its completion and its scores."""
    references: int
    """How many rows have a completion of their own to compare with."""
    expected_tokens: int
    """The likely length of a completion, on which the estimate of the time rests."""


class Confusion(Record):
    """A label, and what the model gave in its place."""

    reference: str
    """The right label."""
    answer: str
    """What the model wrote."""
    rows: int
    """In how many rows."""


class PredictionSummary(Record):
    """The totals of a finished `predict` job."""

    rows: int = 0
    """The rows in `predictions.jsonl`, which are all the rows that were read."""
    unanswered: int = 0
    """Rows that have an error in place of a completion."""
    cut_off: int = 0
    """Rows whose completion was cut off at the length limit."""
    compared: int = 0
    """Rows whose completion was judged right or wrong."""
    wrong: int = 0
    """How many of those are wrong."""
    decided_by: str | None = None
    """What judged them: the graders that compare with a reference, or else the measure that suits
    the references. Null if no row was judged."""
    measures: dict[str, float] = {}
    """The means of the measures that suit the references, such as `exact_match`."""
    graded: int = 0
    """Rows that the graders scored."""
    scores: dict[str, float] = {}
    """Each grader's mean score over those rows."""
    confusions: list[Confusion] = []
    """For labels, the commonest mistakes."""
    columns: list[str] = []
    """The data's own columns, in the order in which they first appear."""
    added_columns: AddedColumns = AddedColumns()
    """The names of the columns that the job added."""
    data: dict[str, Any] = {}
    """The `columns`, `prompt_template` and `system_prompt` with which the prompts were made."""


class Prediction(Record):
    """One row, for people to read. Long texts are shortened."""

    id: str
    """The place of the row in this list, to give as `after`."""
    number: int
    """The row's number in `predictions.jsonl`, from 1."""
    columns: dict[str, str]
    """The row's own columns, as text."""
    prompt: str | None = None
    """The last message before the completion. Only the list of wrong rows has it."""
    reference: str | None = None
    """The row's own completion. Only the list of wrong rows has it."""
    thumbnails: list[str] = []
    """The prompt's last four images, as small data URLs. Only the list of wrong rows has them."""
    answer: str | None
    """The model's completion, followed by its tool calls. Null if there is an error."""
    finish_reason: str | None
    """`stop`, or `length` if the completion was cut off."""
    scores: dict[str, float]
    """Each grader's score."""
    correct: bool | None
    """Whether the completion is right. Null if there is nothing to compare it with."""
    error: str | None
    """Why the row has no completion."""
