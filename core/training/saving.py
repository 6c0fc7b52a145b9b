"""What goes into a checkpoint, and comes out of it again, on one rank or several."""

from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from core.engine.sharding import gather_weights, save_own_shards
from core.models.lora import has_frozen_embedding_copy
from core.workspace.job import Job

ALGORITHM_STATE = "algorithm.pt"


class SavingTrainer(Trainer):
    job: Job

    def algorithm_state(self) -> dict[str, Any]:
        """What an algorithm keeps from step to step, besides the weights and the optimizer."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what `algorithm_state` gave."""

    def resume(self, checkpoint: Path) -> None:
        if (checkpoint / ALGORITHM_STATE).is_file():
            self.restore(torch.load(checkpoint / ALGORITHM_STATE, "cpu", weights_only=True))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        assert output_dir is not None
        job, folder, step = self.job, Path(output_dir), self.state.global_step
        weights = None
        if self._has_shards:
            folder.mkdir(parents=True, exist_ok=True)
            if not job.ranks.is_first:
                torch.save(self.optimizer.state_dict(), folder / self._own_optimizer_file)
            weights = gather_weights(self.model, job.ranks)
        if not job.ranks.is_first:
            return
        if job.spec.lora is None:
            job.save_whole(self.model, folder, step, weights)
        else:
            continued = job.plan.start.adapter_use == "train"
            with_embeddings = continued and has_frozen_embedding_copy(job.start_adapter())
            job.save_adapter(self.model, folder, step, with_embeddings=with_embeddings)
        if state := self.algorithm_state():
            torch.save(state, folder / ALGORITHM_STATE)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._has_shards:
            save_own_shards(optimizer)
        return optimizer

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write its own at every checkpoint."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.job.ranks.is_first:
            super()._save_checkpoint(model, trial)
        else:
            self.save_model(f"{self.args.output_dir}/checkpoint-{self.state.global_step}")

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """The model was made from the checkpoint, by a loader that checks every tensor."""

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if not self._has_shards or self.job.ranks.is_first:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        files = {self._own_optimizer_file: self.optimizer, "scheduler.pt": self.lr_scheduler}
        for name, owner in files.items():
            owner.load_state_dict(torch.load(Path(checkpoint) / name, "cpu", weights_only=True))

    @property
    def _has_shards(self) -> bool:
        """Whether what trains is itself divided among the ranks."""
        return self.job.is_sharded and self.job.spec.lora is None

    @property
    def _own_optimizer_file(self) -> str:
        return f"optimizer-{self.job.ranks.rank}.pt"
