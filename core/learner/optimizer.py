"""The optimizer with its learning-rate schedule, gradient clipping and float16 loss scale."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from transformers import Adafactor, get_scheduler
from transformers.trainer_pt_utils import get_parameter_names

from core.engine.sharding import local, save_own_shards
from core.learner.settings import LearnerSettings
from core.spec.job import Optimizer

# Biases and norms get no weight decay. Checkpoints store the optimizer's state by these two groups,
# which are those of transformers' Trainer, so the patterns must not change.
_NO_DECAY = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]


@dataclass(frozen=True)
class OptimizerSettings:
    """The fields mean what those of a spec's `training` section do."""

    learning_rate: float
    steps: int = 1  # the length of the schedule
    schedule: Literal["linear", "cosine", "constant"] = "constant"
    warmup_steps: int = 0
    optimizer: Optimizer = "adamw"
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0


class ScheduledOptimizer:
    def __init__(self, model: Any, settings: OptimizerSettings, learner: LearnerSettings) -> None:
        self._settings, self._ranks = settings, learner.ranks
        self._model_parameters = [p for p in model.parameters() if p.requires_grad]
        self._optimizer = _make_optimizer(model, settings)
        self._schedule = self._make_schedule()
        self.has_shards = any(isinstance(p, DTensor) for p in self._model_parameters)
        if self.has_shards:
            save_own_shards(self._optimizer)
        self._scaler = torch.amp.GradScaler(learner.device.type, enabled=learner.dtype == "float16")
        # A scaler starts at its first use, and a rank may get no rows to use it on.
        self._scaler.scale(torch.zeros((), device=learner.device))

    def add_parameters(self, module: torch.nn.Module, learning_rate: float) -> None:
        """Also trains `module`, without weight decay or clipping. Call it before the first step."""
        group = {"params": list(module.parameters()), "lr": learning_rate, "weight_decay": 0.0}
        self._optimizer.add_param_group(group)
        self._schedule = self._make_schedule()

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self, *, advance_schedule: bool) -> dict[str, float]:
        """Applies the gradients and clears them. Gradients that are not finite are dropped."""
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        self._ranks.sum_gradients(parameters)
        self._scaler.unscale_(self._optimizer)
        norm, learning_rate = self._clip(), float(self._schedule.get_last_lr()[0])
        if not self._scaler.is_enabled():  # a scaler skips a bad step by itself
            gradients = [local(p.grad) for p in parameters if p.grad is not None]
            if self._ranks.any(not get_total_norm(gradients).isfinite()):
                self._optimizer.zero_grad()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        if advance_schedule:
            self._schedule.step()
        return {"grad_norm": norm, "learning_rate": learning_rate}

    def save(self, folder: Path) -> None:
        """Writes the state. The first rank writes all of it, except the other ranks' shards."""
        for name, owner in self._files().items():
            if self._ranks.is_first or (self.has_shards and owner is self._optimizer):
                torch.save(owner.state_dict(), folder / name)

    def load(self, folder: Path) -> None:
        for name, owner in self._files().items():
            owner.load_state_dict(torch.load(folder / name, "cpu", weights_only=True))

    def _files(self) -> dict[str, Any]:
        rank = self._ranks.rank if self.has_shards else 0
        files: dict[str, Any] = {
            f"optimizer-{rank}.pt" if rank else "optimizer.pt": self._optimizer,
            "scheduler.pt": self._schedule,
        }
        if self._scaler.is_enabled():
            files["scaler.pt"] = self._scaler
        return files

    def _clip(self) -> float:
        """Clips the model's gradient, and returns its norm from before."""
        norm = get_total_norm([p.grad for p in self._model_parameters if p.grad is not None])
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        if self._settings.max_grad_norm:
            clip_grads_with_norm_(self._model_parameters, self._settings.max_grad_norm, norm)
        return float(norm)

    def _make_schedule(self) -> Any:
        settings = self._settings
        name = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule
        return get_scheduler(name, self._optimizer, settings.warmup_steps, settings.steps)


def _make_optimizer(model: Any, settings: OptimizerSettings) -> torch.optim.Optimizer:
    decays = set(get_parameter_names(model, [torch.nn.LayerNorm], _NO_DECAY))
    trained = [(name in decays, p) for name, p in model.named_parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for decay, p in trained if decay], "weight_decay": settings.weight_decay},
        {"params": [p for decay, p in trained if not decay], "weight_decay": 0.0},
    ]
    rate, betas = settings.learning_rate, (settings.adam_beta1, settings.adam_beta2)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, rate)
    if settings.optimizer == "adafactor":
        return Adafactor(groups, rate, scale_parameter=False, relative_step=False)
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, rate, betas, settings.adam_epsilon, fused=True)

    from bitsandbytes import optim  # importing it starts CUDA, after which no process can fork

    manager = optim.GlobalOptimManager.get_instance()
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):  # its state is unstable in 8 bits
            manager.register_module_override(module, "weight", {"optim_bits": 32})
    is_paged = settings.optimizer == "paged_adamw_8bit"
    return optim.AdamW(groups, rate, betas, settings.adam_epsilon, optim_bits=8, is_paged=is_paged)
