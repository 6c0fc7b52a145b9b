"""Shortens prompts and completions that are stored for people to read."""

SHOWN_CHARACTERS = 4000


def shortened(text: str) -> str:
    """Cuts the middle out of a long text, and escapes NUL, which SQL refuses."""
    half = SHOWN_CHARACTERS // 2
    text = text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"
    return text.replace("\0", "\\0")
