"""Checking that processes have ended."""

from contextlib import suppress

import psutil

from tests.support.servers import wait_for


def all_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return wait_for(lambda: all(map(is_gone, processes)), "every process to end", 30)
