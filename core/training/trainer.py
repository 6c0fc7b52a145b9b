"""What every algorithm's trainer shares: the step, its micro-batches, and held-out measures."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device

from core.engine.batches import Batch, Examples, at_own_position, collate, trained_mask
from core.engine.choice import choose_path
from core.engine.fused_head import OwnBatches, fall_back_if_triton_fails, left_as_it_was
from core.engine.paths import StockPath, ValueHead
from core.engine.sharding import local
from core.engine.spreading import connect_cards, on_card_of_head
from core.errors import unsupported
from core.models.probe import Probe
from core.protocol.tasks import Reporter, Rollout
from core.spec.objective import Objective
from core.training.passes import Passes
from core.training.reference import Reference
from core.training.saving import SavingTrainer
from core.training.tallies import Tallies
from core.workspace.job import Job

HELD_OUT_ROWS_AT_ONCE = 256
Measures = dict[str, torch.Tensor]


class ManagedTrainer(OwnBatches, SavingTrainer):
    """Mixed in before a TRL trainer, whose `compute_loss` turns the model's outputs into a loss.

    The Trainer hands it a whole step's examples. A subclass says what updates they make, what the
    loss is a mean over, and how an example is judged.
    """

    reference: Reference
    report: Reporter
    aux_loss_enabled = False
    value_of_states: ValueHead | None = None

    def __init__(self, job: Job, model: Any, examples: Any, args: Any, **more: Any) -> None:
        self.job, self.tallies = job, Tallies()
        self.step_tokens, self.samples = 0, list[Rollout]()
        if job.spec.resources.strategy == "layers":
            connect_cards(model)
        with left_as_it_was(model):
            super().__init__(
                model=model,
                args=args,
                train_dataset=examples,
                processing_class=job.tokenizer,
                **more,
            )
        # Given a tokenizer, the Trainer copies its pad id into the config as it starts.
        self.processing_class = None
        self.data_collator = lambda examples: {"examples": examples}
        assert isinstance(job.spec.algorithm, Objective)
        self.passes = Passes(job, self.args.device, job.spec.algorithm.rows_together)

    def updates(self, examples: Examples) -> Iterator[Batch]:
        """A batch for each optimizer update, with all that its loss needs from other rows."""
        yield self.collate(examples)

    def count_items(self, batch: Batch) -> torch.Tensor:
        """How many things the batch's loss is a mean over."""
        return torch.tensor(len(batch["input_ids"]))

    def without_idle_rows(self, batch: Batch) -> Batch:
        """Rows whose loss and gradient are known to be 0 need not run."""
        return batch

    def mean_loss(self, batch: Batch, outputs: Any) -> torch.Tensor:
        raise NotImplementedError

    def judge(self, examples: Examples) -> Measures:
        """For each example, its `loss` (a sum over its `items`, if given) and other measures."""
        raise NotImplementedError

    def check_progress(self, *, is_last: bool) -> None:
        """Raise if the steps so far cannot have taught anything."""

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        # Seeding by step makes dropout the same after a resume, whatever ran in between.
        seeds = np.random.SeedSequence([self.args.seed, self.state.global_step])
        torch.manual_seed(int(seeds.generate_state(self.job.ranks.count)[self.job.ranks.rank]))
        self.step_tokens = 0
        for number, batch in enumerate(self.updates(inputs["examples"])):
            if number:  # the Trainer makes the last update itself
                self.accelerator.clip_grad_norm_(
                    model.parameters(), self.args.max_grad_norm or 1e30
                )
                self.drop_bad_gradient()
                self.optimizer.step()
            self.optimizer.zero_grad()
            self._accumulate(batch)
        return torch.zeros((), device=self.args.device)  # the Monitor reports the tallies

    def _accumulate(self, batch: Batch) -> None:
        self.model.train()
        self.step_tokens += int(batch["attention_mask"].sum())
        if self.accelerator.scaler:  # it starts at its first use, and this rank may get no rows
            self.accelerator.scaler.scale(torch.zeros((), device=self.args.device))
        items = float(self.count_items(batch))
        teaching = self.without_idle_rows(batch)
        if idle := items - float(self.count_items(teaching)):
            self.tallies.add("loss", 0.0, idle / items / self.job.ranks.count)
        for micro_batch, counts in self.passes.over(teaching):
            self.tallies.is_on = counts
            share = counts * float(self.count_items(micro_batch)) / items
            with self.passes.path.training(self.model):
                loss = self.mean_loss(micro_batch, self.forward(micro_batch))
                self.accelerator.backward(share * loss)
            self.tallies.add("loss", loss, share)
        self.tallies.is_on = True
        self.job.ranks.sum_gradients(self._optimized())

    def drop_bad_gradient(self) -> None:
        """One bad batch must not poison the weights. In float16 the loss scaler sees to that."""
        gradients = [local(p.grad) for p in self._optimized() if p.grad is not None]
        is_finite = torch.nn.utils.get_total_norm(gradients).isfinite()
        if not self.args.fp16 and self.job.ranks.any(not is_finite):
            self.optimizer.zero_grad()

    def _optimized(self) -> list[torch.nn.Parameter]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def collate(self, examples: Examples) -> Batch:
        return collate(examples, self.job.tokenizer.pad_token_id)

    def forward(self, batch: Batch, model: Any = None) -> Any:
        """`model` is given for the reference."""
        policy = self.model if model is None else model
        with self.accelerator.autocast(), on_card_of_head(policy):
            outputs = self.passes.path.predict(
                policy,
                batch,
                routed=self.aux_loss_enabled and torch.is_grad_enabled(),
                value_head=self.value_of_states if model is None else None,
            )
        return send_to_device(outputs, self.args.device)  # the head may be on another card

    def choose_path(self, ids: list[int]) -> None:
        def run(path: StockPath, examples: Examples) -> torch.Tensor:
            self.passes.path = path
            outputs = self.forward(send_to_device(self.collate(examples), self.args.device))
            return outputs.log_probs if "log_probs" in outputs else outputs.logits

        job = self.job
        if job.plan.start.head == "tokens":
            fall_back_if_triton_fails(self.args.device, self.report)
        # A reward model takes a last pad token for padding.
        ids = [token for token in ids if token != job.tokenizer.pad_token_id] or ids
        self.passes.path = choose_path(job.plan, self.model, ids, run, self.report, job.ranks.any)

    def trl_loss(self, inputs: dict[str, Any], outputs: Any) -> torch.Tensor:
        """TRL would run the model on the inputs; that has been done."""
        loss = self.compute_loss(lambda **_: outputs, inputs)
        if self.aux_loss_enabled:
            self.tallies.add("aux_loss", outputs.aux_loss)
        return loss

    def log_probs(self, batch: Batch, model: Any = None) -> torch.Tensor:
        """Of each trained token, without gradients; 0 elsewhere."""
        return self.passes.measure(
            batch, lambda some: [at_own_position(self.forward(some, model).log_probs)]
        )[0]

    def reference_log_probs(self, batch: Batch) -> torch.Tensor:
        with self.reference.policy() as model:
            return self.log_probs(batch, model)

    def tally_tokens(self, name: str, batch: Batch, predicted: torch.Tensor) -> None:
        self.tallies.add(name, predicted[trained_mask(batch)[:, 1:]])

    def held_out(self, examples: Any) -> Measures:
        self.model.eval()
        starts = range(0, len(examples), HELD_OUT_ROWS_AT_ONCE)
        ranges = (range(at, min(at + HELD_OUT_ROWS_AT_ONCE, len(examples))) for at in starts)
        parts = [self.judge(list(examples.select(rows))) for rows in ranges]
        return {name: torch.cat([part[name] for part in parts]).double() for name in parts[0]}

    def check_against(self, probe: Probe, log_probs: torch.Tensor) -> None:
        """TRL applies the output head itself, and misses a step that a model adds before it."""
        ids, positions = probe.sequences[0]
        temperature = getattr(self.job.spec.algorithm, "temperature", 1.0)
        tempered = (log_probs[: len(positions)] / temperature).log_softmax(dim=-1)
        plain = -tempered[range(len(positions)), [ids[at + 1] for at in positions]].mean()
        trained = [at - 1 in positions for at in range(len(ids))]
        batch = self.collate([{"input_ids": [ids], "trained": [trained]}])
        with torch.no_grad():
            outputs = self.forward({name: t.to(self.args.device) for name, t in batch.items()})
        fused = -outputs.log_probs.sum().cpu() / len(positions)
        if (fused - plain).abs() > 0.05 * (1 + plain):
            raise unsupported(
                "model",
                f"TRL's loss ({fused:.3f}) differs from that of the model's own output "
                f"({plain:.3f}), so this architecture would train wrongly. Choose another model.",
            )
