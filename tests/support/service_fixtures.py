import socket
from contextlib import ExitStack

import pytest

from tests.support import servers
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl

HF_TOKEN = "a-hub-token-that-must-stay-hidden"
# Each stack's tests go to one test process, which then starts that stack once.
STACKS = [
    pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("sqlite", "postgresql")
]


@pytest.fixture(scope="session")
def stacks(tmp_path_factory, model_root):
    """Starts a stack on first use: `tunery serve`, or API and worker on PostgreSQL and Redis."""
    started = {}
    with ExitStack() as cleanup:

        def stack(kind):
            if kind not in started:
                started[kind] = _start(kind, tmp_path_factory.mktemp(kind), model_root, cleanup)
            return started[kind]

        yield stack


def _start(kind, folder, model_root, cleanup):
    settings = {
        "HF_TOKEN": HF_TOKEN,
        "HF_HUB_OFFLINE": "1",
        "TUNERY_REMOTE_CODE": f"{folder}/listed,{folder}/greedy",
        "TUNERY_TIME_SLICE_SECONDS": "1",
    }
    if kind == "sqlite":
        settings |= {
            "WANDB_MODE": "offline",
            "MLFLOW_TRACKING_URI": f"{folder}/mlruns",
            "MLFLOW_ALLOW_FILE_STORE": "true",
        }
        return cleanup.enter_context(Stack(folder, model_root, **settings)).start("serve")
    settings["TUNERY_DATABASE_URL"] = cleanup.enter_context(servers.postgresql())
    silent = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))  # it never answers
    settings["MLFLOW_TRACKING_URI"] = f"http://me:mlflow-secret@127.0.0.1:{silent.getsockname()[1]}"
    redis = cleanup.enter_context(servers.redis())
    stack = cleanup.enter_context(
        Stack(folder, model_root, TUNERY_BROKER_URL=redis.url, **settings)
    )
    stack.redis, stack.silent_mlflow = redis, silent
    return stack.start("api").start("worker")


@pytest.fixture(params=STACKS)
def service(request, stacks):
    """The running service, on each stack in turn."""
    return stacks(request.param)


@pytest.fixture(params=STACKS[:1])
def embedded(request, stacks):
    return stacks(request.param)


@pytest.fixture(params=STACKS[1:])
def apart(request, stacks):
    return stacks(request.param)


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    """An API with no worker."""
    with Stack(tmp_path_factory.mktemp("api"), TUNERY_MAX_UPLOAD_BYTES=str(300 * 2**20)) as stack:
        yield stack.start("api")


@pytest.fixture
def spec(tiny):
    """Returns a function that uploads data to a stack and makes a quick job's spec."""

    def make(stack, rows=None, *, training=None, **fields):
        return {
            "model": str(tiny()),
            "data": {"train": stack.upload(jsonl(echo_rows(100)) if rows is None else rows)},
            "training": {"max_steps": 4, "batch_size": 4, "learning_rate": 4e-3} | (training or {}),
        } | fields

    return make


@pytest.fixture
def finished(service, spec):
    """A job that has succeeded, shared by the tests that only read it."""
    if not hasattr(service, "finished"):
        training = {"max_steps": 6, "eval_every": 2, "checkpoint_every": 2}
        given = spec(service, training=training, name="first", metadata={"team": "a&b"})
        service.finished = service.succeed(service.submit(given))
    return service.finished
