"""Points out the likely mistakes in a spec that was written with flags."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tunery.commands.flags import FLAGS
from tunery.errors import TuneryError

if TYPE_CHECKING:
    from tunery.commands.sweeps import Variant


def doubts(spec: dict[str, Any]) -> Iterator[str]:
    """Yields a warning for each yes, no, on or off that was probably meant as a boolean.

    These sections accept any value, so the service cannot refuse it.
    """
    for section in ("chat_template_args", "config_overrides"):
        for key, value in spec[section].items() if isinstance(spec.get(section), dict) else ():
            if str(value).lower() in ("yes", "no", "on", "off"):
                yield f"{section}.{key} is the text '{value}'. For a switch, write true or false."


@contextmanager
def explained(variant: "Variant") -> Iterator[None]:
    """Says which job of a sweep a refusal is about, and how to fix a likely mistake in --set."""
    from tunery.commands.sweeps import value_at

    try:
        yield
    except TuneryError as error:
        value = value_at(variant.spec, error.param or "")
        if error.code == "invalid_value" and isinstance(value, list) and "valid " in error.message:
            error.message += " To sweep, give --set the values without brackets: FIELD=A,B."
        elif error.code == "invalid_value" and variant.label and "list" in error.message:
            error.message += " Commas make a sweep; one list goes in brackets: FIELD=[A,B]."
        elif error.code == "unknown_field":
            meant = _field_meant(error.param or "")
            if meant and meant not in error.message:  # For other tools' keys, the service names it.
                error.message = f"{error.param}: Unknown field. Did you mean '{meant}'?"
        error.message = f"With {variant.label}: {error}" if variant.label else error.message
        raise


def _field_meant(unknown: str) -> str | None:
    """Returns the field that an unknown `--set` name probably means, as for `lr` or `epochs`."""
    name = unknown.removeprefix("training.").replace("-", "_")
    for flag, (field, *_) in FLAGS.items():
        if name in (flag, field.rpartition(".")[2]):
            return field
    return None
