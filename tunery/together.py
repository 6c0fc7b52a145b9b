"""Running the API and a worker as one service."""

import ctypes
import signal
import subprocess
import sys
import time

# A process that exits by itself this soon has a bad setting, and would only exit again.
STARTUP_SECONDS = 15


def run_together(commands: dict[str, list[str]]) -> int:
    """Runs the commands, and restarts any that ends, until a signal. Returns the exit code.

    The first signal asks them to stop, and a second kills them.
    """
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
            signal.signal(number, lambda received, _: signals.append(received))
    children = {name: _start(command) for name, command in commands.items()}
    started_at = dict.fromkeys(commands, time.monotonic())
    code = 0
    while not signals and not code:
        time.sleep(0.1)
        for name, child in children.items():
            if child.poll() is None or signals:
                continue
            if child.returncode > 0 and time.monotonic() - started_at[name] < STARTUP_SECONDS:
                code = child.returncode
                break
            print(f"The {name} ended ({child.returncode}); starting it again.", file=sys.stderr)
            children[name], started_at[name] = _start(commands[name]), time.monotonic()

    for child in children.values():
        child.terminate()
    while any(child.poll() is None for child in children.values()):
        time.sleep(0.05)
        for child in children.values() if len(signals) > 1 else ():
            child.kill()
    return code


def _start(command: list[str]) -> subprocess.Popen[bytes]:
    # In its own session a child misses the terminal's Ctrl-C, and so is signalled only once, by us.
    return subprocess.Popen(command, start_new_session=True, preexec_fn=_stop_with_parent)


def _stop_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG
