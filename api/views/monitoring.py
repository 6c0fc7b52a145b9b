"""Prometheus metrics: the state of the queue, from SQL, and the API's requests and processes."""

import os
import time
from collections.abc import Iterator
from functools import partial
from typing import get_args

import psutil
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.service import Service
from core.store import workers
from core.store.database import Transaction
from core.store.tables import Job, JobStatus, PlanRequest, User

# Where it is set, prometheus_client keeps each process's counts in a file in this folder.
SHARED_METRICS = "PROMETHEUS_MULTIPROC_DIR"


class Monitoring(Collector):
    def __init__(self, service: Service) -> None:
        self._service, self._registry = service, CollectorRegistry()
        self.requests = Histogram(
            "tunery_request_seconds",
            "The time until the answer to a request begins.",
            ["route", "status"],
            registry=None,
        )
        if SHARED_METRICS in os.environ:
            MultiProcessCollector(self._registry)
            self._registry.register(_EachProcess())
        else:
            self._registry.register(self.requests)
            ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> list[Metric]:
        free = self._service.storage.free_bytes()
        disk = GaugeMetricFamily("tunery_disk_free_bytes", "Under TUNERY_HOME.", free)
        with self._service.database.read() as tx:
            return [*_work(tx), *_devices(tx), disk]


class _EachProcess(Collector):
    """The usual `process_*` metrics of the API's first process and its children, by `pid`."""

    def collect(self) -> list[Metric]:
        first, families = psutil.Process(os.getppid()), dict[str, Metric]()
        for process in (first, *first.children()):
            for own in ProcessCollector(pid=partial(int, process.pid), registry=None).collect():
                empty = Metric(own.name, own.documentation, own.type)
                family = families.setdefault(own.name, empty)
                for sample in own.samples:
                    family.add_sample(sample.name, {"pid": str(process.pid)}, sample.value)
        return list(families.values())


def _work(tx: Transaction) -> Iterator[Metric]:
    counts = dict(tx.execute(select(Job.status, func.count()).group_by(Job.status)).all())
    jobs = GaugeMetricFamily("tunery_jobs", "Stored jobs.", labels=["status"])
    for status in get_args(JobStatus):
        jobs.add_metric([status], counts.get(status, 0))
    yield jobs
    oldest = tx.scalar(select(func.min(Job.created_at)).where(Job.status == "queued"))
    age = tx.now - oldest if oldest else 0
    yield GaugeMetricFamily("tunery_oldest_queued_seconds", "Since that job's submission.", age)
    pending = tx.scalar(select(func.count()).where(PlanRequest.status == "pending"))
    yield GaugeMetricFamily("tunery_pending_plans", "Plans that no worker has taken.", pending)
    used = tx.scalar(select(func.sum(User.device_seconds))) or 0
    yield CounterMetricFamily("tunery_device_seconds", "Held by attempts that have ended.", used)


def _devices(tx: Transaction) -> Iterator[Metric]:
    offered_devices, busy = workers.offered_devices(tx), workers.running_on(tx)
    yield GaugeMetricFamily(
        "tunery_workers", "Live workers.", len({c.worker for c in offered_devices})
    )
    states = [
        "busy" if c.device_id in busy else "drained" if c.is_draining else "idle"
        for c in offered_devices
    ]
    devices = GaugeMetricFamily("tunery_devices", "Live workers' devices.", labels=["state"])
    for state in ("busy", "idle", "drained"):
        devices.add_metric([state], states.count(state))
    yield devices
    held = sum(offered.others_bytes for offered in offered_devices)
    yield GaugeMetricFamily("tunery_others_bytes", "GPU memory that other programs hold.", held)


class Timing:
    """Times each request. It labels by route name, because paths hold ids and so are unbounded."""

    def __init__(self, app: ASGIApp, monitoring: Monitoring) -> None:
        self._app, self._requests = app, monitoring.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, has_answered = time.monotonic(), False

        def observe(status: int) -> None:
            route = getattr(scope.get("route"), "name", "none")
            self._requests.labels(route, status).observe(time.monotonic() - began)

        async def send_timed(message: Message) -> None:
            nonlocal has_answered
            if message["type"] == "http.response.start":
                has_answered = True
                observe(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, send_timed)
        except Exception:
            if not has_answered:
                observe(500)
            raise
