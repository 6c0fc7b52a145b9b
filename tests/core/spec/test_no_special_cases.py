"""No code outside core/algorithms asks which algorithm a job has."""

import ast
import re
from pathlib import Path

import pytest

from core.spec.algorithms import JOB_KINDS
from core.spec.job_kind import JobKind

ROOT = Path(__file__).parents[3]
CLASSES = {
    base.__name__ for kind in JOB_KINDS.values() for base in kind.mro() if issubclass(base, JobKind)
} | {"PreferenceAlgorithm", "ReinforcementAlgorithm"}
NAME = "|".join(JOB_KINDS)
IN_SCRIPTS = re.compile(
    rf'(algorithm|objective)[\w.?)]* [!=]==? "({NAME})"'  # a comparison
    rf'|"({NAME})",\s*"({NAME})"'  # a list
    rf"|\b({NAME}): [^,]+,\s*({NAME}):"  # a table
)


def algorithm_tests_in(source):
    """Returns the lines that test an algorithm's class or name, or that list several names."""
    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if is_algorithm_test(node)})


def is_algorithm_test(node):
    match node:
        case ast.Call(ast.Name("isinstance" | "issubclass"), [_, classes]):
            return has_class(classes)
        case ast.MatchClass(cls):
            return has_class(cls)
        case ast.Compare(left, _, rights):
            sides = [left, *rights]
            is_by_class = any(isinstance(s, ast.Name) and s.id in CLASSES for s in sides)
            return is_by_class or (any(map(is_about_algorithm, sides)) and bool(names(sides)))
        case ast.Match(subject, cases):
            values = [getattr(case.pattern, "value", None) for case in cases]
            return is_about_algorithm(subject) and bool(names(values))
        case ast.List(items) | ast.Tuple(items) | ast.Set(items) | ast.Dict(items):
            return len({item.value for item in items if is_name(item)}) > 1
    return False


def has_class(node):
    words = (getattr(part, "id", getattr(part, "attr", None)) for part in ast.walk(node))
    return not CLASSES.isdisjoint(words)


def is_about_algorithm(node):
    return bool(re.search(r"(algorithm|objective)(\W.*name\W*)?\W*$", ast.unparse(node)))


def is_name(node):
    return isinstance(node, ast.Constant) and node.value in JOB_KINDS


def names(nodes):
    return [part for node in filter(None, nodes) for part in ast.walk(node) if is_name(part)]


def test_no_code_outside_the_algorithms_asks_which_algorithm_a_job_has():
    found = []
    for package in ("api", "core", "tunery", "worker"):
        for path in (ROOT / package).rglob("*.py"):
            if not path.is_relative_to(ROOT / "core" / "algorithms"):
                lines = algorithm_tests_in(path.read_text())
                found += [f"{path.relative_to(ROOT)}:{line}" for line in lines]
    for path in (ROOT / "api" / "dashboard").rglob("*.js"):
        if "vendor" not in path.parts and (match := IN_SCRIPTS.search(path.read_text())):
            found.append(f"{path.relative_to(ROOT)}: {match[0]}")
    assert found == [], "Read a declaration instead: see core/spec/objective.py."


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(chosen, Dpo | Kto)",
        "isinstance(spec.algorithm, reinforcement.Online)",
        "type(chosen) is Sft",
        "spec.algorithm.name == 'merge'",
        "spec['algorithm']['name'] not in ('evaluate',)",
        "match objective:\n case Reward(): pass",
        "match spec.algorithm.name:\n case 'dpo': pass",
        "PAIRS = {'dpo': 1, 'kto': 2}",
    ],
)
def test_the_search_finds_each_way_of_asking(source):
    assert algorithm_tests_in(source)


@pytest.mark.parametrize(
    "source", ['each.algorithm !== "reward"', '["merge", "evaluate"]', '{ sft: "SFT", dpo: "DPO" }']
)
def test_the_search_finds_each_way_of_asking_in_a_script(source):
    assert IN_SCRIPTS.search(source)
