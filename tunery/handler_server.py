"""Serves handlers for jobs: it fetches their calls from the API, and posts the results."""

import json
import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any, Self

from tunery.errors import NotFoundError, TuneryError
from tunery.handlers import MAX_RESULT_BYTES, CallRunner, Handler, Json
from tunery.transport import Transport, route

MOST_RESULTS = 5000  # in one request
# The service answers within seconds. A request that hangs must be sent again while the lease lasts.
FETCH_SECONDS = 8


class HandlerServer:
    """Serves in background threads from the start of a `with` block to its end.

    `ended` completes when all the jobs have ended, or with the error that stopped the serving.
    """

    def __init__(self, transport: Transport, job_ids: list[str], handlers: list[Handler]) -> None:
        self._transport, self._handlers = transport, handlers
        self._offer = {"jobs": job_ids, "handlers": {each.name: each.sha256 for each in handlers}}
        self._results: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        self._trying: set[str] = set()
        self._lock, self._is_closed = threading.Lock(), False
        self.ended: Future[None] = Future()

    def __enter__(self) -> Self:
        self._connect()
        self._runner = CallRunner(self._handlers)
        self._in_background(self._fetch_calls)
        self._in_background(self._post_results)
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
        self._runner.close()
        self._results.put(None)
        with suppress(TuneryError):  # the service then notices by itself, a little later
            self._transport.send("DELETE", self._path, timeout=2)

    def _connect(self) -> None:
        opened = self._transport.call("POST", "/connections", json=self._offer)
        self._path = route("connections", opened["id"])

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except CancelledError:
                pass
            except Exception as error:
                self._end(error)

        threading.Thread(target=run, daemon=True).start()

    def _end(self, error: Exception | None) -> None:
        with self._lock:
            if self._is_closed or self.ended.done():
                return
            self.ended.set_exception(error) if error else self.ended.set_result(None)

    def _fetch_calls(self) -> None:
        received: list[str] = []
        while not (self._is_closed or self.ended.done()):
            asked = {"received": received, "trying": list(self._trying)}
            try:
                news = self._post(f"{self._path}/calls", asked, timeout=FETCH_SECONDS)
            except NotFoundError:  # the service has forgotten it, as after a laptop's long sleep
                if not self._is_closed:
                    self._connect()
                continue
            received = news["batches"]
            self._start(news["calls"], news["trials"])
            if news["is_finished"]:
                self._end(None)

    def _start(self, calls: list[Json], trials: list[Json]) -> None:
        with self._lock:
            if self._is_closed:
                return
            for call in calls:
                self._runner.start(call).add_done_callback(self._queue)
            for trial in trials:
                self._trying.add(trial["id"])
                running = [self._runner.start(call) for call in trial["calls"]]
                self._in_background(partial(self._finish_trial, trial["id"], running))

    def _queue(self, done: Future[Json]) -> None:
        with suppress(CancelledError):
            self._results.put(done.result())

    def _finish_trial(self, trial_id: str, running: list[Future[Json]]) -> None:
        results = [future.result() for future in running]
        for each in results:  # only scores are read, and the rest might not fit one request
            if not isinstance(each.get("result"), float):
                each.pop("result", None)
        with suppress(NotFoundError):  # the next connection is sent the trial again
            self._post(f"{self._path}/results", {"trial": trial_id, "results": results})
        self._trying.discard(trial_id)

    def _post_results(self) -> None:
        """Posts each result at once, with all others that have finished by then."""
        while not self._is_closed:
            finished = [self._results.get()]
            finished += [self._results.get() for _ in range(self._results.qsize())]
            for results in _in_requests([each for each in finished if each]):
                with suppress(NotFoundError):  # their jobs have given up on this connection
                    self._post(f"{self._path}/results", {"results": results})

    def _post(self, path: str, body: Json, **request: Any) -> Any:
        return self._transport.call("POST", path, json=body, **request)


def _in_requests(results: list[Json]) -> list[list[Json]]:
    """Splits results into lists that each fit one request."""
    requests: list[list[Json]] = []
    size = 0
    for result in results:
        own = len(json.dumps(result)) + 2
        if not requests or size + own > MAX_RESULT_BYTES or len(requests[-1]) == MOST_RESULTS:
            requests.append([])
            size = 0
        requests[-1].append(result)
        size += own
    return requests
