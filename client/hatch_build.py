"""Adds the `tunery` package to the client's wheel and to its source archive."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddPackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # A source archive has its own copy. In the repository, the package is one folder up.
        root = Path(self.root)
        holder = root if (root / "PKG-INFO").exists() else root.parent
        build_data["force_include"][str(holder / "tunery")] = "tunery"
