"""Fixtures and steps for tests that drive the dashboard in a browser."""

import re
import subprocess

import pytest

from tests.support.browser import chromium, press, visits


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    with visits(browser) as visit:
        yield visit


def sent_by_curl(page, stack):
    press(page, "Copy as curl")
    command = page.get_by_role("group", name="Command").text_content()
    press(page, "Close")
    assert command.replace("\n", "").isprintable()
    script = f"curl() {{ printf '%s\\0' \"$@\"; }}; TUNERY_API_KEY=KEY; {command}"
    arguments = subprocess.check_output(["sh", "-c", script], text=True).split("\0")
    assert arguments[:3] == [f"{stack.url}/v1/jobs", "-H", "Authorization: Bearer KEY"]
    return arguments[-2]


def submitted(page, stack):
    press(page, "Submit")
    page.wait_for_url(re.compile("#/jobs/"))
    return stack.get(f"/jobs/{page.url.split('/')[-1]}")["submitted_spec"]
