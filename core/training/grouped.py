"""What GRPO and RLOO share: TRL's trainers, set up to take answers that are already graded."""

from typing import Any

from core.engine.batches import Batch, take
from core.spec.reinforcement import Online
from core.training.arguments import training_arguments
from core.training.online import OnlineTrainer
from core.workspace.job import Job


class GroupTrainer(OnlineTrainer):
    def __init__(self, job: Job, model: Any, examples: Any, config: Any, **settings: Any) -> None:
        online = job.spec.algorithm
        assert isinstance(online, Online)
        args = config(
            **training_arguments(job) | {"per_device_train_batch_size": online.group_size},
            num_generations=online.group_size,
            max_completion_length=online.max_new_tokens,
            temperature=online.temperature,
            epsilon=online.clip,
            beta=0.0,  # above 0, TRL would make a reference of its own
            **settings,
        )
        # TRL counts answers, and the Trainer's loader here counts prompts.
        args.per_device_train_batch_size = job.spec.training.batch_size
        super().__init__(job, model, examples, args, reward_funcs=_graded_already)
        self.beta = online.beta

    def without_idle_rows(self, batch: Batch) -> Batch:
        """With no KL and no router's loss, an answer teaches only through its advantage."""
        if self.beta or self.aux_loss_enabled or not self.passes.path.is_fast:
            return batch
        # One row stays in any case: without a gradient, the optimizer would skip its step.
        return take(batch, batch["advantages"].nonzero()[:, 0].tolist() or [0])


def _graded_already(**_: Any) -> list[float]:
    raise AssertionError("TRL needs a reward function, and is never asked to sample or grade.")
