"""Choosing a chat template, and running it within limits: it may be a user's own code."""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from core.errors import TuneryError, did_you_mean
from core.fixes import propose

SHIPPED = {
    path.stem: path for path in sorted((Path(__file__).parent / "templates").glob("*.jinja"))
}
SHIPPED_TOKENS = {
    "chatml": ["<|im_start|>", "<|im_end|>"],
    "llada": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
}
RENDER_SECONDS = 2.0
MAX_RENDERED_CHARACTERS = 64 * 2**20
_MOST_SWITCHES = 32
_RESERVED = {"messages", "tools", "add_generation_prompt"}


class RowError(Exception):
    """This one row cannot be turned into tokens. The message names the cause and the fix."""


class ThinkingIsOff(TuneryError):
    """Raised when a row has reasoning that the template writes only with `arguments` set.

    The spec has not set them either way.
    """

    def __init__(self, message: str, arguments: dict[str, Any]) -> None:
        super().__init__(message, code="invalid_template", param="chat_template_args")
        self.arguments = arguments


class _OutOfTime(BaseException):
    """Ends a slow rendering. Jinja would swallow an `Exception` while it folds constants."""


def leading_bos(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Returns the BOS id if the tokenizer puts one before plain text.

    Many define a BOS token and never use it.
    """
    bos = tokenizer.bos_token_id
    return bos if tokenizer("a")["input_ids"][:1] == [bos] else None


def install_template(
    tokenizer: PreTrainedTokenizerBase, asked: str | None, arguments: dict[str, Any]
) -> str:
    """Sets the job's chat template on the tokenizer, where the export finds it.

    Returns where it came from: "model", "custom" or the name of a shipped template.
    """
    origin = "model" if tokenizer.chat_template else "plain"
    if asked is not None:
        origin = asked if asked in SHIPPED else "custom"
    if origin in SHIPPED:
        text = SHIPPED[origin].read_text()
        lacks_bos = leading_bos(tokenizer) is not None and "bos_token" not in text
        tokenizer.chat_template = "{{- bos_token }}\n" * lacks_bos + text
    elif asked is not None:
        tokenizer.chat_template = _checked_source(asked)

    template = tokenizer.chat_template
    if isinstance(template, dict):
        defaults = _defaults(arguments, "".join(template.values()))
        tokenizer.chat_template = {name: defaults + text for name, text in template.items()}
    else:
        tokenizer.chat_template = _defaults(arguments, template) + template
    return origin


def _checked_source(asked: str) -> str:
    if "{{" not in asked and "{%" not in asked:
        raise TuneryError(
            f"'{asked[:80]}' is neither Jinja text nor a shipped template "
            f"({', '.join(SHIPPED)}).{did_you_mean(asked, SHIPPED)}",
            code="invalid_template",
            param="chat_template",
        )
    return asked


def _defaults(arguments: dict[str, Any], template: str) -> str:
    """Returns Jinja text that makes `arguments` the template's defaults.

    Inference then uses them without having to pass them.
    """
    words = _words(template)
    for name in arguments:
        if name not in words:
            raise TuneryError(
                f"The chat template has no variable '{name}' to set.{did_you_mean(name, words)}",
                code="invalid_template",
                param=f"chat_template_args.{name}",
            )
    return "".join(
        f"{_default_of(name)}{value!r} %}}{{% endif %}}" for name, value in arguments.items()
    )


def _default_of(name: str) -> str:
    return f"{{% if {name} is not defined %}}{{% set {name} = "


def _words(template: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", template)) - _RESERVED


def has_default(tokenizer: PreTrainedTokenizerBase, name: str) -> bool:
    """Whether this job, or one that it starts from, has set the template's variable."""
    return _default_of(name) in str(tokenizer.chat_template)


def thinking_switches(tokenizer: PreTrainedTokenizerBase) -> list[tuple[str, bool | str]]:
    """Returns the settings of the template's variables that might turn thinking on."""
    names = [w for w in _words(str(tokenizer.chat_template)) if re.search("think|reason", w)]
    names = sorted(names, key=lambda name: ("enable" not in name, name))[:_MOST_SWITCHES]
    return [(name, value) for value in (True, False, "high") for name in names]


def render(
    tokenizer: PreTrainedTokenizerBase,
    messages: list[dict[str, Any]],
    tools: list[dict[str, Any]],
    arguments: dict[str, Any],
    *,
    prompt: bool,
) -> str:
    """Returns the conversation as text. With `prompt`, it ends where a completion starts."""
    try:
        with _time_limit():
            text: str = tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=prompt,
                tokenize=False,
                **arguments,
            )
    except jinja2.TemplateSyntaxError as error:
        raise bad_template(f"has a syntax error on line {error.lineno}: {error}") from error
    except MemoryError as error:
        raise bad_template("ran out of memory") from error
    except _OutOfTime as error:
        raise bad_template(f"ran for over {RENDER_SECONDS:g} s on one row") from error
    except Exception as error:
        raise RowError(
            f"The chat template refuses it: {error}. Fix the row, or set "
            + propose("chat_template", "chatml")
            + "."
        ) from error
    if len(text) > MAX_RENDERED_CHARACTERS:
        raise bad_template(f"wrote over {MAX_RENDERED_CHARACTERS:,} characters for one row")
    return text


def bad_template(problem: str) -> TuneryError:
    return TuneryError(
        (
            f"The chat template {problem}. Fix it, or set "
            + propose("chat_template", "chatml")
            + "."
        ),
        code="invalid_template",
        param="chat_template",
    )


@contextmanager
def _time_limit() -> Iterator[None]:
    """Limits a rendering's processor time. Wall time would fail good templates on a busy box."""

    def expire(*_: object) -> None:
        raise _OutOfTime

    previous = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, RENDER_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
