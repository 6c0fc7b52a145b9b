"""The one exception that carries a message for users."""

import difflib
from collections.abc import Iterable


class TuneryError(Exception):
    """A fault whose message names the cause and the mend.

    `code` is a stable word for programs; `param` is the field at fault, such as `lora.targets`.
    """

    def __init__(self, message: str, *, code: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.param = param


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known name; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.6)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def unsupported(param: str, message: str) -> TuneryError:
    """A setting that cannot be honoured, and so is refused."""
    return TuneryError(message, code="unsupported_setting", param=param)
