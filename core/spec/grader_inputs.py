"""Which parts of a row a job's graders read."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from core.spec.grader_texts import fill_pattern, names_in_template, split_path
from core.spec.graders import (
    ClientGrader,
    ComparingGrader,
    Grader,
    PythonGrader,
    RegexGrader,
    TextGrader,
)
from core.spec.judge import JudgeGrader


@dataclass(frozen=True)
class GraderInputs:
    """What graders read from a row, apart from its prompt."""

    columns: frozenset[str]  # those that a template names, in whole or in part
    reply: bool  # a grader compares with the row's own reply
    plugins: bool  # a plug-in or a user's function gets every column and the reply


def grader_inputs(graders: Iterable[Grader], columns: Collection[str]) -> GraderInputs:
    """Returns what the graders read from a row that has these columns."""
    read: set[str] = set()
    reply = plugins = False
    for grader in graders:
        plugins |= isinstance(grader, PythonGrader | ClientGrader)
        reply |= isinstance(grader, ComparingGrader) and grader.reference is None
        for name in template_names(grader):
            column = name if name in columns else str(split_path(name)[0])
            if column in columns:
                read.add(column)
            reply |= name == "reference" and name not in columns
    return GraderInputs(frozenset(read), reply, plugins)


def template_names(grader: Grader) -> list[str]:
    """Returns every name that stands in braces in the grader's templates."""
    names: list[str] = []

    def collect(name: str) -> str:
        names.append(name)
        return name

    if isinstance(grader, RegexGrader):
        fill_pattern(grader.pattern, collect)
    if isinstance(grader, ComparingGrader):
        names += names_in_template(grader.reference or "")
    if isinstance(grader, TextGrader):
        names += names_in_template(grader.input or "")
    if isinstance(grader, JudgeGrader):
        names += [name for text in grader.templates for name in names_in_template(text)]
    return names
