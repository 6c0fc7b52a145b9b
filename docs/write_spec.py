"""Writes the spec reference, from the schema that the API checks specs against."""

import json
from collections.abc import Iterator, Set
from pathlib import Path
from typing import Any

from core.spec.job import JobSpec

PAGE = Path(__file__).parent / "reference" / "spec.md"
Schema = dict[str, Any]
_HEAD = """\
<!-- Written by `make docs` from core/spec. Edit the fields there. -->
# Spec reference

This page lists every field of a job spec. Unknown fields are refused. [Training](training.md) and
[Algorithms](algorithms.md) explain how the fields work together.
"""
_KINDS = {"string": "text", "boolean": "true or false"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Reference:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._titles: dict[str, str] = {}
        self._described: list[tuple[str, Schema, str]] = []
        self._name_sections(root, "")

    def text(self) -> str:
        sections = [self._section("The job", self._root)]
        for name, title in self._titles.items():
            sections.append(self._section(title, self._root["$defs"][name]))
        return "\n".join([_HEAD, *sections])

    def _name_sections(self, section: Schema, prefix: str, outer: Set[str] = frozenset()) -> None:
        """Names each section after the first field that leads to it, and its tag in a union.

        The sections in `outer` are left for the enclosing section to name.
        """
        own = {name for each in section["properties"].values() for name in _sections_in(each)}
        for field, schema in section["properties"].items():
            names = list(_sections_in(schema))
            for name in names:
                if name not in self._titles and name not in outer:
                    inner = self._root["$defs"][name]
                    place = field if len(names) > 1 else prefix + field
                    title = f"{place}: {_tag(inner)}" if len(names) > 1 else place
                    is_taken = title in self._titles.values()  # by the same source outside a list
                    self._titles[name] = f"{title} in a list" if is_taken else title
                    self._name_sections(inner, f"{_tag(inner) if len(names) > 1 else place}.", own)

    def _section(self, title: str, section: Schema) -> str:
        rows, repeated = [], {}
        for field, schema in section["properties"].items():
            if "const" in schema:
                rows.append(f"| `{field}` | {self._takes(schema)} | | |")
            elif earlier := self._described_in(field, schema):
                repeated.setdefault(earlier, []).append(f"`{field}`")
            else:
                self._described.append((field, schema, title))
                default = _default(schema, field in section.get("required", []))
                cells = [f"`{field}`", self._takes(schema), default, schema["description"]]
                rows.append(f"| {' | '.join(_cell(cell) for cell in cells)} |")
        lines = [f"## {title}\n", f"{_cell(section['description'])}\n"]
        if rows:
            lines += ["| Field | Type | Default | Meaning |", "|---|---|---|---|", *rows]
        lines += [f"\nAs in {_link(at)}: {', '.join(fields)}." for at, fields in repeated.items()]
        return "\n".join(lines) + "\n"

    def _described_in(self, field: str, schema: Schema) -> str | None:
        return next((at for *same, at in self._described if same == [field, schema]), None)

    def _takes(self, schema: Schema) -> str:
        if members := schema.get("anyOf") or schema.get("oneOf"):
            return "; ".join(map(self._takes, members))
        if "$ref" in schema:
            title = self._titles[schema["$ref"].rpartition("/")[2]]
            return _link(title, "{" + (title.partition(": ")[2] or "…") + "}")
        if "const" in schema or "enum" in schema:
            return ", ".join(map(_code, schema.get("enum") or [schema["const"]]))
        if schema.get("type") == "array":
            return f"a list of: {self._takes(schema['items'])}"
        kind = schema.get("type", "any value")
        bounds = [f"{sign} {schema[key]:,.15g}" for key, sign in _BOUNDS.items() if key in schema]
        return " ".join([_KINDS.get(kind, kind), " and ".join(bounds)]).strip()


def _sections_in(schema: Schema) -> Iterator[str]:
    if "$ref" in schema:
        yield schema["$ref"].rpartition("/")[2]
    for inner in [*schema.get("anyOf", []), *schema.get("oneOf", []), schema.get("items")]:
        if inner:
            yield from _sections_in(inner)


def _tag(section: Schema) -> str:
    """Returns the name of a union's member: its tag's value, or its one required field."""
    for name in section["required"]:
        schema = section["properties"][name]
        if name in ("name", "type", "method") and ("const" in schema or "enum" in schema):
            return " or ".join(schema.get("enum") or [schema["const"]])
    return section["required"][0]


def _default(schema: Schema, is_required: bool) -> str:
    if is_required:
        return "required"
    default = schema["default"]
    if isinstance(default, dict) and default and any(_sections_in(schema)):
        return _code(default["name"]) if "name" in default else "its defaults"
    return _code(default)


def _code(value: Any) -> str:
    return f"`{json.dumps(value, ensure_ascii=False)}`"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _link(title: str, shown: str | None = None) -> str:
    anchor = "".join(c for c in title.lower().replace(" ", "-") if c.isalnum() or c in "-_")
    return f"[{shown or title}](#{anchor})"


def page() -> str:
    return Reference(JobSpec.model_json_schema()).text()


if __name__ == "__main__":
    PAGE.write_text(page())
