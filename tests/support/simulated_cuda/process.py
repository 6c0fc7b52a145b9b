"""Runs a test's function in a process of its own, on simulated GPUs, with the hub offline."""

import multiprocessing
import os
import pickle
import sys
import traceback

import pytest

from tests.support import simulated_cuda

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["core.stages.dispatch", "bitsandbytes"])


def on_cards(cards, function, *arguments):
    """Returns `function(*arguments)`, and records its peak memory and calls on each GPU."""
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    call = pickle.dumps((function, arguments))
    process = _CONTEXT.Process(target=_run, args=(cards, call, sender))
    process.start()
    sender.close()
    try:
        failure, result, used = pickle.loads(receiver.recv_bytes())
    finally:
        process.kill()
        process.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    for card, after in zip(cards, used, strict=True):
        card.peak_bytes, card.calls = after.peak_bytes, after.calls
    return result


def _run(cards, call, sender):
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = True
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid for card in cards)
    failure = result = None
    try:
        function, arguments = pickle.loads(call)
        simulated_cuda.install(cards)
        result = function(*arguments)
    except BaseException:
        failure = traceback.format_exc()
    sys.stdout.flush()
    sender.send_bytes(pickle.dumps((failure, result, cards)))
