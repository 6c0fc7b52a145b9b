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
from core.workspace.job import Job


def load_on_ranks(job: Job, load: Callable[[], Any]) -> Any:
    """A model that is to be sharded is whole in the box's memory first: on one rank at a time."""
    if not job.is_sharded:
        return load()
    mesh = init_device_mesh(job.device, (job.ranks.count,))
    with job.ranks.in_turn():
        model = load()
        _shard(model, mesh, _precision(job))
    return model


def _precision(job: Job) -> MixedPrecisionPolicy:
    """Full weights stay in float32 on their ranks, and are gathered in the job's precision, which
    halves the traffic and the gathered copies. Under LoRA they are stored in it already."""
    if job.spec.lora or job.plan.dtype == "float32":
        return MixedPrecisionPolicy()
    dtype = getattr(torch, job.plan.dtype)
    return MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)


def _shard(model: Any, mesh: DeviceMesh, precision: MixedPrecisionPolicy) -> None:
    """From the CPU to the device, a layer at a time. An adapter stays whole on every rank."""
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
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
    """How much of the model's weights this rank holds."""
    parameters = list(model.parameters())
    return sum(local(p).numel() for p in parameters) / sum(p.numel() for p in parameters)


@torch.no_grad()
def gather_weights(model: torch.nn.Module, ranks: Ranks) -> dict[str, torch.Tensor]:
    """On the first rank's CPU, with tied weights still one tensor. Every rank must call this."""
    gathered: dict[int, torch.Tensor] = {}
    tensors = model.state_dict(keep_vars=True)
    for tensor in tensors.values():
        if id(tensor) not in gathered:
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            gathered[id(tensor)] = whole.detach().cpu() if ranks.is_first else torch.empty(0)
    return {name: gathered[id(tensor)] for name, tensor in tensors.items()}


def save_own_shards(optimizer: torch.optim.Optimizer) -> None:
    """Make the optimizer's state dict hold this rank's shards as plain tensors."""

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
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
