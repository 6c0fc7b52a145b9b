import functools
import gc
import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["DISABLE_MLFLOW_INTEGRATION"] = "TRUE"
# No test may write to the trackers of whoever runs it.
for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
    del os.environ[name]
os.environ |= {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
# Tiny models gain nothing from threads, and test processes run side by side.
os.environ["OMP_NUM_THREADS"] = "1"

pytest_plugins = [
    "tests.support.command_line",
    "tests.support.service_fixtures",
    "tests.support.store_fixtures",
]


def pytest_runtest_setup():
    """Training asks for a full collection often. Frozen, all that came before is passed over."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def model_root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def tiny(model_root):
    """The folder of a tiny model of a family."""
    from tests.support.tiny import make_model

    return functools.cache(lambda family="llama": make_model(model_root / family, family))


@pytest.fixture(scope="session")
def published(model_root):
    """The folder of a tiny checkpoint that is laid out as a well-known family is published."""
    from tests.support.families.checkpoints import write_checkpoint

    return functools.cache(lambda name: write_checkpoint(model_root / f"published-{name}", name))


@pytest.fixture
def rig(tmp_path, model_root):
    from tests.support.rig import Rig

    return Rig(tmp_path, [model_root])
