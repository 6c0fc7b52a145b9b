"""Which handlers a job calls in its owner's own process, such as `grader/sql`."""

from typing import Any


def client_handlers(spec: dict[str, Any]) -> dict[str, str]:
    """Returns the handlers that a stored spec names, each with the field that first names it."""
    found: dict[str, str] = {}
    for path in ("algorithm", "algorithm.objective", "evaluation"):
        section = _section(spec, path)
        parts = [("environment", f"{path}.environment", section.get("environment"))]
        for index, grader in enumerate(section.get("graders") or []):
            parts.append(("grader", f"{path}.graders.{index}", grader))
        for kind, param, part in parts:
            if isinstance(part, dict) and part.get("type") == "client":
                found.setdefault(f"{kind}/{part['name']}", param)
    return found


def described(handler: str) -> str:
    """Returns a handler as a message names it: `grader/sql` is "grader 'sql'"."""
    kind, _, name = handler.partition("/")
    return f"{kind} '{name}'"


def _section(spec: dict[str, Any], path: str) -> dict[str, Any]:
    for key in path.split("."):
        inner = spec.get(key)
        spec = inner if isinstance(inner, dict) else {}
    return spec
