"""The GPUs, their driver, and whether this build of torch trains on them."""

from collections.abc import Iterator
from pathlib import Path

from core.errors import TuneryError
from core.spec.hardware import Device
from worker.devices import nvml
from worker.devices.discovery import find_devices
from worker.doctor import device_trial
from worker.doctor.checks import Finding
from worker.doctor.device_trial import DeviceTrial

SECONDS = device_trial.SECONDS + 30


def check_gpus() -> Iterator[Finding]:
    skipped: list[str] = []
    try:
        gpus = [d for d in find_devices(None, warn=skipped.append) if d.kind == "cuda"]
    except TuneryError as error:
        detail, _, fix = error.message.rpartition(". ")
        yield Finding("fail", f"{detail}.", fix)
        return
    if not gpus:
        yield _no_gpu()
        return
    trials = device_trial.try_devices(gpus, train=True)
    cuda = next((trial.cuda for trial in trials if trial.cuda), None)
    errors, reinstall = [trial.error for trial in trials], device_trial.how_to_reinstall(gpus)
    yield from judge(gpus, *nvml.driver_versions(), cuda, errors, reinstall)
    for gpu, trial in zip(gpus, trials, strict=True):
        yield from _warnings(gpu, trial)
    for reason in skipped:
        yield Finding("warn", reason, "See what nvidia-smi says of it. The other GPUs take jobs.")


def judge(
    gpus: list[Device],
    driver: str,
    driver_cuda: int,
    cuda: str | None,
    errors: list[str | None],
    reinstall: str = "Install the build of torch for this driver and these GPUs.",
) -> Iterator[Finding]:
    """Yields findings on the driver, the torch build and each GPU, given the trials' `errors`.

    `driver_cuda` is NVML's number, such as 12040 for 12.4. `cuda` is torch's CUDA version.
    """
    offered = f"Driver {driver} serves CUDA {driver_cuda // 1000}.{driver_cuda % 1000 // 10}"
    if cuda is None:
        detail = f"{offered}, but torch is not a CUDA build, or does not start: {errors[0]}."
        yield Finding("fail", detail, reinstall)
        return
    versions = f"{offered}, and torch is built for {cuda}."
    # Versions matter only if a trial failed: a compatibility package lets an old driver run a newer
    # build.
    if any(errors) and int(cuda.partition(".")[0]) > driver_cuda // 1000:
        yield Finding("fail", versions, reinstall)
        return
    yield Finding("ok", versions)
    for gpu, error in zip(gpus, errors, strict=True):
        label = f"{gpu.name} ({gpu.memory_bytes / 2**30:.0f} GiB)"
        if error:
            is_taken = DeviceTrial(error=error).found_device_taken
            fix = "Free it: nvidia-smi shows what holds it." if is_taken else reinstall
            yield Finding("fail", f"torch cannot train on {label}: {error}.", fix)
        elif gpu.fast_bfloat16:
            yield Finding("ok", f"{label} trains, and has bfloat16.")
        else:
            fix = 'Leave `dtype` at "auto"; if a loss overflows, set it to "float32".'
            yield Finding("warn", f"{label} trains, but has no bfloat16.", fix)


def _warnings(gpu: Device, trial: DeviceTrial) -> Iterator[Finding]:
    for warning in trial.warnings:
        fix = "Jobs still run, more slowly. docs/guides/gpu.md lists what a box needs."
        yield Finding("warn", f"On {gpu.name}: {warning}", fix)


def _no_gpu() -> Finding:
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    has_gpu = any(vendor.read_text().strip() == "0x10de" for vendor in vendors)
    found = "An NVIDIA GPU is installed, but none is" if has_gpu else "No GPU is"
    return Finding(
        "warn",
        f"{found} visible, so jobs train on the CPU, which suits only small models.",
        "For a GPU, check that nvidia-smi lists it and CUDA_VISIBLE_DEVICES does not hide it. A "
        "container needs the NVIDIA Container Toolkit.",
    )
