"""The light distribution, tunery-client: what it may import, and how large that is."""

import ast
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.light_client import MOST_BYTES, PROJECT, ROOT, dependencies

SERVICE = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The standard library's modules that Windows lacks.
UNIX_ONLY = ["fcntl", "grp", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"]


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_both_distributions_have_one_version_and_the_same_ranges():
    for field in ("version", "requires-python", "scripts"):
        assert PROJECT[field] == SERVICE[field]
    wanted = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["push"]]
    assert {each for each in wanted if not Requirement(each).marker} <= {*SERVICE["dependencies"]}


def test_the_package_imports_only_what_the_client_declares():
    declared = {canonicalize_name(Requirement(each).name) for each in PROJECT["dependencies"]}
    allowed = {name.replace("-", "_") for name in declared} | {"ruamel", "tunery"}
    undeclared = {
        (path.relative_to(ROOT).as_posix(), name)
        for path in (ROOT / "tunery").rglob("*.py")
        for name in imports_in(path)
        if name not in allowed | sys.stdlib_module_names
    }
    assert undeclared == {("tunery/commands/hub.py", "huggingface_hub")}


def test_the_client_and_all_that_it_brings_stay_light():
    files = [file for name in dependencies() for file in metadata.files(name)]
    own = sum(path.stat().st_size for path in (ROOT / "tunery").rglob("*.py"))
    # pip adds two thirds of that in bytecode, which tests/e2e/test_light_client.py measures.
    assert 10**7 < own + sum(file.size or 0 for file in files) < 0.6 * MOST_BYTES


@pytest.mark.further
def test_every_module_imports_without_what_windows_lacks():
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in sorted((ROOT / "tunery").rglob("[!_]*.py"))
        if path.name != "hub.py"
    ]
    # asyncio and locket have code of their own for Windows, which cannot be imported here.
    script = f"""
import asyncio, locket, os, signal, sys
sys.modules.update(dict.fromkeys({UNIX_ONLY}))
del signal.SIGHUP, signal.SIGKILL, signal.SIGPIPE, os.getuid, os.killpg, os.setsid, os.uname
import {", ".join(modules)}
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.further
def test_mypy_finds_no_call_that_windows_lacks_outside_the_services_own_commands(tmp_path):
    flags = ["--platform=win32", f"--cache-dir={tmp_path}", "--no-site-packages"]
    flags += ["--config-file=", "--ignore-missing-imports", "--no-error-summary"]
    command = [sys.executable, "-m", "mypy", *flags, "tunery"]
    lines = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout.splitlines()
    lacking = {Path(line.partition(":")[0]).name for line in lines if "Module has no attr" in line}
    assert lacking == {"together.py"}
