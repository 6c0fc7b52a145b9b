"""Tensors on simulated GPUs. Each storage records its place, and mixing two places raises.

A place is a GPU's number, or HOST. A storage that torch's C++ code made by itself has no place yet,
and is taken to be wherever it is needed.
"""

import functools
import weakref

import torch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST, UNKNOWN = "host", "unknown"
aten, _Base = torch.ops.aten, torch._C.TensorBase
_INDEXING = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}
_FACTORIES = "empty zeros ones full arange tensor as_tensor rand randn randint eye linspace"
_FACTORIES += " scalar_tensor from_numpy"
_FACTORIES_LIKE = "empty_like zeros_like ones_like full_like"
_NEW_METHODS = "new_empty new_zeros new_ones new_full new_tensor"
cards = []
current = [0]  # the device that "cuda" means


def place_of(tensor):
    try:
        return getattr(_Base.untyped_storage(tensor), "place", UNKNOWN)
    except (RuntimeError, NotImplementedError):  # a wrapper, with no storage of its own
        return UNKNOWN


def card_of(tensor):
    place = place_of(tensor)
    return place if isinstance(place, int) else None


def place_named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST
    number = current[0] if device.index is None else device.index
    if number >= len(cards):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return number


def _put(tensor, place):
    """Records the tensor's place, and takes its memory from that GPU until it is freed."""
    storage = _Base.untyped_storage(tensor)
    if isinstance(place, int) and getattr(storage, "place", None) != place:
        card, size = cards[place], storage.nbytes()
        if card.torch_error:
            raise RuntimeError(card.torch_error)
        if card.held_bytes + size > card.room_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        card.held_bytes += size
        card.peak_bytes = max(card.peak_bytes, card.held_bytes)
        weakref.finalize(storage, _free, card, size).atexit = False
    storage.place = place
    return tensor


def _free(card, size):
    card.held_bytes -= size


def _tensors(nested):
    return [t for t in tree_leaves(nested) if isinstance(t, torch.Tensor) and not t.is_meta]


class _Placement(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.name()
        if "_foreach" in name or "_fused_adam" in name:
            return _for_each(operation, args, kwargs)
        if operation is aten.copy_.default:
            _note_copy(*args[:2])
        if operation is aten.copy_.default or name.startswith(("aten::set_", "c10d::")):
            return operation(*args, **kwargs)
        place = _common_place(operation, args, kwargs)
        if operation is aten.histc.default:  # only CUDA's takes integers
            args = (args[0].float(), *args[1:])
        result = operation(*args, **kwargs)
        if isinstance(place, int):
            cards[place].calls[name] += 1
        for tensor in _tensors(result) if place != UNKNOWN else ():
            _put(tensor, place)
        return result


def _note_copy(target, source):
    if place_of(target) == UNKNOWN:
        _put(target, place_of(source))
    elif place_of(target) == HOST and card_of(source) is not None:
        cards[card_of(source)].calls["bytes_to_host"] += source.nbytes


def _for_each(operation, args, kwargs):
    """Runs a `_foreach` operation, and puts each result where its input is.

    Its lists may mix devices: torch groups them in C++, where every tensor seems to be on the CPU.
    """
    results = operation(*args, **kwargs)
    for result, source in zip(results or [], args[0], strict=False):
        _put(result, place_of(source))
    return results


def _common_place(operation, args, kwargs):
    given = _tensors((args, kwargs))
    if operation in _INDEXING:  # an index on the host serves a tensor anywhere
        given = [t for t in given if place_of(t) != HOST or not any(t is i for i in args[1])]
    # So does a scalar on the host.
    places = {place_of(t) for t in given if t.dim() or card_of(t) is not None} - {UNKNOWN}
    # The backward pass of a copy made in C++ cannot be followed, so only forward passes raise.
    if len(places) > 1 and torch._C._current_graph_task_id() < 0:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operation} got {places}"
        )
    return min(places, key=str, default=UNKNOWN)  # a GPU before the host


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = place_of(tensor)
        return _copy(tensor, place)

    @staticmethod
    def backward(ctx, gradient):
        return _copy(gradient, ctx.origin), None


def _copy(tensor, place):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
        copy = _Base.clone(tensor)
    _note_copy(_put(copy, place), tensor)
    return copy


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype)
    if args and isinstance(args[0], int):
        args = (f"cuda:{args[0]}", *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = f"cuda:{kwargs['device']}"
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    if tensor.is_meta or device is None or device.type == "meta":
        return _Base.to(tensor, *args, copy=copy, **kwargs)
    tensor, place = _Base.to(tensor, dtype or tensor.dtype, copy=copy), place_named(device)
    if place == (HOST if card_of(tensor) is None else card_of(tensor)):
        return tensor
    if torch.is_grad_enabled() and tensor.requires_grad:
        return _Copy.apply(tensor, place)
    return _copy(tensor, place)


def _factory(function, *, follows_input):
    @functools.wraps(function)
    def make(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        device = kwargs.get("device")
        place = HOST if device is None else place_named(device)
        tensor = function(*args, **kwargs | ({} if place == HOST else {"device": "cpu"}))
        if tensor.is_meta:
            return tensor
        if device is None and follows_input:
            return _put(tensor, place_of(args[0]))
        if place_of(tensor) == UNKNOWN:
            return _put(tensor, place)
        return tensor if device is None else _to(tensor, device)

    return make


def _device(tensor):
    card = card_of(tensor)
    return _Base.device.__get__(tensor) if card is None else torch.device("cuda", card)


def _numpy(tensor, *, force=False):
    if card_of(tensor) is not None and not force:
        raise TypeError("can't convert cuda tensor to numpy. Use Tensor.cpu() first.")
    return _Base.numpy(tensor, force=force)


def install(given):
    cards.extend(given)
    _device_constructors()  # cached now, so that `with torch.device("meta")` knows the originals
    torch.Tensor.device = property(_device)
    torch.Tensor.is_cuda = property(lambda tensor: card_of(tensor) is not None)
    torch.Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    torch.Tensor.to, torch.Tensor.numpy = _to, _numpy
    torch.Tensor.cpu = lambda tensor: _to(tensor, "cpu")
    torch.Tensor.cuda = lambda tensor, device=None: _to(tensor, device or "cuda")
    torch.Tensor.pin_memory = lambda tensor: tensor
    for owner, names, follows_input in (
        (torch, _FACTORIES, False),
        (torch, _FACTORIES_LIKE, True),
        (torch.Tensor, _NEW_METHODS, True),
    ):
        for name in names.split():
            setattr(owner, name, _factory(getattr(owner, name), follows_input=follows_input))
    _Placement().__enter__()
