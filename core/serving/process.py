"""The main loop of a worker's chat process. It reads orders and writes results as JSON lines."""

import select
import socket
import traceback
from pathlib import Path

import torch

from core.errors import TuneryError, explain
from core.models.hub_records import act_for
from core.protocol.chat import HOST, ORDER, Prepare, Proceed, Question, Reply, ServingTask
from core.protocol.tasks import Failed
from core.serving.answering import Answerer
from core.serving.bounds import stay_within


def serve(task: ServingTask, worker: socket.socket) -> None:
    # cuDNN's attention compiles anew for each length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    answerer = Answerer(task)

    def send(reply: Reply) -> None:
        worker.sendall(reply.model_dump_json().encode() + b"\n")

    def is_wanted() -> bool:
        """Whether the request is still wanted. Any order that arrives meanwhile cancels it."""
        return not select.select([worker], [], [], 0)[0]

    # Unbuffered, or `select` would miss an order that has been read ahead.
    for order in map(ORDER.validate_json, worker.makefile("rb", buffering=0)):
        try:
            if isinstance(order, Prepare):
                if order.hub_user:
                    act_for(order.hub_user)
                send(answerer.prepare(_read(order.question)))
            elif isinstance(order, Proceed):
                if order.device != HOST:
                    stay_within(order.memory_bytes)
                send(answerer.proceed(order.device, send, is_wanted))
        except Exception as error:
            send(_failure(error))


def _read(question: Path) -> Question:
    try:
        return Question.model_validate_json(question.read_bytes())
    except FileNotFoundError:  # or the caller has left, and gets no error
        message = "The worker cannot see the request. Mount one TUNERY_HOME on every host."
        raise TuneryError(message, code="invalid_setting") from None


def _failure(error: Exception) -> Failed:
    known = explain(error)
    if known.code == "out_of_memory":
        message = "The answer needed more memory than was set aside. Ask for fewer tokens."
        known = TuneryError(message, code=known.code)
    elif known.code == "internal_error":
        # Print only the stack frames, because the exception's message may quote the prompt.
        print(*traceback.format_tb(error.__traceback__), type(error).__name__, sep="")
    return Failed.of(known)
