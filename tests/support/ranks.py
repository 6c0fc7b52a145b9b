"""The training stage on several ranks, in a process that has run no torch operation yet."""

import multiprocessing
from pathlib import Path

from core.errors import TuneryError
from core.protocol.tasks import Failed, Finished, StepDone, Stopped

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["core.stages.dispatch", "bitsandbytes"])


def train_on_ranks(run, stop_after=None):
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    stop = _CONTEXT.Event()
    stage = _CONTEXT.Process(target=_stage, args=(run.task.model_dump(mode="json"), sender, stop))
    stage.start()
    sender.close()
    try:
        while not isinstance(message := receiver.recv(), Finished | Stopped | Failed):
            run.updates.append(message)
            if isinstance(message, StepDone) and message.step == stop_after:
                stop.set()
    finally:
        stage.kill()
        stage.join()
    if isinstance(message, Failed):
        raise TuneryError(message.message, code=message.code, param=message.param)
    run.weights = Path(message.result["weights"]) if isinstance(message, Finished) else None
    return run


def _stage(task, sender, stop):
    from core.stages.dispatch import run_stage

    sender.send(run_stage("train", task, sender.send, stop.is_set))
