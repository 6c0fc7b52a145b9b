"""Names the variables that hold the operator's credentials, and hides those in messages."""

import os
import re
from urllib.parse import unquote

SERVICE_VARIABLES = ("TUNERY_", "PG")
TRACKER_VARIABLES = ("WANDB_", "MLFLOW_", "DATABRICKS_")
_SECRET_NAME = re.compile(r"(KEY|TOKEN|PASSWORD|SECRET)$")
# Matches up to the last @, because an unescaped password may contain an @ or a slash.
_IN_URL = re.compile(r"(?<=://)([^\s:/]*:)(\S*)(?=@)")
_AS_USER = re.compile(r"(https?://)[^\s:/@]+(?=@)")
_IN_QUERY = re.compile(r"(password=|token=)([^\s&]+)", re.IGNORECASE)
_SHORTEST = 4  # a shorter secret would match ordinary words


def hide_credentials(text: str) -> str:
    """Returns the text with passwords, keys and tokens replaced by `[hidden]`.

    A library's message about a failed connection may quote its settings.
    """
    for secret in sorted(_secrets(), key=len, reverse=True):
        text = text.replace(secret, "[hidden]")
    for pattern in (_IN_URL, _AS_USER, _IN_QUERY):
        text = pattern.sub(r"\1[hidden]", text)
    return text


def _secrets() -> set[str]:
    found = set()
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name):
            found.add(value.strip())
        for _, password in _IN_URL.findall(value) + _IN_QUERY.findall(value):
            # A URL parser may split an unescaped password and quote its parts as host and port.
            found |= {password, unquote(password), *re.split("[@/?#:]", password)}
    return {secret for secret in found if len(secret) >= _SHORTEST}
