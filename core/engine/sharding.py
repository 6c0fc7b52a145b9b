"""Dividing a model's weights among the ranks, with torch's `fully_shard`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from core.engine.ranks import Ranks
from core.errors import unsupported
from core.models.vision import vision_parameters


def load_sharded(
    load: Callable[[], Any],
    ranks: Ranks,
    device: str,
    gathered_dtype: torch.dtype | None,
    *,
    reads_images: bool = False,
) -> Any:
    """Loads a model and shards it. The ranks take turns, since each first holds all of it in RAM.

    With `gathered_dtype`, weights are gathered in that precision, and gradients summed in float32.

    With `reads_images`, the vision tower is gathered whole at the start of each pass. Gathering it
    layer by layer would need every rank to have equally many images.
    """
    precision = MixedPrecisionPolicy()
    if gathered_dtype:
        precision = MixedPrecisionPolicy(
            gathered_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
    mesh = init_device_mesh(device, (ranks.count,))
    with ranks.in_turn():
        model = load()
        _shard(model, mesh, precision, set(vision_parameters(model) if reads_images else []))
    return model


def _shard(model: Any, mesh: DeviceMesh, precision: MixedPrecisionPolicy, with_root: set) -> None:
    """Moves each layer's shard from the CPU to the device. An adapter stays whole on all ranks."""
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    layers = [layer for layer in layers if with_root.isdisjoint(layer.parameters())]
    if not layers:
        raise unsupported("resources.strategy", 'This model has no layers to shard. Use "auto".')
    whole = {p for p in model.parameters() if p.requires_grad and hasattr(model, "peft_config")}
    for parameter in whole:
        parameter.data = parameter.data.to(mesh.device_type)
    for module in [*reversed(layers), model]:
        sharded = fully_shard(
            module, mesh=mesh, reshard_after_forward=True, mp_policy=precision, ignored_params=whole
        )
        # Each rank's loss is already its share of the batch's, so gradients add up.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def held_share(model: torch.nn.Module) -> float:
    """Returns the share of the model's weights that this rank holds."""
    parameters = list(model.parameters())
    return sum(local(p).numel() for p in parameters) / sum(p.numel() for p in parameters)


@torch.no_grad()
def gather_weights(model: torch.nn.Module, ranks: Ranks) -> dict[str, torch.Tensor]:
    """Gathers the weights on the first rank's CPU, keeping ties. Every rank must call it."""
    gathered: dict[int, torch.Tensor] = {}
    tensors = model.state_dict(keep_vars=True)
    for tensor in tensors.values():
        if id(tensor) not in gathered:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            gathered[id(tensor)] = whole.detach().cpu() if ranks.is_first else torch.empty(0)
    return {name: gathered[id(tensor)] for name, tensor in tensors.items()}


def save_own_shards(optimizer: torch.optim.Optimizer) -> None:
    """Makes the optimizer's state dict hold this rank's shards as plain tensors."""

    def to_plain(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
        state = {key: {n: local(v) for n, v in s.items()} for key, s in saved["state"].items()}
        return saved | {"state": state}

    def to_sharded(loaded: torch.optim.Optimizer) -> None:
        for parameter, state in loaded.state.items():
            for name in state.keys() - {"step"} if isinstance(parameter, DTensor) else ():
                if not isinstance(state[name], DTensor):
                    shards = torch.empty_like(parameter, requires_grad=False)
                    local(shards).copy_(state[name])
                    state[name] = shards

    optimizer.register_state_dict_post_hook(to_plain)
    optimizer.register_load_state_dict_post_hook(to_sharded)


def local(tensor: Any) -> Any:
    """Returns this rank's shard of a tensor, or the tensor itself if it is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
