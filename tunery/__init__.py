"""Tunery's Python client and command line. They speak HTTP, and import no part of the service."""

from typing import TYPE_CHECKING

from tunery.answer import Answer
from tunery.errors import (
    APIError,
    AuthenticationError,
    ConflictError,
    InvalidRequestError,
    JobCancelled,
    JobFailed,
    NotFoundError,
    TuneryError,
    Unreachable,
    WaitTimeout,
)

__all__ = [
    "APIError",
    "Answer",
    "AuthenticationError",
    "Client",
    "ConflictError",
    "InvalidRequestError",
    "JobCancelled",
    "JobFailed",
    "NotFoundError",
    "TuneryError",
    "Unreachable",
    "WaitTimeout",
    "environment_tools",
]

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.environments import environment_tools
else:

    def __getattr__(name: str) -> object:
        """Imports the client on first use, so that `tunery --help` does not wait for httpx."""
        if name == "environment_tools":
            from tunery.environments import environment_tools

            return environment_tools
        if name != "Client":
            raise AttributeError(f"module 'tunery' has no attribute '{name}'")
        from tunery.client import Client

        return Client
