"""The lock that keeps two downloads out of one folder. test_client.py tests the downloads."""

import subprocess
import sys

import pytest

from tunery import TuneryError
from tunery.downloads import _staging

HOLD = """
import pathlib, sys
from tunery.downloads import _staging
with _staging(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_a_second_download_is_refused_until_the_first_ends_or_is_killed(tmp_path):
    def check_refused():
        with pytest.raises(TuneryError, match="Another download"), _staging(tmp_path):
            pass

    with _staging(tmp_path):
        check_refused()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], **pipes) as other:
        other.stdout.readline()
        check_refused()
        other.kill()
    with _staging(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []
