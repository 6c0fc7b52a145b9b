"""tunery-client, installed from git as the README says, with none of the service's packages."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from tests.support.light_client import MOST_BYTES, ROOT, build_wheel, light_environment
from tests.support.tiny import echo_rows, jsonl

pytestmark = [pytest.mark.further, pytest.mark.xdist_group("sqlite")]


def readme_line():
    [line] = re.findall(r"^pip install .*tunery-client.*", (ROOT / "README.md").read_text(), re.M)
    return shlex.split(re.sub(r"git\+https://[^#]+", f"git+file://localhost{ROOT}", line))


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("laptop")
    programs = light_environment(folder / "venv")
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    _, _, *options, requirement = readme_line()
    wheel = build_wheel(requirement, folder / "wheels")
    # Without an index, this fails if the wheel asks for more than the declared dependencies.
    pip = [sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-index"]
    subprocess.run([*pip, "--quiet", *options, wheel], check=True, env=environment)
    size = sum(path.stat().st_size for path in (folder / "venv/lib").rglob("*") if path.is_file())

    def run(*arguments, code=0, stdin=b""):
        command = [programs / "tunery", *map(str, arguments)]
        done = subprocess.run(
            command, input=stdin, capture_output=True, env=environment, cwd=folder
        )
        assert done.returncode == code, done.stderr
        return done.stdout.decode()

    return SimpleNamespace(run=run, folder=folder, wheel=wheel, size=size, environment=environment)


def test_it_trains_and_downloads_through_a_running_service(laptop, embedded, tiny):
    assert laptop.size < MOST_BYTES
    assert laptop.run("--version") == "tunery-client 0.1.0\n"
    key = embedded.as_new_user("laptop").http.headers["authorization"].split()[1]
    laptop.run("login", embedded.url, stdin=key.encode())
    checks = json.loads(laptop.run("doctor", "--json"))["checks"]
    assert [check["name"] for check in checks] == ["service", "key", "workers"]
    printed = laptop.run(
        "train", tiny(), "-", "--max-steps=2", "--json", stdin=jsonl(echo_rows(40))
    )
    job = json.loads(printed.splitlines()[-1])
    laptop.run("download", job["id"], "--to", "model")
    assert AutoModelForCausalLM.from_pretrained(laptop.folder / "model").num_parameters()
    refusal = json.loads(laptop.run("push", job["id"], "me/model", "--json", code=1))["error"]
    assert refusal["code"] == "missing_package"


def test_the_commands_of_the_service_say_that_it_is_not_installed(laptop):
    for command in ("serve", "worker", "backup copy", "doctor --box", "doctor --self-test"):
        refusal = json.loads(laptop.run(*command.split(), "--json", code=1))["error"]
        assert refusal["code"] == "service_not_installed", command


def test_the_doctor_warns_if_the_service_is_installed_beside_it(laptop, monkeypatch, tmp_path):
    (record := tmp_path / "tunery-0.1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: tunery\nVersion: 0.1.0\n")
    monkeypatch.setitem(laptop.environment, "PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(laptop.environment, "TUNERY_URL", "not a URL")
    first = json.loads(laptop.run("doctor", "--no-box", "--json", code=1))["checks"][0]
    assert (first["name"], first["status"]) == ("install", "warn")
    assert "pip uninstall tunery tunery-client" in first["mend"]


def test_its_source_archive_builds_the_whole_package_and_nothing_else(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path]
    subprocess.run(build, check=True, cwd=ROOT / "client")
    wheel = build_wheel(*tmp_path.glob("*.tar.gz"), tmp_path / "wheels")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = [*(ROOT / "tunery").rglob("*.py"), ROOT / "tunery/py.typed"]
    assert names == {path.relative_to(ROOT).as_posix() for path in sources}
