"""Runs a GGUF file in llama-server, and asks it what the export check compares."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import torch

from core.export.llama_cpp.programs import LlamaCpp, ProgramFailed, environment
from core.workspace.evidence import Evidence

LIKELIEST_TOKENS = 2000  # The server sends probabilities as JSON, so a whole vocabulary is slow.
_SUM_ERROR = 1e-3  # of the server's float32 sum over a vocabulary
_FORCING_BIAS = 1e9
_MOST_THREADS = 16
# Without repacking, the weights are read from the file as needed, and are not copied to memory.
# Attention runs in float32, so that what is measured is the file.
_OPTIONS = (
    "--jinja --device none --parallel 1 --fit off --cache-ram 0 --no-repack --no-warmup --no-webui "
    "--offline --flash-attn off --cache-type-k f32 --cache-type-v f32"
)


class RequestRefused(Exception):
    """llama-server answered a request with an error."""


class LlamaServer:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def tokenize(self, text: str, *, as_prompt: bool) -> list[int]:
        """Returns the text's ids. For a prompt, the server adds the BOS token if the file asks."""
        ids: list[int] = self._post("tokenize", content=text, add_special=as_prompt)["tokens"]
        return ids

    def render(self, messages: list[Any], tools: list[Any]) -> str:
        """Returns the prompt that the server makes of a chat request."""
        request = {"messages": messages} | ({"tools": tools} if tools else {})
        return str(self._post("apply-template", **request)["prompt"])

    def stops_on(self, token: int) -> bool:
        """Makes the model write this token, and returns whether that ends its completion."""
        return bool(self._write(token, [self._plain_token()])["stop_type"] == "eos")

    def log_probs(self, trained: Evidence) -> torch.Tensor:
        """Returns the model's log-probabilities on the probe, as [positions, vocabulary].

        Only the likeliest tokens are measured one by one. The probability that is left is divided
        among the others as the trained model divides it, so a KL counts them as one token.
        """
        # The server withholds its figures if the sampled token ends inside a character.
        plain, rows = self._plain_token(), []
        prompts = [ids[: at + 1] for ids, positions in trained.probe for at in positions]
        for prompt, reference in zip(prompts, trained.log_probs, strict=True):
            written = self._write(plain, prompt, n_probs=min(LIKELIEST_TOKENS, len(reference)))
            rows.append(_filled(written["completion_probabilities"][0]["top_logprobs"], reference))
        return torch.stack(rows)

    def _plain_token(self) -> int:
        return self.tokenize("a", as_prompt=False)[-1]

    def _write(self, token: int, prompt: list[int], **options: Any) -> Any:
        forcing = {"logit_bias": [[token, _FORCING_BIAS]], "temperature": 0}
        return self._post("completion", prompt=prompt, n_predict=1, **forcing, **options)

    def _post(self, path: str, **body: Any) -> Any:
        response = self._http.post(path, json=body)
        if response.is_error:
            raise RequestRefused(" ".join(response.json()["error"]["message"].split())[:400])
        return response.json()


def _filled(likeliest: list[dict[str, Any]], reference: torch.Tensor) -> torch.Tensor:
    ids = torch.tensor([each["id"] for each in likeliest])
    values = [each["logprob"] for each in likeliest]  # JSON has null for NaN
    measured = torch.tensor([torch.nan if each is None else each for each in values]).clamp(min=-99)
    expected = reference.double().exp().index_fill(0, ids, 0).sum()
    left, row = 1 - measured.double().exp().sum(), reference.clone()
    if abs(left - expected) > _SUM_ERROR:
        row += (left.clamp(min=_SUM_ERROR) / expected.clamp(min=1e-30)).log()
    return row.index_copy(0, ids, measured)


def threads() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


@contextmanager
def serving(
    llama_cpp: LlamaCpp, file: Path, context: int, projector: Path | None = None
) -> Iterator[LlamaServer]:
    """Runs the server on a socket that only this user can open. It raises `ProgramFailed` if the
    server ends, and the worker's stall detection covers one that hangs."""
    with TemporaryDirectory(prefix="llama-") as scratch:
        socket, log = Path(scratch) / "server.sock", Path(scratch) / "log"
        command = [llama_cpp.program("llama-server"), "--model", file, "--host", socket]
        command += [*_OPTIONS.split(), "--ctx-size", str(context), "--threads", str(threads())]
        command += ["--mmproj", projector, "--no-mmproj-offload"] if projector else []
        with log.open("wb") as output:
            process = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=output, env=environment()
            )
        # The server closes idle connections, so each request gets a new one.
        limits = httpx.Limits(max_keepalive_connections=0)
        transport = httpx.HTTPTransport(uds=str(socket), limits=limits)
        try:
            with httpx.Client(transport=transport, base_url="http://llama", timeout=None) as http:
                while not _is_ready(http):
                    if process.poll() is not None:
                        raise ProgramFailed("llama-server", process.returncode, log.read_bytes())
                    time.sleep(0.05)
                yield LlamaServer(http)
        except httpx.TransportError as error:
            with suppress(subprocess.TimeoutExpired):
                raise ProgramFailed("llama-server", process.wait(5), log.read_bytes()) from error
            raise
        finally:
            process.kill()
            process.wait()


def _is_ready(http: httpx.Client) -> bool:
    try:
        return http.get("health").is_success
    except httpx.TransportError:
        return False
