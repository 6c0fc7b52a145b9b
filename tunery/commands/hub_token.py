"""The commands that manage a user's own Hugging Face token."""

import getpass
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tunery.commands import base, output
from tunery.commands.base import UsageError, command

if TYPE_CHECKING:
    from tunery.types import HubToken

hub_token = base.group("Your Hugging Face token, for gated and private models.", name="hub-token")
Whose = Annotated[str, typer.Option(help="For an admin, another user.")]


# Typer would repeat an unexpected argument in its error, and that may be a token.
@hub_token.command("set", context_settings={"allow_extra_args": True})
@command
def set_token(context: typer.Context, user: Whose = "me") -> None:
    """Store a token on the service, encrypted.

    It is asked for, or read from standard input, so that it stays out of the shell's history."""
    if context.args:
        raise UsageError(
            "A token on the command line stays in the shell's history, so it was not stored. Run "
            "`tunery hub-token set` alone, and paste the token when it is asked for."
        )
    client = base.connect()
    question = f"Hugging Face token to store on {client.url}: "
    token = getpass.getpass(question) if sys.stdin.isatty() else sys.stdin.readline()
    if not token.strip():
        raise UsageError("No token was given. Make one under Settings, Access Tokens on the hub.")
    _show(client.set_hub_token(token, user=user))


@hub_token.command("status")
@command
def show_status(user: Whose = "me") -> None:
    """Say whether a token is stored. The token is never shown."""
    _show(base.connect().hub_token(user=user))


@hub_token.command("remove")
@command
def remove_token(user: Whose = "me") -> None:
    """Remove the stored token."""
    _show(base.connect().delete_hub_token(user=user))


def _show(token: "HubToken") -> None:
    output.emit(token)
    if token.status == "none":
        output.say(f"{token.user} has no Hugging Face token stored.")
    else:
        output.say(
            f"{token.user} has a Hugging Face token, stored {output.when(token.created_at)}."
        )
    if token.status == "unreadable":
        output.remark("The service has lost its key to it. Run `tunery hub-token set` again.")
