"""A model in training. A whole training loop is:

learner = Learner(model, OptimizerSettings(learning_rate=1e-4))
for batch in batches:
    learner.forward_backward(batch, loss_function, mean_over="tokens")
    print(learner.optim_step() | learner.metrics.take_means())
learner.save(folder)
"""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.trainer_pt_utils import safe_globals

from core.engine.batches import Batch, take
from core.engine.fused_head import attach_fused_head
from core.engine.sampler import Completion, Sampling, Seed, sample
from core.engine.sharding import gather_weights
from core.engine.vision import prepare_to_train
from core.learner.losses import LossFunction, MeanOver, Outputs, count_items
from core.learner.metrics import Metrics
from core.learner.optimizer import OptimizerSettings, ScheduledOptimizer
from core.learner.passes import Passes
from core.learner.settings import LearnerSettings

# Writes a model's weights into a folder. A sharded model's are handed to it, gathered.
WriteWeights = Callable[[Path, dict[str, torch.Tensor] | None], None]
_RANDOM_STATE = "rng_state.pth"


class Learner:
    """Runs and updates a transformers model, which may have a peft adapter.

    Batches are whole and on the CPU. The learner cuts them into micro-batches and shares those
    among its ranks, so every rank must make the same calls with the same batches.
    """

    def __init__(
        self, model: Any, optimizer: OptimizerSettings, settings: LearnerSettings | None = None
    ) -> None:
        self.model = model
        self.settings = settings = settings or LearnerSettings(device=model.device)
        self.metrics = Metrics(settings.ranks)
        self.passes = Passes(settings, trains_adapter=hasattr(model, "peft_config"))
        self.router_loss_weight = _router_loss_weight(model, settings)
        self._optimizer = ScheduledOptimizer(model, optimizer, settings)
        self._value_head: torch.nn.Module | None = None
        model.config.use_cache = False  # the sampler asks for its own
        if settings.head == "tokens":
            attach_fused_head(model, settings.temperature)
        if settings.reads_images:
            prepare_to_train(model)
        if settings.activation_checkpointing:
            model.activation_checkpointing_enable(offload=settings.activation_offloading)

    def add_value_head(self, head: torch.nn.Module, learning_rate: float) -> None:
        """Trains `head` too. It turns the model's last hidden states into `Outputs.values`."""
        self._value_head = head
        self._optimizer.add_parameters(head, learning_rate)

    def forward_backward(
        self,
        batch: Batch,
        loss_function: LossFunction,
        *,
        mean_over: MeanOver,
        only_rows: list[int] | None = None,
        forward: Callable[[Batch], Outputs] | None = None,
    ) -> None:
        """Adds the gradient of the batch's mean loss, and adds the loss's metrics to `metrics`.

        A micro-batch is weighted by its share of the batch's tokens or sequences, so the gradient
        does not depend on how the batch is cut. If `only_rows` is given, the other rows are known
        to have a loss of 0: they count towards the mean, and do not run. `forward` runs each
        micro-batch in place of the learner's own.
        """
        self.model.train()
        items = count_items(batch, mean_over)
        if only_rows is not None:
            batch = take(batch, only_rows)
            skipped = 1 - count_items(batch, mean_over) / items
            self.metrics.add("loss", 0.0, skipped / self.settings.ranks.count)
        for micro_batch, counts in self.passes.micro_batches(batch):
            share = counts * count_items(micro_batch, mean_over) / items
            with self.passes.path.training(self.model):
                outputs = (forward or self.forward)(micro_batch)
                loss = loss_function(micro_batch, outputs)
                value, metrics = loss.value, loss.metrics
                if (aux_loss := outputs.tensors.get("aux_loss")) is not None:
                    value = value + self.router_loss_weight * aux_loss
                    metrics = metrics | {"aux_loss": aux_loss}
                self._optimizer.backward(share * value)
            if counts:
                self.metrics.add("loss", value, share)
                self.metrics.update(metrics)

    def optim_step(self, *, advance_schedule: bool = True) -> dict[str, float]:
        """Updates the weights, and returns `grad_norm` and `learning_rate`.

        A gradient that is not finite changes no weight. An algorithm that makes several updates in
        one step of the schedule advances it on the last one only.
        """
        return self._optimizer.step(advance_schedule=advance_schedule)

    def forward(self, micro_batch: Batch) -> Outputs:
        """Runs one micro-batch that is already on the device."""
        routed = bool(self.router_loss_weight) and torch.is_grad_enabled()
        return self.passes.forward(
            self.model, micro_batch, routed=routed, value_head=self._value_head
        )

    def predict(self, batch: Batch, *names: str) -> Outputs:
        """Returns the named outputs for a whole batch, without gradients or dropout."""
        self.model.eval()
        return self.passes.collect(batch, self.forward, names)

    def log_probs(self, batch: Batch) -> torch.Tensor:
        """Returns each trained token's log-probability, and 0 at the other positions."""
        return self.predict(batch, "log_probs").log_probs

    def sample(
        self, prompts: list[list[int]], seeds: list[Seed], sampling: Sampling, **options: Any
    ) -> list[Completion]:
        """Returns a completion for each prompt. `options` are the sampler's, such as `images`.

        A rank may pass prompts of its own, unless the model is sharded.
        """
        self.model.eval()
        settings = self.settings
        if settings.is_sharded:
            options["agree"] = settings.ranks.of_the_first
        with self.passes.autocast(), self.passes.path.sampling(self.model):
            return sample(
                self.model, prompts, seeds, sampling, settings.micro_batch_tokens, **options
            )

    def save(self, folder: Path, write_weights: WriteWeights | None = None) -> None:
        """Writes the weights, the optimizer's state and the state of the random generators.

        The weights are written by the model's `save_pretrained`, unless `write_weights` is given.
        """
        folder.mkdir(parents=True, exist_ok=True)
        ranks = self.settings.ranks
        gathered = gather_weights(self.model, ranks) if self._optimizer.has_shards else None
        if ranks.is_first:
            if write_weights:
                write_weights(folder, gathered)
            else:
                self.model.save_pretrained(folder, state_dict=gathered)
            torch.save(_random_state(self.settings.device), folder / _RANDOM_STATE)
        self._optimizer.save(folder)

    def load(self, folder: Path) -> None:
        """Restores what `save` wrote beside the weights.

        The learner's model must have been loaded from the same folder. Weights are not copied in
        here, because a quantised or sharded model takes its form as it is loaded.
        """
        self._optimizer.load(folder)
        with safe_globals():  # NumPy's state holds an array
            state = torch.load(folder / _RANDOM_STATE, weights_only=True)
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self.settings.device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda"])


def _router_loss_weight(model: Any, settings: LearnerSettings) -> float:
    """Returns the weight that the config of a mixture of experts gives its load-balancing loss."""
    config = model.config.get_text_config()
    is_wanted = settings.router_loss and settings.head == "tokens"
    if not (is_wanted and hasattr(config, "output_router_logits")):
        return 0.0
    return getattr(config, "router_aux_loss_coef", 0.0)


def _random_state(device: torch.device) -> dict[str, Any]:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
    }
    return state | {"cuda": torch.cuda.get_rng_state()} if device.type == "cuda" else state
