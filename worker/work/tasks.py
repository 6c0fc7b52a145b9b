"""The Celery side of a worker. Each task is a wake-up: it claims what it can, and returns."""

import threading

from celery import Celery

from core.broker import TASKS
from worker.work.runner import Runner


def consume(app: Celery, runner: Runner) -> threading.Thread:
    """Runs Celery in a thread, so that the main thread gets signals and can stop jobs cleanly."""

    @app.task(name=TASKS["plans"])
    def look_for_plans() -> None:
        runner.look_for_plans()

    @app.task(name=TASKS["jobs"])
    def look_for_jobs() -> None:
        runner.look_for_jobs()

    @app.task(name=TASKS["chats"])
    def look_for_chats() -> None:
        runner.chat.wake()

    controller = app.WorkController(
        hostname=runner.id,
        queues=list(TASKS),
        pool_cls="threads",
        concurrency=len(TASKS),
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    )
    thread = threading.Thread(target=controller.start, daemon=True)
    thread.start()
    return thread
