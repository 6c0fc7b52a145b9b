"""A frozen teacher, which runs on each micro-batch just before the learner's own model."""

from typing import Any

import torch

from core.engine.batches import Batch, collate
from core.engine.divergence import Divergence, States
from core.engine.fused_head import attach_fused_head, in_place_of_head
from core.engine.head import Head
from core.errors import unsupported
from core.learner.learner import Learner
from core.learner.losses import Outputs


class Teacher:
    """Both models take the same path, so their heads get the same positions in the same order."""

    def __init__(self, learner: Learner, model: Any) -> None:
        self._learner, self._model = learner, model.eval().requires_grad_(False)
        attach_fused_head(model, temperature=1.0)

    def compare(self, micro_batch: Batch, divergence: Divergence) -> Outputs:
        """Runs both models, and returns the student's `log_probs`, and for each trained token its
        `divergence` from the teacher and their `agreement` on the likeliest token."""
        taught = self._states(micro_batch)

        def compared(hidden: torch.Tensor, head: Head, targets: torch.Tensor) -> Any:
            return divergence.of_states(States(hidden, head), taught, targets)

        with in_place_of_head(compared):
            found = self._learner.forward(micro_batch)
        names = {"log_probs": "log_probs", "divergence": "entropy", "agreement": "is_top1"}
        return Outputs({name: found.tensors[place] for name, place in names.items()})

    @torch.no_grad()
    def log_probs(self, micro_batch: Batch) -> torch.Tensor:
        """Returns the teacher's own log-probability of each trained token."""
        return self._learner.passes.forward(self._model, micro_batch).log_probs

    @torch.no_grad()
    def check_head(self, ids: list[int]) -> None:
        """Refuses a teacher whose own forward pass does more to its logits than is done here."""
        passes = self._learner.passes
        example = {"input_ids": [ids], "trained": [[at > 0 for at in range(len(ids))]]}
        batch = passes.to_device(collate([example], pad_id=0))  # one row: no padding
        found = self._states(batch).logits(slice(None))
        with passes.autocast():
            own = self._model(input_ids=batch["input_ids"], use_cache=False).logits[0, :-1]
        gap = Divergence().of_logits(found, own.float(), batch["input_ids"][0, 1:])[1].mean()
        if not gap < 0.05:
            raise unsupported(
                "algorithm.teacher",
                f"The teacher's output is NaN, or {gap:.3g} nats from what its output layer alone "
                "gives, so it would teach wrongly. Choose another teacher, or another dtype.",
            )

    @torch.no_grad()
    def _states(self, micro_batch: Batch) -> States:
        kept = []

        def keep(hidden: torch.Tensor, head: Head, targets: torch.Tensor) -> Any:
            kept.append(States(hidden, head))
            return hidden.new_zeros(3, len(hidden), dtype=torch.float32).unbind()

        with in_place_of_head(keep):
            self._learner.passes.forward(self._model, micro_batch)
        [states] = kept
        return states
