"""Tries torch on each GPU, in a separate process that can be killed if the driver hangs."""

import importlib.metadata
import json
import logging
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from core.errors import TuneryError
from core.spec.hardware import Device
from worker import torch_build
from worker.devices import nvml
from worker.process.environment import stage_environment

logger = logging.getLogger("tunery")
SECONDS = 180
# CUDA's messages for a GPU that another program has filled, or holds in exclusive mode.
_TAKEN = ("out of memory", "busy or unavailable")


@dataclass(frozen=True)
class DeviceTrial:
    cuda: str | None = None  # the version that torch is built for
    error: str | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def found_device_taken(self) -> bool:
        return any(words in (self.error or "") for words in _TAKEN)


def try_devices(gpus: list[Device], *, train: bool) -> list[DeviceTrial]:
    """Runs a matrix product on each GPU, and with `train` also a tiny job."""
    with ThreadPoolExecutor(len(gpus)) as pool:
        return list(pool.map(lambda gpu: _try_device(gpu, train), gpus))


def usable(devices: list[Device]) -> list[Device]:
    """Returns the devices that torch computes on. Jobs would only fail on the others."""
    if devices[0].kind == "cpu":
        return devices
    kept, problems = [], []
    for gpu, trial in zip(devices, try_devices(devices, train=False), strict=True):
        if trial.error and not trial.found_device_taken:
            problems.append(f"torch cannot compute on {gpu.name} ({gpu.id}): {trial.error}.")
        else:
            kept.append(gpu)
    if not problems:
        return kept
    message = " ".join([*problems, how_to_reinstall(devices)])
    if not kept:
        raise TuneryError(f"{message} Or pass --devices cpu.", code="device_unavailable")
    logger.warning("Some GPUs get no jobs. %s", message)
    return kept


def how_to_reinstall(gpus: list[Device]) -> str:
    """Returns a sentence with the command that installs the build of torch for these GPUs."""
    version = importlib.metadata.version("torch").partition("+")[0]
    try:
        build = torch_build.fitting_build(nvml.driver_versions()[0], [g.capability for g in gpus])
    except torch_build.NoBuildFits as error:
        return str(error)
    command = shlex.join(torch_build.install_command(version, build))
    return f"Install the build for this driver and these GPUs: `{command}`."


def _try_device(gpu: Device, train: bool) -> DeviceTrial:
    arguments = [gpu.model_dump_json()] if train else []
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "worker.doctor.device_trial_process", *arguments],
            env=stage_environment([gpu.id]),
            capture_output=True,
            text=True,
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired:
        return DeviceTrial(error=f"no answer within {SECONDS} s")
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2]
        return DeviceTrial(error=said or f"the process ended with {done.returncode}")
    return DeviceTrial(**json.loads(done.stdout.splitlines()[-1]))
