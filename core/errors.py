"""The one exception that carries a message for users."""

import difflib
import traceback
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

    def __str__(self) -> str:
        return self.message  # callers add context to it on the way up


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, after a space, that offers the nearest known name; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.6)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def unsupported(param: str, message: str) -> TuneryError:
    """A setting that cannot be honoured, and so is refused."""
    return TuneryError(message, code="unsupported_setting", param=param)


# By words: safetensors gives no error number, and torch.save has words of its own.
_DISK_FULL = ("No space left on device", "Disk quota exceeded", "disk is full", "unexpected pos")
_NO_MEMORY = ("MemoryError", "can't allocate memory", "out of memory")


def explain(error: BaseException) -> TuneryError:
    """Any exception, as the best message that can be given for it."""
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
            "The job ran out of memory. Lower training.micro_batch_tokens or max_length, set "
            'training.activation_checkpointing, or set "quantization": "nf4".',
            code="out_of_memory",
        )
    return TuneryError(
        f"{type(error).__name__}: {str(error)[:1000]} (the log has the traceback)",
        code="internal_error",
    )
