"""Checks the manual against the product."""

import re
from pathlib import Path

import pytest

from core.settings import Settings
from core.spec.job import JobSpec
from docs import write_other_tools, write_spec
from tunery.commands.spec_text import parse
from tunery.local_paths import anchored, with_uploads

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]
GUIDES_WITH_A_SPEC = [
    "axolotl-and-llama-factory",
    "classify-text",
    "continued-pretraining",
    "distillation",
    "own-reward",
    "data-mixes",
    "judge",
    "predictions",
    "preference-tuning",
    "rl-with-graders",
    "sweeps",
    "teach-a-format",
]


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("writer", [write_spec, write_other_tools], ids=lambda each: each.PAGE.name)
def test_a_generated_page_is_up_to_date(writer):
    assert writer.PAGE.read_text() == writer.page(), "Run `make docs`."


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


@pytest.mark.parametrize("name", GUIDES_WITH_A_SPEC)
def test_a_guides_spec_is_valid_and_its_data_is_shown(name, tmp_path):
    guide = ROOT / "docs" / "guides" / f"{name}.md"
    [text] = blocks(guide, "yaml")
    for file_name, language in re.findall(r"`(\w+\.(csv|jsonl))`", prose(guide)):
        for rows in blocks(guide, language):
            (tmp_path / file_name).write_text(rows)
    spec = with_uploads(anchored(parse(text), tmp_path), lambda _: "file-" + "0" * 24)
    assert JobSpec.model_validate(spec).data


@pytest.mark.parametrize(
    "path",
    [path for path in PAGES if path.parent.name != "guides" and blocks(path, "yaml")],
    ids=lambda path: path.name,
)
def test_a_part_of_a_spec_in_the_reference_is_valid(path):
    for part in map(parse, blocks(path, "yaml")):
        fields = {"evaluation": part} if "graders" in part else part
        spec = {"model": "some/model", "data": {"train": "sample:tickets"}} | fields
        assert JobSpec.model_validate(anchored(spec, ROOT)).data


def test_the_table_of_algorithms_has_their_learning_rates():
    rows = re.findall(
        r"^\| (.*?) \|.* (\de-\d), (\de-\d) \|$",
        (ROOT / "docs/reference/algorithms.md").read_text(),
        re.MULTILINE,
    )
    assert rows
    for names, lora, full in rows:
        for name in re.findall(r"`(\w+)`", names):
            graders = {"graders": ["exact"]} if name in ("grpo", "rloo", "ppo") else {}
            algorithm = {"name": name, **graders} | ({"teacher": "t"} if name == "distill" else {})
            data = {"train": {"sample": "tickets"}}
            spec = {"model": "some/model", "data": data, "algorithm": algorithm}
            objective = JobSpec.model_validate(spec).objective
            rates = objective.lora_learning_rate, objective.full_learning_rate
            assert rates == (float(lora), float(full)), name
