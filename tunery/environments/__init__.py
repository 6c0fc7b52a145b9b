"""Runs environments for multi-turn RL: in the user's process, or in a plug-in's."""

from tunery.environments.host import (
    Environment,
    EnvironmentHost,
    environment_handler,
    environment_tools,
)

__all__ = ["Environment", "EnvironmentHost", "environment_handler", "environment_tools"]
