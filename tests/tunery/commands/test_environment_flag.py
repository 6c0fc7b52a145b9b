import sys

import pytest

from tunery import TuneryError
from tunery.commands.client_graders import local_code, with_environment


def test_an_environment_joins_the_spec_with_its_tools_and_keeps_the_specs_settings(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "empty.py").touch()
    (tmp_path / "shop.py").write_text("def price(item: str): return 3\nTOOLS = [price]")
    code = local_code(None, "shop=shop.py")
    assert (code.flags, code.handlers[0].name) == (
        " --environment shop=shop.py",
        "environment/shop",
    )
    spec = {"algorithm": {"name": "any", "environment": {"max_turns": 2}}}
    found = with_environment(spec, code.environment)["algorithm"]["environment"]
    assert (found["type"], found["name"], found["max_turns"]) == ("client", "shop", 2)
    assert found["tools"][0]["function"]["parameters"]["required"] == ["item"]
    other = {"algorithm": {"name": "any", "environment": {"type": "python", "plugin": "shop"}}}
    for wrong, words in ((other, "another environment"), ({}, "--algorithm grpo")):
        with pytest.raises(TuneryError, match=words):
            with_environment(wrong, code.environment)
    with pytest.raises(TuneryError, match="has no `Environment` or `TOOLS`"):
        local_code(None, "shop=empty.py")
