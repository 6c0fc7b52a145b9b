"""Writes the page of other tools' settings, from the table that the API's errors use."""

from pathlib import Path

from core.spec.other_tools import EQUIVALENTS, TOOLS

PAGE = Path(__file__).parent / "reference" / "other-tools.md"
_HEAD = """\
<!-- Written by `make docs` from core/spec/other_tools.py. Edit the table there. -->
# Settings of Axolotl and LLaMA-Factory

This table gives the [spec field](spec.md) for each of their best-known settings.
[The guide](../guides/axolotl-and-llama-factory.md) has an example, and says what differs.
"""


def page() -> str:
    lines = [_HEAD, f"| {' | '.join(TOOLS)} | Tunery | Notes |", "|---|---|---|---|"]
    for each in EQUIVALENTS:
        theirs = [", ".join(f"`{key}`" for key in each.keys(tool)) for tool in TOOLS]
        ours = f"`{each.field}`" if each.field else "none"
        lines.append(f"| {' | '.join([*theirs, ours, each.note])} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
