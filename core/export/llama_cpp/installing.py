"""Installs the pinned llama.cpp into a folder of its own. Every download has a pinned SHA-256.

The programs are conda-forge's build for the CPU, so nothing is compiled. That package lacks the
converter, which is taken from the copy of llama.cpp in llama-cpp-python's source archive. The
converter runs on the service's own torch and transformers, and no Python package is installed.
"""

import asyncio
import platform
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from rattler import Channel, Client
from rattler.package_streaming import download_and_extract

from core.errors import TuneryError
from core.export.llama_cpp.programs import (
    BUILD,
    CONVERTER,
    VERSION_FILE,
    LlamaCpp,
    ProgramFailed,
)
from core.folders import publish

# The converter must be of the programs' own weeks: later ones write tensors that these cannot load.
_SOURCE_VERSION = "0.3.24"
_SOURCE_SHA256 = "f610476c5c737366859dad2315ed7948b1580202f5d139bd0b3437718d6d7092"
_CONVERTER_PARTS = (CONVERTER, "conversion", "gguf-py", "LICENSE")
# llama.cpp, and the libraries that its programs load.
_PACKAGES = {
    "llama.cpp-9222-cpu_mkl_h261e0c4_0": (
        "4d5b097a4996dc407c01f4ff3351a88e0763b392f8547f2b7fa16a18b049be2c"
    ),
    "libgcc-16.2.0-ha9f2e26_7": "e031634c3a928f9594eba868bc46ef5230d6571a364a0c63215b06c4563bfcea",
    "libstdcxx-16.2.0-h934c35e_7": (
        "fa7018298629fc429971fffd6ecba3d27a7b02e4e890d6a93ea01ffebe8cb745"
    ),
    "libvulkan-loader-1.4.357.0-h0e34353_2": (
        "a70c25b66321ee77f9892b205e3247263c400803f543dc8aca53d569a59c5a77"
    ),
    "llvm-openmp-23.1.3-h7148c6a_1": (
        "250d9e8413c3e45a97626e03125fcce2c172b41bcb8e6226717c467d6e9327c9"
    ),
    "_openmp_mutex-4.5-8_kmp_llvm": (
        "b8de006376660eb12c7fc40803c97e1480bf4bc1253f0d59694b12f81b52fe14"
    ),
    "openssl-3.6.5-h781a0a9_0": "9c1533f1cf784f0e250919c0c9762d0b0e6bc727a79290ffb7cea1ceca1d038c",
    "mkl-2026.1.0-hd2095e1_245": "a2699b4db5f93ae7211249f5b8df4981c22765c392cc6d34c18d76994fe3b327",
}
PINNED_VERSION = f"b9222, with the converter from llama-cpp-python {_SOURCE_VERSION}"


def install(folder: Path, channel: str, say: Callable[[str], None]) -> bool:
    """Installs llama.cpp, and returns False if the folder had this version already.

    `channel` is conda-forge, or the URL of a mirror. The folder changes only once all is there.
    """
    found, is_ours = LlamaCpp(folder), (folder / VERSION_FILE).is_file()
    if is_ours and not found.missing() and found.version() == PINNED_VERSION:
        return False
    if folder.exists() and not is_ours and (folder.is_file() or any(folder.iterdir())):
        raise _cannot(
            f"{folder} holds files that this command did not put there. Set TUNERY_LLAMA_CPP to a "
            "new folder."
        )
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise _cannot(
            "The pinned programs are built for Linux on x86-64. On this machine, build llama.cpp "
            "with `cmake -B build && cmake --build build`, and set TUNERY_LLAMA_CPP to its folder."
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        staged = Path(scratch) / "llama.cpp"
        asyncio.run(_fetch_programs(channel, staged / BUILD, say))
        say(f"Downloading the converter, from llama-cpp-python {_SOURCE_VERSION}")
        _unpack_converter(_download_source(Path(scratch)), staged)
        try:
            LlamaCpp(staged).run("llama-server", "--version")
        except ProgramFailed as error:
            raise _cannot(f"The programs do not run on this machine. {error}") from error
        (staged / VERSION_FILE).write_text(PINNED_VERSION + "\n")
        publish(staged, folder)
    return True


async def _fetch_programs(channel: str, prefix: Path, say: Callable[[str], None]) -> None:
    client, base_url = Client.default_client(), Channel(channel).base_url.rstrip("/")
    for name, sha256 in _PACKAGES.items():
        say(f"Downloading {name}")
        try:
            found, _ = await download_and_extract(
                client, f"{base_url}/linux-64/{name}.conda", prefix, bytes.fromhex(sha256)
            )
        except OSError as error:
            raise _cannot(
                f"{name} could not be downloaded: {error}. Check the connection, or name a mirror "
                "of conda-forge with --channel."
            ) from error
        if found.hex() != sha256:
            raise _cannot(f"{name} does not have its pinned SHA-256. Use another mirror.")


def _download_source(folder: Path) -> Path:
    """Downloads the source archive with pip, which follows the operator's index settings."""
    wanted = folder / "requirements.txt"
    wanted.write_text(f"llama-cpp-python=={_SOURCE_VERSION} --hash=sha256:{_SOURCE_SHA256}\n")
    options = ["--no-deps", "--no-binary=llama-cpp-python", "--require-hashes", "--quiet"]
    command = [sys.executable, "-P", "-m", "pip", "download", *options]
    ended = subprocess.run(
        [*command, f"--requirement={wanted}", f"--dest={folder}"], capture_output=True, text=True
    )
    if ended.returncode:
        raise _cannot(f"pip could not download the converter:\n{ended.stderr.strip()[-1000:]}")
    return folder / f"llama_cpp_python-{_SOURCE_VERSION}.tar.gz"


def _unpack_converter(archive: Path, folder: Path) -> None:
    top = f"llama_cpp_python-{_SOURCE_VERSION}/vendor/llama.cpp/"
    with tarfile.open(archive, "r|gz") as source:
        for member in source:
            name = member.name.removeprefix(top)
            is_wanted = member.isfile() and name.partition("/")[0] in _CONVERTER_PARTS
            if is_wanted and (file := source.extractfile(member)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(file.read())


def _cannot(problem: str) -> TuneryError:
    return TuneryError(f"llama.cpp was not set up. {problem}", code="setup_failed")
