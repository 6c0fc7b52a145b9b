"""The one exception that carries a message for users."""

import difflib
import traceback
from collections.abc import Iterable

from core.fixes import Fix, fixes_of, propose


class TuneryError(Exception):
    """An error whose message names the cause and the fix.

    `code` is a stable word for programs, and `param` is the field at fault, such as `lora.targets`.
    `fixes` are the settings that the message proposes: see `core.fixes`.
    """

    def __init__(
        self, message: str, *, code: str, param: str | None = None, fixes: Iterable[Fix] = ()
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.param = param
        self.fixes = [*fixes_of([message]), *fixes]

    def __str__(self) -> str:
        return self.message  # callers add context to it on the way up


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a space and a sentence that offers the nearest known name, or "" if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.6)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def unsupported(param: str, message: str) -> TuneryError:
    """Returns the error that refuses a setting which cannot be honoured."""
    return TuneryError(message, code="unsupported_setting", param=param)


# These libraries give no error number or type, so their messages are all that there is to go by.
_DISK_FULL = ("No space left on device", "Disk quota exceeded", "disk is full", "unexpected pos")
_NO_MEMORY = ("MemoryError", "can't allocate memory", "out of memory")


def explain(error: BaseException) -> TuneryError:
    """Turns any exception into the most helpful error that can be given for it."""
    if isinstance(error, TuneryError):
        return error
    causes = "".join(traceback.format_exception_only(error))
    causes += "".join(traceback.format_exception_only(error.__cause__ or error.__context__))
    if any(words in causes for words in _DISK_FULL):
        return TuneryError(
            "The disk is full. Free space under TUNERY_HOME and in the model cache, and try again.",
            code="disk_full",
        )
    if any(words in causes for words in _NO_MEMORY):
        return TuneryError(
            (
                "The job ran out of memory. Lower training.micro_batch_tokens or max_length, "
                "set training.activation_checkpointing, or set "
                + propose("quantization", "nf4")
                + "."
            ),
            code="out_of_memory",
        )
    return TuneryError(
        f"{type(error).__name__}: {str(error)[:1000]} (the log has the traceback)",
        code="internal_error",
    )
