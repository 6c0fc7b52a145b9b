"""A fixture that runs `tunery` commands in the test's own process."""

import io
import json
import os
import sys
from types import SimpleNamespace

import pytest

from tunery import cli
from tunery.commands import output


@pytest.fixture
def tunery(request, monkeypatch, capsys, tmp_path):
    """Runs a command beside the test's stack, in this process, with nothing configured."""
    stack = request.getfixturevalue("service" if "service" in request.fixturenames else "api")
    for name in [name for name in os.environ if name.startswith("TUNERY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TUNERY_HOME", str(stack.home))
    for kind in ("CONFIG", "CACHE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / kind.lower()))
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0, stdin=""):
        monkeypatch.setattr(output, "is_json", False)
        monkeypatch.setattr(sys, "argv", ["tunery", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        assert (ended.value.code or 0) == code, (out, err)
        lines = [json.loads(line) for line in out.splitlines()] if "--json" in arguments else []
        return SimpleNamespace(out=out, err=err, lines=lines, last=lines[-1] if lines else None)

    return run
