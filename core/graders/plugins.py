"""Finding and calling the Python graders that the operator installed."""

import copy
import hashlib
import importlib.util
import inspect
import random
import sys
import zlib
from collections import defaultdict
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from core.errors import did_you_mean
from core.graders.answer import Answer, GraderFault
from core.graders.plugin_calls import PluginCalls, is_async
from core.spec.graders import DEFAULT_CONCURRENCY, MAX_CONCURRENCY, PythonGrader

GROUP = "tunery.graders"
_FILE_MODULE = "tunery_grader"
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


def load_plugin(grader: PythonGrader, source: Source) -> tuple[PluginCalls, dict[str, Any]]:
    """Loads a plug-in. Returns its scoring function, and its `sha256` and `concurrency`.

    This runs the plug-in's code, so call it only in the grader's own process.
    """
    random.seed(0)
    if isinstance(source, Path):
        module = run_file(source)
        grade = getattr(module, "grade", None)
    else:
        grade, module = source.load(), sys.modules[source.module]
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

    usual = DEFAULT_CONCURRENCY if is_async(grade) else 1
    concurrency = getattr(module, "TUNERY_CONCURRENCY", usual)
    if not (isinstance(concurrency, int) and 1 <= concurrency <= MAX_CONCURRENCY):
        raise GraderFault(
            f"Its TUNERY_CONCURRENCY must be from 1 to {MAX_CONCURRENCY}. Tell the operator."
        )
    about = {"sha256": module_hash(module), "concurrency": concurrency}
    return PluginCalls(call, is_async=is_async(grade)), about


def module_hash(module: Any) -> str:
    """Returns the SHA-256 of a plug-in's file, followed by the files that it has imported from its
    own package or, if it is in none, those beside it whose names start with `_`."""
    package, folder = module.__name__.partition(".")[0], Path(module.__file__).parent

    def is_own(name: str, file: str) -> bool:
        is_helper = module.__name__ == _FILE_MODULE and name.startswith("_")
        return name.partition(".")[0] == package or (is_helper and Path(file).parent == folder)

    digest = hashlib.sha256(module.__loader__.get_data(module.__file__))
    loaded: dict[str, Any] = dict(sys.modules)
    for name, other in sorted(loaded.items()):
        file = getattr(other, "__dict__", {}).get("__file__")
        if file and other is not module and is_own(name, file):
            digest.update(other.__loader__.get_data(file))
    return digest.hexdigest()


def run_file(path: Path) -> Any:
    """Runs a plug-in's file, and returns it as a module."""
    sys.path.append(str(path.parent))  # for its helpers; last, so that it hides no library
    spec = importlib.util.spec_from_file_location(_FILE_MODULE, path)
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
