import pytest

from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl


@pytest.fixture(scope="module", autouse=True)
def offline():
    """A box with a GPU often has no way to the hub, and no test here may need one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="module")
def gpu(tmp_path_factory, model_root):
    with Stack(tmp_path_factory.mktemp("gpu"), model_root) as stack:
        stack.file_id = stack.start("serve", devices="0").upload(jsonl(echo_rows(100)))
        yield stack
