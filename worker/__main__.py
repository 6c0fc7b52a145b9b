"""The process behind `tunery worker`."""

import argparse
import logging
import os
import signal
import sys
import threading
import time

from core.errors import TuneryError
from core.service import open_or_exit
from worker.devices.discovery import find_devices
from worker.devices.locks import lock_devices
from worker.doctor.device_trial import usable
from worker.work.runner import Runner
from worker.work.tasks import consume

logger = logging.getLogger("tunery")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices")
    parser.add_argument("--slots", type=int)
    parser.add_argument("--exclusive", action="store_true")
    arguments = parser.parse_args()
    service = open_or_exit("worker")
    try:
        found = find_devices(arguments.devices, arguments.slots)
        _locks = lock_devices(service.storage.home, found, may_share_cpu=not arguments.exclusive)
        devices = usable(found)
    except TuneryError as error:
        sys.exit(error.message)
    asked_to_stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: asked_to_stop.set())

    runner = Runner(service, devices)
    runner.start()
    celery = consume(service.broker.app, runner)
    logger.info("Ready, with %s.", ", ".join(device.name for device in devices))
    while celery.is_alive() and not asked_to_stop.is_set():
        time.sleep(0.1)
    logger.info("Stopping. Running jobs checkpoint and return to the queue.")
    runner.stop()
    # Exit at once: Celery holds only wake-ups, and its shutdown would wait for a broker that is
    # down.
    os._exit(0 if asked_to_stop.is_set() else 1)


if __name__ == "__main__":
    main()
