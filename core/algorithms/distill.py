"""Knowledge distillation (Hinton et al., 2015; Agarwal et al., 2024).

    loss = sum over trained tokens of (divergence from the teacher - sft_weight * log p(token))
           / number of trained tokens

The tokens are the rows' own completions, or ones that the student samples at each step. No gradient
flows through that sampling. `core.engine.divergence` defines the divergence.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from core.algorithms.base import Algorithm, in_chunks, row_sums
from core.algorithms.measures import HeldOut, Measures
from core.engine.batches import Batch, Examples, trained_mask
from core.engine.divergence import Divergence
from core.engine.sampler import TRAINING_DRAWS, Completion, Sampling, Seed
from core.learner import Learner, Loss, Outputs, ReferencePolicy
from core.learner.teacher import Teacher
from core.protocol.tasks import Reporter
from core.spec.distillation import Distill
from core.workspace.completions import held_out_seeds, sampler_notices
from core.workspace.teacher import load_teacher, student_sampling, with_completions

CHECKED_TEXT = "The cat sat on the mat."


def distill_loss(settings: Distill, batch: Batch, outputs: Outputs) -> Loss:
    trained = trained_mask(batch)
    divergence, sft = outputs.tensors["divergence"][trained], -outputs.log_probs[trained]
    metrics = {"agreement": outputs.tensors["agreement"][trained]}
    if settings.sft_weight:
        metrics |= {"divergence": divergence, "sft_loss": sft}
        divergence = divergence + settings.sft_weight * sft
    return Loss(divergence.sum() / trained.sum().clamp(min=1), metrics)


class DistillAlgorithm(Algorithm[Distill]):
    mean_over = "tokens"
    router_loss = False
    teacher: Teacher
    loss = staticmethod(distill_loss)

    def begin(self, learner: Learner, reference: ReferencePolicy | None, report: Reporter) -> None:
        super().begin(learner, reference, report)
        self._notify = sampler_notices(report)
        self.teacher = Teacher(learner, load_teacher(self.job))
        self.teacher.check_head(self.job.tokenizer(CHECKED_TEXT)["input_ids"])

    def batches(self, examples: Examples, step: int) -> Iterator[Batch]:
        if self.settings.sampled_tokens:
            seed = self.job.spec.training.seed
            seeds: list[Seed] = [(seed, TRAINING_DRAWS, step, n) for n in range(len(examples))]
            sampling = student_sampling(self.job, self.settings.temperature)
            completions = self._sample(examples, seeds, sampling)
            metrics = self.learner.metrics
            for completion in completions:
                metrics.add("completion_tokens", len(completion.ids))
                metrics.add("finished_share", completion.finished)
            examples = with_completions(self.job, examples, completions)
        yield self.collate(examples)

    def forward_backward(self, batch: Batch) -> None:
        divergence = Divergence(self.settings.resolved_beta, self.settings.temperature)
        self.learner.forward_backward(
            batch,
            lambda micro_batch, outputs: self.loss(self.settings, micro_batch, outputs),
            mean_over=self.mean_over,
            forward=partial(self.teacher.compare, divergence=divergence),
        )

    def observe_held_out(self, examples: Any) -> HeldOut:
        """Prompts get completions first, from the same random numbers every time."""
        if self.settings.sampled_tokens:
            prompts, examples = examples, []
            for _, some in in_chunks(prompts):
                seeds = held_out_seeds(self.job, some)
                completions = self._sample(some, seeds, student_sampling(self.job))
                examples += with_completions(self.job, some, completions)
        return super().observe_held_out(examples)

    def score_with_learner(self, batch: Batch) -> tuple[np.ndarray, ...]:
        self.learner.model.eval()
        forward = partial(self.teacher.compare, divergence=Divergence())
        found = self.learner.passes.collect(
            batch, forward, ("log_probs", "agreement", "divergence")
        )
        return tuple(map(row_sums, found.tensors.values()))

    def measure(self, held_out: HeldOut) -> Measures:
        """Gives each example's mean forward KL at a temperature of 1, so jobs can be compared."""
        scores = held_out.scores
        assert scores and scores.divergence is not None
        tokens = scores.per_example(scores.tokens)
        is_from_data = np.full(len(scores.values), not self.settings.sampled_tokens)
        return Measures(
            loss=scores.per_example(scores.divergence) / tokens,
            means={"agreement": scores.per_example(scores.hits) / tokens},
            desired_sequences=is_from_data,
        )

    def _sample(self, prompts: Examples, seeds: list[Seed], sampling: Sampling) -> list[Completion]:
        """Each rank samples its share, except that the ranks of a sharded model all sample all."""
        job, rows = self.job, list(range(len(prompts)))
        own = rows if job.is_sharded else job.ranks.share(rows)
        completions = self.learner.sample(
            [prompts[row]["input_ids"][0] for row in own],
            [seeds[row] for row in own],
            sampling,
            at_once=job.plan.sampled_at_once,
            notify=self._notify,
        )
        return completions if job.is_sharded else job.ranks.gather(completions)


ALGORITHM = DistillAlgorithm
