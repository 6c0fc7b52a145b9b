"""Finding and calling the Python graders that the operator installed."""

import copy
import importlib.util
import inspect
import random
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from core.errors import did_you_mean
from core.graders.answer import Answer, GraderFault
from core.spec.graders import PythonGrader

GROUP = "tunery.graders"
Source = Path | EntryPoint


def find_plugin(name: str, roots: list[Path]) -> Source:
    """Returns the installed plug-in with this name.

    The name is only looked up, and never becomes part of a path or an import.
    """
    installed: dict[str, set[Source]] = defaultdict(set)
    for entry in entry_points(group=GROUP):
        installed[entry.name].add(entry)
    for root in roots:
        for path in root.glob("[!_.]*.py"):
            installed[path.stem].add(path.resolve())
    if name not in installed:
        lost = "".join(f" {root} is not a folder." for root in roots if not root.is_dir())
        raise GraderFault(
            f"No plug-in is called '{name}'.{did_you_mean(name, installed)} Installed: "
            f"{', '.join(sorted(installed)) or 'none'}. The operator adds one as a file in "
            f"TUNERY_GRADER_ROOTS, or as an entry point in the group {GROUP}.{lost}"
        )
    if len(installed[name]) > 1:
        places = sorted(str(getattr(source, "value", source)) for source in installed[name])
        raise GraderFault(
            f"Several plug-ins are called '{name}': {', '.join(places)}. Ask the operator to "
            "rename all but one."
        )
    return installed[name].pop()


def load_plugin(grader: PythonGrader, source: Source) -> Callable[[Answer], Any]:
    """Loads a plug-in and returns its scoring function.

    This runs the plug-in's code, so call it only in the grader's own process.
    """
    random.seed(0)
    grade = getattr(_run_file(source), "grade", None) if isinstance(source, Path) else source.load()
    if not callable(grade):
        raise GraderFault("It has no function `grade(answer)`. Ask the operator to fix it.")
    signature = inspect.signature(grade)
    try:
        signature.bind(None, **grader.args)
    except TypeError as error:
        raise GraderFault(f"`args` do not fit grade{signature}: {error}.") from None

    def call(answer: Answer) -> Any:
        _seed(answer)
        return grade(answer, **copy.deepcopy(grader.args))

    return call


def _run_file(path: Path) -> Any:
    sys.path.append(str(path.parent))  # for its helpers; last, so that it hides no library
    spec = importlib.util.spec_from_file_location("tunery_grader", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _seed(answer: Answer) -> None:
    """Seeds the random generators from the completion, so that a resumed job scores the same."""
    seed = zlib.crc32(ascii((answer.line, answer.messages, answer.completion)).encode())
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
