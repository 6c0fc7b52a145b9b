"""Which cards a worker serves, and which build of torch they need. NVML's answers are simulated."""

import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from core.errors import TuneryError
from core.planning.placement import best_device
from core.spec.hardware import DeviceNeeds
from core.spec.job import JobSpec
from tests.support.simulated_cuda import nvml
from tests.support.simulated_cuda.cards import GIB, Card
from tests.support.store_steps import SPEC
from worker.devices import discovery as devices
from worker.devices.other_programs import OtherPrograms
from worker.doctor import device_trial as device_trial
from worker.doctor.device_trial import DeviceTrial

ROOT = Path(__file__).parents[2]
UNREADABLE = Card("Grid", uuid="GPU-1", nvml_memory_error=pynvml.NVML_ERROR_NOT_SUPPORTED)
INSTANCES = [Card("A100 MIG 3g.20gb", memory_bytes=20 * GIB, uuid=f"MIG-{n}") for n in range(2)]


@pytest.fixture
def fit(monkeypatch):
    def fit(*cards, **driver):
        for name, function in nvml.functions(cards, **driver).items():
            monkeypatch.setattr(pynvml, name, function)

    monkeypatch.setattr(devices.importlib.metadata, "version", lambda _: "2.13.0")
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    return fit


def ids(asked=None, **options):
    return [device.id for device in devices.find_devices(asked, **options)]


def test_a_card_whose_memory_cannot_be_read_is_skipped_with_the_reason(fit):
    fit(Card(), UNREADABLE)
    reasons = []
    assert ids("0", warn=reasons.append) == ["GPU-0"] and not reasons
    assert ids(warn=reasons.append) == ["GPU-0"]
    assert reasons == [
        "GPU 1 (Grid) is skipped: NVML cannot report it or its memory (Not Supported)."
    ]
    with pytest.raises(TuneryError, match="GPU 1 .* is skipped"):
        ids("1")


def test_each_mig_instance_is_a_device_for_jobs_on_one_device(fit):
    fit(Card("A100", mig_instances=INSTANCES), Card("A100", uuid="GPU-1", mig_instances=[]))
    reasons = []
    found = devices.find_devices(None, warn=reasons.append)
    assert [(d.id, d.memory_bytes) for d in found] == [("MIG-0", 20 * GIB), ("MIG-1", 20 * GIB)]
    assert "no instance" in reasons[0] and ids("MIG-1") == ["MIG-1"]
    assert OtherPrograms(found).held_bytes({"MIG-0": GIB}) == {"MIG-0": 0, "MIG-1": 0}
    needs = DeviceNeeds(kind="cuda", memory_bytes=GIB)
    assert needs.met_by(found[0]) and not needs.model_copy(update={"count": 2}).met_by(found[0])
    with pytest.raises(TuneryError, match="cannot span MIG instances"):
        best_device(JobSpec.model_validate(SPEC | {"resources": {"devices": 2}}), found)


def test_a_card_with_unified_memory_shares_out_the_boxs(fit, monkeypatch):
    fit(Card("NVIDIA GB10", (12, 1), nvml_memory_error=pynvml.NVML_ERROR_NOT_SUPPORTED))
    memory = SimpleNamespace(total=128 * GIB, available=100 * GIB)
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(devices, "kernel_file", lambda _: "")
    [gpu] = devices.find_devices(None)
    assert (gpu.memory_bytes, gpu.host_memory_bytes) == (112 * GIB, 16 * GIB)
    assert OtherPrograms([gpu]).held_bytes({}) == {"GPU-0": 12 * GIB}


DRIVER_THAT_SHOWS_THE_SECOND_CARD = """
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0x22, 16); return 0; }
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc, to stand in for CUDA's driver")
def test_numbers_in_cuda_visible_devices_are_in_cudas_order(fit, monkeypatch, tmp_path):
    slow, fast = (f"GPU-{uuid.UUID(digit * 32)}" for digit in "12")
    fit(Card("T4", uuid=slow), Card("H100", uuid=fast))
    build = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER_THAT_SHOWS_THE_SECOND_CARD, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert (ids(), ids("0")) == ([fast], [slow])
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert ids() == [slow]


def test_a_card_that_torch_cannot_use_is_left_out_and_a_full_one_is_not(fit, monkeypatch, caplog):
    fit(*(Card(uuid=f"GPU-{n}") for n in range(3)), driver="550.54")
    trials = [
        DeviceTrial(),
        DeviceTrial(error="no kernel image"),
        DeviceTrial(error="CUDA error: out of memory"),
    ]
    monkeypatch.setattr(device_trial, "try_devices", lambda gpus, train: trials)
    assert [gpu.id for gpu in device_trial.usable(devices.find_devices(None))] == ["GPU-0", "GPU-2"]
    assert "no kernel image" in caplog.text and "torch==2.13.0+cu126" in caplog.text


@pytest.mark.parametrize(
    "listed, named, code, said",
    [
        (None, [], 0, ""),
        ("580.65.06, 9.0", [], 0, "fla-core=="),
        (None, ["cu130"], 0, "+cu130 --index-url"),
        ("535.183.01, 8.0\n535.183.01, 8.9", [], 0, "+cu126 --index-url"),
        ("580.65.06, 7.0", [], 0, "+cu126 --index-url"),
        ("570.86, 12.0", [], 1, "ubuntu-drivers install nvidia:580-open"),
        ("515.65, 8.0", [], 1, "ubuntu-drivers install nvidia:580`"),
        ("580.65.06, 7.0\n580.65.06, 12.0", [], 1, "make install TORCH_CUDA=cu130"),
        ("Failed to initialize NVML", [], 1, "Failed to initialize NVML"),
        ("Failed to initialize NVML", ["cpu"], 0, "+cpu --index-url"),
    ],
)
def test_the_install_picks_the_build_for_the_driver_or_stops(tmp_path, listed, named, code, said):
    if listed:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    # -S: it runs before any package is installed.
    command = [sys.executable, "-S", "-m", "worker.torch_build", "requirements.txt", *named]
    options = {"cwd": ROOT, "env": os.environ | {"PATH": str(tmp_path)}, "text": True}
    done = subprocess.run([*command, "--dry-run"], capture_output=True, **options)
    printed = done.stdout + done.stderr
    assert done.returncode == code and (said in printed if said else not printed)
    is_gpu_box = not code and named != ["cpu"] and bool(listed or named)
    assert ("fla-core==" in printed) == is_gpu_box
    assert ("torch==" in printed) == ("--index-url" in said)
