"""Where things lie under TUNERY_HOME.

addresses/<id>.json              where an API listens; locked while it lives
backup-links/                    hard links that a running backup copies from
chats/<request id>/              a question and its answer, until the request ends
connections/<connection id>/     calls to a user's own process, and their results
devices/<device>                 locked by the worker that offers it
encryption.key                   encrypts the webhook secrets and hub tokens in the database
files/<file id>                  uploads
hub-records/<repository>/        who may use a cached model, and whether Tunery downloaded it
plans/<user id>/<digest>/        a recent plan and its tokens, for the job that follows it
reserve                          space that the database gets when the disk is full
workers/<worker id>              locked while that worker lives
jobs/<job id>/job.log
jobs/<job id>/plan-<n>/          the tokens and tokenizer that the plan made
jobs/<job id>/attempt-<n>/       one attempt's work and checkpoints; no other writes there
jobs/<job id>/artifacts/<name>/
jobs/<job id>/<tracker>/         what a tracker keeps on this box
"""

import os
import shutil
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from core.folders import remove
from core.store.database import Transaction

RESERVE_BYTES = 2 * 2**20
KEPT_PLAN_SECONDS = 3600


class Storage:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.files, self.jobs, self.chats = home / "files", home / "jobs", home / "chats"
        home.mkdir(parents=True, exist_ok=True)
        self.files.mkdir(mode=0o700, exist_ok=True)
        self.chats.mkdir(mode=0o700, exist_ok=True)
        self.connections = home / "connections"
        self.connections.mkdir(mode=0o700, exist_ok=True)
        self.plans = home / "plans"
        self.plans.mkdir(mode=0o700, exist_ok=True)
        self.hub_records = home / "hub-records"
        self.hub_records.mkdir(mode=0o700, exist_ok=True)
        # Other users on the box can open an artifact by its path, but cannot list the jobs.
        self.jobs.mkdir(mode=0o711, exist_ok=True)

    def file(self, file_id: str) -> Path:
        return self.files / file_id

    def chat(self, chat_id: str) -> Path:
        return self.chats / chat_id

    def connection(self, connection_id: str) -> Path:
        return self.connections / connection_id

    def job(self, job_id: str) -> Path:
        return self.jobs / job_id

    def log(self, job_id: str) -> Path:
        return self.job(job_id) / "job.log"

    def prepared(self, job_id: str, plan_attempt: int) -> Path:
        return self.job(job_id) / f"plan-{plan_attempt}"

    def kept_plans(self, user_id: str) -> Path:
        return self.plans / user_id

    def forget_kept_plans(self) -> None:
        """Removes cached plans that no job has used in time, and the leftovers of killed plans."""
        for folder in self.plans.glob("*/*"):
            with suppress(FileNotFoundError):  # A job has just taken it.
                if time.time() - folder.stat().st_mtime > KEPT_PLAN_SECONDS:
                    remove(folder)

    def attempt(self, job_id: str, number: int) -> Path:
        return self.job(job_id) / f"attempt-{number}"

    def artifact(self, job_id: str, name: str) -> Path:
        return self.job(job_id) / "artifacts" / name

    def tracker(self, job_id: str, kind: str) -> Path:
        return self.job(job_id) / kind

    def worker_lock(self, worker_id: str) -> Path:
        return self.home / "workers" / worker_id

    def relative(self, path: Path) -> str:
        return path.relative_to(self.home).as_posix()

    def keep_reserve(self) -> None:
        """Writes the reserve file, if it is missing and there is space.

        Deleting it on a full disk frees enough space to record a failure or to delete a job.
        """
        reserve = self.home / "reserve"
        if self.is_full() and self.free_bytes() > 2 * RESERVE_BYTES:
            with suppress(OSError):  # a quota can run out on a disk that has space
                reserve.write_bytes(os.urandom(RESERVE_BYTES))  # zeros might be compressed away

    def release_reserve(self) -> None:
        (self.home / "reserve").unlink(missing_ok=True)

    def is_full(self) -> bool:
        """Returns whether the reserve file is gone or short, or less than its size is free."""
        reserve = self.home / "reserve"
        is_spent = not reserve.exists() or reserve.stat().st_size < RESERVE_BYTES
        return is_spent or self.free_bytes() < RESERVE_BYTES

    def discard(self, tx: Transaction, path: Path) -> None:
        """Removes the files of something that a user deletes.

        Call it after the checks, and before any row is changed. The files are normally removed
        after the commit. On a full disk they go first, because the database needs space even to
        delete a row.
        """
        if self.is_full():
            remove(path)
        tx.after_commit(partial(remove, path))

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.home).free
