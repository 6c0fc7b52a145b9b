"""Jobs with made-up metrics, on an API that has no worker."""

from sqlalchemy import insert, select

from core.protocol.tasks import TrainingStarted
from core.store import progress, states
from core.store.database import Database
from core.store.tables import Job, Metric

_SPEC = {"model": "some/model", "data": {"train": {"sample": "tickets"}}}
_PRIMES = [3, 17, 29, 43, 71]


def writing(stack):
    return Database(f"sqlite:///{stack.home}/tunery.db").write()


def job_with_steps(stack, losses, **fields):
    job_id = stack.submit(_SPEC | fields)
    train(stack, job_id, losses)
    return job_id


def train(stack, job_id, losses, *, after=0, is_resumed=False):
    rows = [
        {"job_id": job_id, "step": step, "values": _measures(step, loss)}
        for step, loss in enumerate(losses, after + 1)
    ]
    with writing(stack) as tx:
        job = tx.scalars(select(Job).filter_by(id=job_id)).one()
        if is_resumed:
            job.attempt += 1
            progress.record(tx, None, job, TrainingStarted(step=after), keep_last=1)
        tx.execute(insert(Metric), rows)
        states.set_progress(job, step=rows[-1]["step"])


def _measures(step, loss):
    """Returns one step's metrics: as many as SFT reports, and with as many digits."""
    names = ["grad_norm", "learning_rate", "entropy", "mean_token_accuracy", "tokens_per_second"]
    others = {name: 1 + step * prime % 101 / 7 for name, prime in zip(names, _PRIMES, strict=True)}
    return {"loss": loss, "epoch": step / 7, "tokens": 512, "device_memory_bytes": 2**30} | others
