"""The client's methods for sweeps."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tunery.client_base import POLL_SECONDS, BaseClient, Spec, idempotency_header
from tunery.errors import TuneryError
from tunery.transport import route
from tunery.types import Sweep


class SweepMethods(BaseClient):
    def submit_sweep(
        self,
        spec: Spec,
        grid: Mapping[str, Sequence[Any]] | None = None,
        *,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Sweep:
        """Starts a search over a grid such as `{"lora.r": [8, 32]}`, or around the spec's learning
        rate if there is no grid. `options` are `metric` and `stop_early`."""
        headers = idempotency_header(idempotency_key)
        values = grid and {field: list(each) for field, each in grid.items()}
        body = {"spec": self._uploaded(spec), "grid": values, **options}
        return Sweep(**self._transport.call("POST", "/sweeps", json=body, headers=headers))

    def sweep(self, sweep: Sweep | str) -> Sweep:
        return Sweep(**self.request("GET", _of(sweep)))

    def sweeps(self) -> Iterator[Sweep]:
        """Lists the caller's sweeps, newest first."""
        return (Sweep(**item) for item in self.pages("/sweeps"))

    def cancel_sweep(self, sweep: Sweep | str) -> Sweep:
        return Sweep(**self._transport.call("POST", _of(sweep, "cancel")))

    def wait_for_sweep(self, sweep: Sweep | str, *, timeout: float | None = None) -> Sweep:
        """Returns the sweep once its winner, the job `best`, is exported. Raises a TuneryError if
        the sweep fails or is cancelled, or if the time is over."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (now := self.sweep(sweep)).status == "running":
            if time.monotonic() >= deadline:
                message = f"The time to wait is over, and {now.id} is still running."
                raise TuneryError(message, code="wait_timeout")
            time.sleep(POLL_SECONDS)
        if error := now.error:
            message = f"{now.id} failed: {error.message}"
            raise TuneryError(message, code=error.code, param=error.param)
        if now.status == "cancelled":
            raise TuneryError(f"{now.id} was cancelled.", code="cancelled")
        return now


def _of(sweep: Sweep | str, *parts: str) -> str:
    return route("sweeps", sweep.id if isinstance(sweep, Sweep) else sweep, *parts)
