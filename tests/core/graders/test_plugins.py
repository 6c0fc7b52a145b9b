import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from core.errors import TuneryError
from tests.support.graders import grader_set, rewards

REPOSITORY = Path(__file__).parents[3]
# Each answer is an expression for it to work out, so that one plug-in can misbehave in every way.
PUPPET = """
import ctypes, os, random, sys

def stuck():
    print("stuck")
    while True:
        try:
            ctypes.PyDLL(None).sleep(1000)  # holds the interpreter's lock
        except BaseException:
            pass

def grade(answer):
    return eval(answer.text)
"""


@pytest.fixture
def root(tmp_path):
    (tmp_path / "puppet.py").write_text(PUPPET)
    return tmp_path


def plugin(name="puppet", **options):
    return {"type": "python", "plugin": name} | options


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_example_plugin_reads_args_and_columns():
    grader = plugin("word_budget", args={"words": 2})
    with grader_set(grader, roots=[REPOSITORY / "examples" / "graders"]) as graders:
        assert rewards(graders, "<think>a b c</think>a b", "a b c d", "") == [1, 0.5, 0]
        assert rewards(graders, "a b c d", columns={"words": "3"}) == [0.75]


def test_a_plugin_is_found_by_entry_point_and_a_shared_name_is_refused(root, monkeypatch):
    (package := root / "puppets-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: puppets\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[tunery.graders]\npuppet = puppet:grade\n")
    monkeypatch.syspath_prepend(root)
    with grader_set(plugin()) as graders:
        assert rewards(graders, "0.25", "True", "print('noise') or 2") == [0.25, 1, 2]
    with pytest.raises(TuneryError, match="Several plug-ins .*puppet.py, puppet:grade"):
        grader_set(plugin(), roots=[root])


@pytest.mark.parametrize("name", ["pupet", "../puppet", "inner/puppet", "os:getpid", "_helper"])
def test_only_an_installed_plugin_can_be_named(root, name):
    (root / "inner").mkdir()
    (root / "inner" / "puppet.py").write_text(PUPPET)
    (root / "_helper.py").write_text(PUPPET)
    with pytest.raises(TuneryError, match=r"No plug-in is called .* Installed: puppet\."):
        grader_set(plugin(name), roots=[root])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import _lost", "ModuleNotFoundError: No module named '_lost'"),
        ("score = 1", "no function `grade"),
        ("from _helper import grade", r"`args` do not fit grade\(answer\).*'size'"),
    ],
)
def test_a_plugin_that_cannot_load_is_refused_before_any_answer(root, source, words):
    (root / "_helper.py").write_text(PUPPET)
    (root / "broken.py").write_text(source)
    with pytest.raises(TuneryError, match=words) as caught:
        grader_set(plugin("broken", args={"size": 1}), roots=[root])
    assert (caught.value.code, caught.value.param) == ("invalid_grader", "algorithm.graders.0")


def test_a_plugin_that_hangs_while_it_loads_is_refused(root, monkeypatch):
    monkeypatch.setattr("core.graders.process.START_SECONDS", 0.5)
    (root / "puppet.py").write_text(PUPPET + "stuck()")
    with pytest.raises(TuneryError, match="too long to load"):
        grader_set(plugin(), roots=[root])


@pytest.mark.parametrize(
    ("deed", "words"),
    [
        ("1 / 0", "raised ZeroDivisionError: division by zero"),
        ("sys.exit(0)", "raised SystemExit"),
        ("os._exit(3)", "exited with status 3"),
        ("os.kill(os.getpid(), 9)", r"ended by a signal \(Killed"),
        ("None", "returned None"),
        ("'1'", "returned '1'"),
        ("float('inf')", "returned inf"),
        ("stuck()", "ran for over 1 s"),
    ],
)
def test_a_plugin_that_fails_is_named_and_ended(root, deed, words):
    seconds = 1 if deed == "stuck()" else 60
    with grader_set("json", plugin(timeout_seconds=seconds), roots=[root]) as graders:
        (pid,) = rewards(graders, "os.getpid()")
        with pytest.raises(TuneryError, match=f"'puppet' failed on line 12.*{words}") as caught:
            rewards(graders, deed, line=12)
        assert (caught.value.code, caught.value.param) == ("grader_failed", "algorithm.graders.1")
        assert has_ended(int(pid))


def test_a_plugin_draws_alike_in_a_new_process_and_leaves_our_random_state(root):
    draws = ["random.random()", "random.random() + 0", "hash('a') % 1000"]
    state = random.getstate()
    with grader_set(plugin(), roots=[root]) as graders:
        first = rewards(graders, *draws)
        with pytest.raises(TuneryError):
            rewards(graders, "os._exit(1)")
        assert rewards(graders, *reversed(draws)) == first[::-1]
    assert first[0] != first[1]
    assert random.getstate() == state


def test_one_process_serves_until_the_grader_set_closes(root):
    with ThreadPoolExecutor(1) as thread:  # which ends before the grader set is used
        graders = thread.submit(grader_set, plugin(), roots=[root]).result()
    pid, group = map(int, rewards(graders, "os.getpid()", "os.getpgrp()"))
    assert group == os.getpgrp()
    os.kill(pid, signal.SIGTERM)  # a job that is asked to stop still has its step to finish
    assert rewards(graders, "os.getpid()") == [pid]
    graders.close()
    assert has_ended(pid)


def test_time_spent_waiting_for_a_processor_fails_no_pattern():
    before = set(psutil.Process().children())
    with grader_set({"type": "regex", "pattern": "a", "timeout_seconds": 0.1}) as graders:
        (child,) = set(psutil.Process().children()) - before
        child.suspend()
        threading.Timer(0.3, child.resume).start()
        assert rewards(graders, "a") == [1]


def test_a_stuck_plugin_ends_when_its_caller_is_killed(root):
    code = (
        "from tests.support.graders import *\n"
        f"graders = grader_set({plugin()}, roots=[{str(root)!r}])\n"
        "rewards(graders, 'stuck()')"
    )
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"stuck\n"
        (child,) = psutil.Process(caller.pid).children()
        caller.kill()
    deadline = time.monotonic() + 30
    while not has_ended(child.pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    if not has_ended(child.pid):
        child.kill()
        pytest.fail("The plug-in outlived its caller.")
