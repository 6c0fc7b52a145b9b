"""The manual against the product."""

import re
from pathlib import Path

import pytest

from core.settings import Settings
from docs.write_spec import PAGE, page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_spec_reference_is_what_the_schema_gives():
    assert PAGE.read_text() == page(), "Run `make docs`."


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_link_leads_to_a_page_and_a_heading(path):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(path)):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [path.name for path in PAGES[1:] if f"({path.relative_to(ROOT)})" not in readme] == []


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs/guides/deployment.md").read_text()
    assert [
        name for name in Settings.model_fields if f"`TUNERY_{name.upper()}`" not in manual
    ] == []
