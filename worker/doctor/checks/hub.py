"""The Hugging Face Hub, as a worker would reach it, and the cache that it downloads to."""

from collections.abc import Iterator
from pathlib import Path

import httpx
from huggingface_hub import constants, get_token

from worker.doctor.checks import Finding, first_line
from worker.doctor.checks.storage import check_folder

_SECONDS = 8
_WITHOUT = "To work without it, fill the cache and set HF_HUB_OFFLINE=1."


def check_hub() -> Iterator[Finding]:
    cache = check_folder(Path(constants.HF_HUB_CACHE), "HF_HOME")
    if not constants.HF_HUB_OFFLINE:
        yield _access()
        yield Finding(cache.status, f"The model cache: {cache.detail}", cache.fix)
        return
    models = len(list(Path(constants.HF_HUB_CACHE).glob("models--*")))
    yield Finding(
        "warn",
        f"HF_HUB_OFFLINE is set: jobs can use only local models, and the {models} in the cache.",
        "Unset it to download models and data sets.",
    )


def _access() -> Finding:
    hub, token = constants.ENDPOINT, get_token()
    if token and not (token.isascii() and token.isprintable()):
        return Finding("fail", "The token has characters that none has.", "Copy it again.")
    try:
        answer = httpx.get(
            f"{hub}/api/whoami-v2",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=_SECONDS,
            follow_redirects=True,
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        fix = f"Check the network, HTTPS_PROXY and HF_ENDPOINT. {_WITHOUT}"
        return Finding("fail", f"{hub} does not answer: {first_line(error)}.", fix)
    if answer.status_code == 401 and token:
        fix = "Make a new one under Settings, Access Tokens on the hub, and set HF_TOKEN to it."
        return Finding("fail", f"{hub} refuses the token.", fix)
    if answer.is_success and token:
        return Finding("ok", f"{hub} answers, and accepts the token.")
    if answer.is_success or answer.status_code == 401:
        fix = "For gated and private ones, set HF_TOKEN on the worker."
        return Finding("ok", f"{hub} answers. With no token it gives public models.", fix)
    detail = f"{hub} answered {answer.status_code} when asked who this is."
    fix = "A mirror may do so and still serve models. Otherwise check HF_ENDPOINT, or try later."
    return Finding("fail" if answer.is_server_error else "warn", detail, fix)
