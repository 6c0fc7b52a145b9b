"""Installs the build of torch that fits this box's NVIDIA driver and GPUs.

On a GPU box it also installs flash-linear-attention's kernels, which Qwen3.5 needs for speed.

`make install` runs this before anything else is installed, so it needs only the standard library.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

DEFAULT, LEGACY = "cu130", "cu126"  # the first is the one on PyPI
# The oldest driver for each major version of CUDA, and the GPUs that each build has kernels for.
CUDA_13_DRIVER, CUDA_12_DRIVER = 580, 525
TURING, HOPPER = 7.5, 9.0
# flash-linear-attention publishes its kernels as fla-core. The rest of it is models, which would
# take the place of transformers' own Mamba and BitNet.
FLASH_LINEAR_ATTENTION = "fla-core==0.6.2"
_UPGRADE = (
    f"Install driver {CUDA_13_DRIVER} or newer (on Ubuntu: `sudo ubuntu-drivers install "
    f"nvidia:{CUDA_13_DRIVER}{{}}`), restart the box, and run `make install` again."
)


class NoBuildFits(Exception):
    pass


def fitting_build(driver: str, capabilities: list[float]) -> str:
    """Returns the build for a driver such as 550.54 and GPUs of these compute capabilities."""
    major = int(driver.partition(".")[0])
    has_old_gpu, has_new_gpu = min(capabilities) < TURING, max(capabilities) > HOPPER
    if has_old_gpu and has_new_gpu:
        raise NoBuildFits(
            "No build of torch serves both a GPU older than Turing and a Blackwell one. Run "
            f"`make install TORCH_CUDA={DEFAULT}` for the newer GPUs, or `make install "
            f"TORCH_CUDA={LEGACY}` for the older."
        )
    if major >= CUDA_13_DRIVER and not has_old_gpu:
        return DEFAULT
    if major >= CUDA_12_DRIVER and not has_new_gpu:
        return LEGACY
    upgrade = _UPGRADE.format("-open" if has_new_gpu else "")  # Blackwell needs the open modules
    raise NoBuildFits(f"No build of torch serves these GPUs with driver {driver}. {upgrade}")


def install_command(version: str, build: str) -> list[str]:
    index = f"https://download.pytorch.org/whl/{build}"
    return [
        sys.executable,
        "-m",
        "pip",
        "install",
        f"torch=={version}+{build}",
        "--index-url",
        index,
    ]


def _build_for_this_box() -> str | None:
    """Returns the build for the GPUs that nvidia-smi lists, or None on a box without it."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    gpus = re.findall(r"^([\d.]+), (\d+\.\d+)$", answer.stdout, re.MULTILINE)
    if not gpus:
        said = (answer.stdout + answer.stderr).strip().partition("\n")[0]
        raise NoBuildFits(
            f"nvidia-smi lists no GPU ({said}). Fix the driver, or name the build yourself: "
            f"`make install TORCH_CUDA={DEFAULT}`, or `TORCH_CUDA=cpu` to train without a GPU."
        )
    return fitting_build(gpus[0][0], [float(capability) for _, capability in gpus])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", type=Path, help="the file that pins torch")
    parser.add_argument("build", nargs="?", help="such as cu126 or cpu, in place of the choice")
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    [version] = re.findall(r"^torch==(\S+)", arguments.requirements.read_text(), re.MULTILINE)
    try:
        build = arguments.build or _build_for_this_box()
    except NoBuildFits as error:
        sys.exit(str(error))
    commands = []
    if build and (arguments.build or build != DEFAULT):  # the requirements bring the default
        commands.append(install_command(version, build))
    if build and build.startswith("cu"):
        pinned = ["--constraint", str(arguments.requirements)]
        commands.append([sys.executable, "-m", "pip", "install", *pinned, FLASH_LINEAR_ATTENTION])
    for command in commands:
        print(shlex.join(command), flush=True)
        if not arguments.dry_run and (code := subprocess.run(command).returncode):
            sys.exit(code)


if __name__ == "__main__":
    main()
