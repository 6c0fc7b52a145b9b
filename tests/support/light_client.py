"""Installs tunery-client in an environment that has its dependencies and nothing else."""

import compileall
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]
MOST_BYTES = 30 * 10**6


def dependencies(requirements=PROJECT["dependencies"]):
    """Returns the names of all the distributions that these requirements bring on this system."""
    found = set()
    for each in map(Requirement, requirements):
        if not each.marker or each.marker.evaluate({"extra": ""}):
            installed = metadata.distribution(each.name)
            found |= {installed.name} | dependencies(installed.requires or [])
    return found


def build_wheel(source, folder):
    """Builds a wheel as pip does from a folder, an archive or a URL, and returns its path."""
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", *options, "-w", folder, source], check=True
    )
    [wheel] = folder.glob("*.whl")
    return wheel


def light_environment(folder):
    """Makes an environment with the client's dependencies, compiled as pip leaves them.

    Returns its `bin` folder.
    """
    venv.create(folder)
    [packages] = folder.glob("lib/*/site-packages")
    for file in (file for name in dependencies() for file in metadata.files(name)):
        if file.suffix != ".pyc" and file.parts[0] != "..":
            (packages / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), packages / file)
    assert compileall.compile_dir(packages, quiet=1)
    return folder / "bin"
