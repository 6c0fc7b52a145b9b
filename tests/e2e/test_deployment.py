"""The installed package and the compose file, away from the checkout and with no Docker engine."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
import yaml

from tests.support import servers
from tests.support.stack import Stack

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SECRETS = {"POSTGRES_PASSWORD": "one", "REDIS_PASSWORD": "two", "TUNERY_ADMIN_KEY": "three"}


def new_environment(folder):
    """A virtual environment that has the dependencies, and not the checkout."""
    venv.create(folder)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def install(programs, *what):
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--quiet"]
    subprocess.run(
        [programs / "python", "-m", "pip", "install", *options, *what], check=True, cwd=ROOT
    )


def run_a_job(stack, tiny):
    spec = {
        "model": str(tiny()),
        "data": {"train": {"sample": "tickets"}},
        "chat_template": "chatml",
    }
    job = stack.succeed(stack.submit(spec | {"training": {"max_steps": 2}}))
    assert (stack.artifact_path(job["id"], "merged") / "model.safetensors").is_file()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_package_runs_a_job_outside_the_checkout(tmp_path, model_root, tiny, origin):
    programs = new_environment(tmp_path / "venv")
    if origin == "wheel":
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
        subprocess.run(build, check=True, cwd=ROOT)
    install(programs, *(tmp_path.glob("*.whl") if origin == "wheel" else [f"git+file://{ROOT}"]))
    where = [programs / "python", "-c", "import core; print(core.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(str(tmp_path))
    with Stack(tmp_path, model_root, command=[programs / "tunery"]) as stack:
        run_a_job(stack.start("serve"), tiny)
        assert stack.stop("serve") == 0


def compose_config(secrets, folder):
    has_plugin = (
        shutil.which("docker")
        and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    program = (
        ["docker", "compose"]
        if has_plugin
        else [shutil.which("docker-compose") or servers.missing("docker compose")]
    )
    environment = {name: os.environ[name] for name in ("PATH", "HOME")} | secrets
    (folder / "empty.env").touch()
    command = [*program, "--env-file", folder / "empty.env", "--profile", "cpu", "config"]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("secret", SECRETS)
def test_compose_has_no_default_secret(secret, tmp_path):
    refused = compose_config(
        {name: value for name, value in SECRETS.items() if name != secret}, tmp_path
    )
    assert refused.returncode and f"Set {secret} in .env" in refused.stderr


def test_the_commands_and_health_checks_of_the_compose_file_run_a_job(tmp_path, model_root, tiny):
    dockerfile = (ROOT / "Dockerfile.gpu").read_text()
    assert re.findall(r"^USER (\w+)", dockerfile, re.M) == ["tunery"]
    programs = new_environment(tmp_path / "venv")
    install(programs, *shlex.split(re.findall(r"^RUN pip install (.*)", dockerfile, re.M)[-1]))

    with ExitStack() as cleanup:
        url = cleanup.enter_context(servers.postgresql())
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("CREATE DATABASE tunery")
        # The containers' hosts and ports become free ports on this machine.
        text = (
            compose_config(SECRETS, tmp_path)
            .stdout.replace("$$", "$")
            .replace("/tmp/", f"{tmp_path}/")
        )
        ports = {
            "5432": re.search(r":(\d+)/", url)[1],
            "6379": servers.free_port(),
            "8000": servers.free_port(),
        }
        text = re.sub(r"\b(5432|6379|8000)\b", lambda port: str(ports[port[0]]), text)
        services = yaml.safe_load(re.sub(r"(?<=@)(postgres|redis)|0\.0\.0\.0", "127.0.0.1", text))[
            "services"
        ]
        [reserved] = services["worker"]["deploy"]["resources"]["reservations"]["devices"]
        assert reserved["capabilities"] == ["gpu"]
        services["redis"]["command"] += ["--bind", "127.0.0.1"]

        search_path = [programs, *Path("/usr/lib/postgresql").glob("*/bin"), os.environ["PATH"]]
        stack = cleanup.enter_context(
            Stack(tmp_path, model_root, PATH=os.pathsep.join(map(str, search_path)))
        )
        shared = stack.environment
        for name in ("postgres", "redis", "worker-cpu", "api"):
            stack.environment = shared | services[name]["environment"]
            kind, *check = services[name]["healthcheck"]["test"]

            def is_healthy(check=check, kind=kind):
                options = {
                    "shell": kind == "CMD-SHELL",
                    "env": stack.environment,
                    "capture_output": True,
                }
                return subprocess.run(check, **options).returncode == 0

            if "command" in services[name]:
                assert not is_healthy()
                stack.spawn(name, services[name]["command"])
            servers.wait_for(is_healthy, f"{name} to be healthy", 60)
        stack.connect("api")
        run_a_job(stack, tiny)
