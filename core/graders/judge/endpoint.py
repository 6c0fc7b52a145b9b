"""Asks a judge at an OpenAI-compatible endpoint that the operator has listed."""

import os
import time
from typing import Any

import httpx

from core.errors import did_you_mean
from core.graders.answer import GraderFault
from core.graders.concurrent import LONGEST_PAUSE_SECONDS, LastingFault, run_concurrently
from core.graders.judge.scorer import Judgement, JudgeRequest
from core.protocol.tasks import Access
from core.spec.judge import JudgeEndpoint, JudgeGrader

_WORTH_RETRYING = (408, 409, 425, 429)  # and every error of the server's own
_PASSED_ON = {"temperature", "top_p", "seed", "reasoning_effort"}


class EndpointJudge:
    """Sends a grader's requests, many at once. Its errors show neither the key nor the address."""

    def __init__(self, grader: JudgeGrader, access: Access) -> None:
        self._grader, self._endpoint = grader, _listed(str(grader.endpoint), access)
        self._key = _key_of(self._endpoint)
        self._concurrency = min(grader.concurrency, self._endpoint.concurrency)
        self._http = httpx.Client(
            base_url=self._endpoint.url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=grader.timeout_seconds,
            limits=httpx.Limits(max_connections=self._concurrency),
        )

    def __call__(self, requests: list[JudgeRequest]) -> list[Judgement]:
        retries = self._grader.retries
        return run_concurrently(self._ask, requests, concurrency=self._concurrency, retries=retries)

    def close(self) -> None:
        self._http.close()

    def _ask(self, request: JudgeRequest) -> Judgement:
        grader = self._grader
        body = grader.model_dump(include=_PASSED_ON, exclude_none=True) | {
            "model": self._endpoint.model or grader.endpoint,
            "messages": request.messages,
            "max_completion_tokens": grader.max_tokens,
        }
        try:
            response = self._http.post("chat/completions", json=body)
        except httpx.TimeoutException:
            raise GraderFault(
                f"Its endpoint was silent for {grader.timeout_seconds:g} s. Raise the grader's "
                "timeout_seconds, or lower its concurrency."
            ) from None
        except httpx.HTTPError as error:
            raise GraderFault(
                f"Its endpoint cannot be reached ({type(error).__name__}). Tell the operator."
            ) from None
        if not response.is_success:
            raise self._refusal(response)
        try:
            choice: Any = response.json()["choices"][0]
            text = choice["message"].get("content") or ""
            return Judgement(str(text), choice.get("finish_reason") != "length")
        except (ValueError, LookupError, TypeError, AttributeError):
            said = self._quoted(response)
            raise GraderFault(f"Its endpoint sent no chat completion, but: {said}") from None

    def _refusal(self, response: httpx.Response) -> GraderFault:
        """Returns the error for a status, after waiting for as long as the server asks."""
        status = response.status_code
        if status in (401, 403):  # Such a response may quote a part of the key.
            return LastingFault(f"Its endpoint refuses the key ({status}). Tell the operator.")
        message = f"Its endpoint answered {status}: {self._quoted(response)}"
        if status < 500 and status not in _WORTH_RETRYING:
            return LastingFault(message)
        if (pause := response.headers.get("retry-after", "")).isdecimal():
            time.sleep(min(int(pause), 2 * LONGEST_PAUSE_SECONDS))
        return GraderFault(message + " Try later, or lower the grader's concurrency.")

    def _quoted(self, response: httpx.Response) -> str:
        text = response.text.replace(self._key, "[hidden]") if self._key else response.text
        return repr(" ".join(text.split())[:300])


def _listed(name: str, access: Access) -> JudgeEndpoint:
    endpoints = access.judge_endpoints
    if name not in endpoints:
        known = f" Listed: {', '.join(endpoints)}." if endpoints else ""
        raise GraderFault(
            f"The operator has listed no endpoint '{name}' in TUNERY_JUDGE_ENDPOINTS."
            f"{did_you_mean(name, endpoints) or known} Or give an open `model` that runs here."
        )
    return endpoints[name]


def _key_of(endpoint: JudgeEndpoint) -> str:
    if endpoint.key_variable is None:
        return ""
    key = os.environ.get(endpoint.key_variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise GraderFault(
            f"Its endpoint's key is not in {endpoint.key_variable} on this worker. Have the "
            "operator set that, and restart the worker."
        )
    return key
