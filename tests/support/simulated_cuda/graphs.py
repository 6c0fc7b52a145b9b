"""CUDA graphs, streams, the warning about syncs, and `bmm` with a wider result.

A simulated graph records operations with their arguments and results. As on a GPU, a capture
changes no tensor and refuses a sync, and a replay runs no Python of the captured code.
"""

import warnings
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.simulated_cuda.tensors import card_of, cards, current

_SYNCING = {"_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal", "_unique2"}
_state = {"debug_mode": 0, "watcher": None, "is_capturing": False}


def _note_sync():
    if _state["is_capturing"]:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if _state["debug_mode"]:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=3)


class _Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        is_masked = name == "index" and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        if (name in _SYNCING or is_masked) and card_of(args[0]) is not None:
            _note_sync()
        return operation(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation._schema.is_mutable:
            target = kwargs.get("out", args[0])
            self.overwritten.append((target.detach(), target.clone()))
        result = operation(*args, **kwargs)
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.calls.append((operation, args, kwargs, result))
        return result


class Graph:
    calls = ()

    def replay(self):
        cards[current[0]].calls["graph_replay"] += 1
        with torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, recorded in self.calls:
                result = operation(*args, **kwargs)
                for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def _capture(graph, **_):
    cards[current[0]].calls["graph_capture"] += 1
    recorder, _state["is_capturing"] = _Recorder(), True
    try:
        with _Watcher(), recorder:
            yield
    finally:
        _state["is_capturing"] = False
        for tensor, before in reversed(recorder.overwritten):
            tensor.copy_(before)
    graph.calls = recorder.calls


class _Stream:
    def __init__(self, device=None):
        self.device = device

    def wait_stream(self, other):
        """Does nothing, since every operation has finished when it returns."""


def _set_sync_debug_mode(mode):
    _state["debug_mode"] = {"warn": 1}.get(mode, mode)
    if _state["debug_mode"] and not _state["watcher"]:
        _state["watcher"] = _Watcher().__enter__()
    elif not _state["debug_mode"] and _state["watcher"]:
        _state["watcher"].__exit__(None, None, None)
        _state["watcher"] = None


def _syncing(method):
    def read(tensor):
        if card_of(tensor) is not None:
            _note_sync()
        return method(tensor)

    return read


def _with_out_dtype(bmm):
    def multiply(left, right, out_dtype=None, **options):
        if out_dtype is None:
            return bmm(left, right, **options)
        assert card_of(left) is not None and left.dtype == right.dtype
        assert left.dtype.itemsize == 2 and out_dtype == torch.float32
        return bmm(left.float(), right.float())

    return multiply


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _capture
    torch.cuda.Stream = torch.cuda.current_stream = _Stream
    torch.cuda.stream = nullcontext
    torch.cuda.is_current_stream_capturing = lambda: _state["is_capturing"]
    torch.cuda.get_sync_debug_mode = lambda: _state["debug_mode"]
    torch.cuda.set_sync_debug_mode = _set_sync_debug_mode
    torch.Tensor.tolist, torch.Tensor.cpu = map(_syncing, (torch.Tensor.tolist, torch.Tensor.cpu))
    torch.bmm = _with_out_dtype(torch.bmm)
