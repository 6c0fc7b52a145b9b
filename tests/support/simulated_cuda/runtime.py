"""Stand-ins for `torch.cuda`, autocast and random generators on the simulated GPUs."""

import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.simulated_cuda.tensors import cards, current, place_named


def install():
    for name, function in _cuda_functions().items():
        setattr(torch.cuda, name, function)
        if hasattr(torch.cuda.random, name):
            setattr(torch.cuda.random, name, function)
    _autocast_on_the_cpu()
    _generators_on_the_cpu()
    _ranks_on_gloo()
    _tell_the_libraries()


def _cuda_functions():
    def card(device=None):
        return cards[place_named("cuda" if device is None else device)]

    def properties(device=None):
        its = card(device)
        return SimpleNamespace(
            name=its.name,
            major=its.capability[0],
            minor=its.capability[1],
            total_memory=its.memory_bytes,
            is_integrated=False,
            multi_processor_count=72,
            memory_clock_rate=6_000_000,
            memory_bus_width=384,
        )

    def set_device(device):
        current[0] = place_named(device)

    def limit(fraction, device=None):
        card(device).free_bytes = int(fraction * card(device).memory_bytes)

    state = torch.zeros(16, dtype=torch.uint8)  # draws come from the CPU's generator
    idle = "synchronize empty_cache set_rng_state set_rng_state_all manual_seed manual_seed_all"
    return dict.fromkeys(idle.split(), lambda *_, **__: None) | {
        "is_available": lambda: True,
        "is_initialized": lambda: any(each.peak_bytes for each in cards),
        "is_bf16_supported": lambda *_, **__: card().capability >= (8, 0),
        "device_count": lambda: len(cards),
        "current_device": lambda: current[0],
        "set_device": set_device,
        "device": _device_context,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: card(device).name,
        "get_device_capability": lambda device=None: card(device).capability,
        "get_rng_state": lambda *_: state,
        "get_rng_state_all": lambda: [state] * len(cards),
        "mem_get_info": lambda d=None: (
            card(d).room_bytes - card(d).held_bytes,
            card(d).memory_bytes,
        ),
        "memory_allocated": lambda device=None: card(device).held_bytes,
        "memory_reserved": lambda device=None: card(device).held_bytes,
        "max_memory_reserved": lambda device=None: card(device).peak_bytes,
        "set_per_process_memory_fraction": limit,
    }


@contextmanager
def _device_context(device):
    before = current[0]
    if device is not None and device != -1:
        current[0] = place_named(device)
    try:
        yield
    finally:
        current[0] = before


def _ranks_on_gloo():
    join = dist.init_process_group

    def join_with_own_card(backend, **options):
        assert "cuda:nccl" in backend
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")  # which the rank has just set
        cards[:] = [card for card in cards if card.uuid in visible]
        join("gloo", **options)

    dist.init_process_group = join_with_own_card


def _autocast_on_the_cpu():
    start = torch.autocast.__init__

    def start_on_cpu(self, device_type, *args, **kwargs):
        start(self, "cpu", *args, **kwargs)

    torch.autocast.__init__ = start_on_cpu
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        setattr(torch, name, _asking_of_the_cpu(getattr(torch, name)))


def _asking_of_the_cpu(ask):
    return lambda device_type=None: ask("cpu")


def _generators_on_the_cpu():
    """Makes `torch.rand` refuse a generator of another GPU, as it does on CUDA."""
    real, rand = torch.Generator, torch.rand

    class Generator(real):
        def __new__(cls, device="cpu"):
            generator = super().__new__(cls)
            generator.place = place_named(device)
            return generator

    def checked_rand(*args, generator=None, **kwargs):
        place = place_named(kwargs.get("device") or "cpu")
        if getattr(generator, "place", place) != place:
            raise RuntimeError(f"Expected a generator on {place}, but got one on {generator.place}")
        return rand(*args, generator=generator, **kwargs)

    torch.Generator, torch.rand = Generator, checked_rand


def _tell_the_libraries():
    """Points transformers, accelerate and peft at the simulated GPUs.

    They ask torch's C++ code for the accelerator, or have already cached that there is none.
    """
    from peft import peft_model
    from transformers import modeling_utils
    from transformers.integrations import accelerate
    from transformers.utils import import_utils

    for name, function in vars(import_utils).items():
        if hasattr(function, "cache_clear") and any(w in name for w in ("cuda", "bf16", "tf32")):
            function.cache_clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("accelerate") and "get_torch_accelerator_backend" in vars(module):
            module.get_torch_accelerator_backend = lambda **_: ("cuda", torch.cuda)
    device_map = modeling_utils._get_device_map

    def with_named_devices(*args, **kwargs):  # torch.device(0) would ask C++ too
        places = device_map(*args, **kwargs).items()
        return {name: f"cuda:{at}" if isinstance(at, int) else at for name, at in places}

    modeling_utils._get_device_map = with_named_devices
    dispatch = accelerate.dispatch_model

    def dispatch_from_first_card(model, **options):
        """Dispatches with the lowest GPU as the main one. accelerate takes the first of a set,
        which is the lowest of numbers but arbitrary for names.
        """
        used = sorted(at for at in map(str, options["device_map"].values()) if "cuda" in at)
        return dispatch(model, main_device=used[0] if used else None, **options)

    accelerate.dispatch_model = dispatch_from_first_card
    peft_model.infer_device = lambda: "cpu"  # safetensors copies to a GPU outside Python
