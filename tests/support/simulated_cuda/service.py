"""The whole service on simulated GPUs. A file describes them, and each new process reads it."""

import importlib.metadata
import os
import pickle
import sys
from pathlib import Path

import pynvml

from tests.support import ROOT, simulated_cuda
from tests.support.simulated_cuda import nvml

_VARIABLE = "SIMULATED_CARDS"


class Box:
    def __init__(self, folder, *cards):
        self._file = folder / "cards.pickle"
        self.fit(*cards)
        startup = Path(__file__).with_name("startup")
        self.environment = {
            _VARIABLE: str(self._file),
            "PYTHONPATH": os.pathsep.join(map(str, [startup, ROOT])),
            "HF_HUB_OFFLINE": "1",
        }

    def fit(self, *cards):
        """Changes the GPUs for the stages that start from now on."""
        self._file.write_bytes(pickle.dumps(cards))


def start():
    """Runs first in every Python process of the service."""
    _answer_as_nvml()
    version = importlib.metadata.version
    importlib.metadata.version = lambda name: version(name).removesuffix("+cpu")
    if "worker.doctor.device_trial_process" in sys.orig_argv:
        _import_stages()
        import torch

        torch.version.cuda = "13.0"
        _install_visible_cards()
    elif "worker.process.forkserver" in sys.orig_argv:
        stage = _import_stages()
        run = stage.run

        def run_on_cards(request, messages):
            _install_visible_cards()
            run(request, messages)

        stage.run = run_on_cards


def _import_stages():
    """Imports the stages before any GPU exists, or bitsandbytes would look for CUDA."""
    from worker.process import stage

    importlib.import_module("bitsandbytes")
    return stage


def _answer_as_nvml():
    cards = pickle.loads(Path(os.environ[_VARIABLE]).read_bytes())
    vars(pynvml).update(nvml.functions(cards))
    return cards


def _install_visible_cards():
    by_uuid = {card.uuid: card for card in _answer_as_nvml()}
    if visible := os.environ["CUDA_VISIBLE_DEVICES"]:
        simulated_cuda.install([by_uuid[uuid] for uuid in visible.split(",")])
