"""The documented systemd unit."""

import configparser
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import servers

ROOT = Path(__file__).parents[2]
UNIT = (ROOT / "deploy" / "tunery.service").read_text()
PROGRAM = "/opt/tunery/bin/tunery"


def complaints(folder, unit):
    """Returns what systemd-analyze says. For an unknown setting it warns, but exits with 0."""
    analyze = shutil.which("systemd-analyze") or servers.missing("systemd-analyze")
    installed = Path(sys.executable).with_name("tunery")  # systemd checks that it exists
    (folder / "tunery.service").write_text(unit.replace(PROGRAM, str(installed)))
    command = [analyze, "verify", folder / "tunery.service"]
    done = subprocess.run(command, capture_output=True, text=True)
    ours = [line for line in (done.stdout + done.stderr).splitlines() if "tunery" in line]
    return ours + [f"exit code {done.returncode}"] * bool(done.returncode)


def test_systemd_accepts_the_unit_and_would_notice_a_mistake(tmp_path):
    assert complaints(tmp_path, UNIT) == []
    assert "KilMode" in complaints(tmp_path, UNIT.replace("KillMode", "KilMode"))[0]


def test_the_guide_installs_what_the_unit_runs():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(UNIT)
    service, guide = unit["Service"], (ROOT / "docs/guides/deployment.md").read_text()
    assert shlex.split(service["ExecStart"]) == [PROGRAM, "serve"]
    assert f"venv {Path(PROGRAM).parents[1]}" in guide and "deploy/tunery.service" in guide
    assert service["EnvironmentFile"].lstrip("-") in guide
