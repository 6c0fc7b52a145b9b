"""A classifier: a head with one output for each label.

    loss = mean over rows of weight of its label * cross-entropy(logits, its label)

With balanced weights, a label's weight is the number of rows / (labels * rows with that label).
A decoder's logits are read at its last token. An encoder's are pooled as its own classifier pools.
"""

import json
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from core.algorithms.base import Algorithm, score_once
from core.algorithms.measures import HeldOut, Measures, ScoreBatch, SequenceScores, label_scores
from core.engine.batches import Batch, Examples
from core.learner import Loss, Outputs
from core.models.labels import label_ids, label_names
from core.models.probe import Probe
from core.spec.classification import Classify

PROBED_TEXTS = 8
UNKNOWN = -1  # the label of a held-out row that the head has no output for


def classify_loss(settings: Classify, batch: Batch, outputs: Outputs) -> Loss:
    """The batch has each row's `label`, and that label's `weight`."""
    logits, labels = outputs.scores, batch["label"]
    smoothing = settings.label_smoothing
    losses = cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    return Loss((batch["weight"] * losses).mean(), {"accuracy": logits.argmax(dim=1) == labels})


class ClassifyAlgorithm(Algorithm[Classify]):
    loss = staticmethod(classify_loss)

    def collate(self, examples: Examples) -> Batch:
        labels = torch.tensor([self._ids.get(_label_of(each), UNKNOWN) for each in examples])
        return super().collate(examples) | {"label": labels, "weight": self._weights[labels]}

    def probe(self, examples: Any) -> Probe:
        """Takes whole texts from all over the file, which may be sorted by label."""
        rows = np.unique(np.linspace(0, len(examples) - 1, PROBED_TEXTS).astype(int))
        texts = (examples[row]["input_ids"][0] for row in rows.tolist())
        return Probe([(ids, [len(ids) // 2]) for ids in texts])

    def score_sequences(self, batch: Batch, score_batch: ScoreBatch) -> SequenceScores:
        """Names each chosen label, since a baseline may have its labels in another order."""
        scores = score_once(batch, score_batch)
        chosen, labels = scores.hits.astype(int), batch["label"].numpy()
        # No training could help with an unknown label, so its loss is that of an even guess.
        values = np.where(labels == UNKNOWN, -math.log(len(self._names)), scores.values)
        names = np.array(self._names, dtype=object)[chosen]
        return replace(scores, values=values, hits=chosen == labels, labels=names)

    def measure(self, held_out: HeldOut) -> Measures:
        """Leaves out the weights and the smoothing, so that jobs can be compared."""
        scores = held_out.scores
        assert scores and scores.labels is not None
        given = [_label_of(example) for example in held_out.examples]
        wanted = [self._names[self._ids[name]] if name in self._ids else name for name in given]
        chosen = scores.labels.tolist()
        means = {"accuracy": scores.hits.astype(float), "macro_f1": _f1_parts(wanted, chosen)}
        return Measures(-scores.values, means=means, labels=(wanted, chosen))

    def score_with_learner(self, batch: Batch) -> tuple[np.ndarray, ...]:
        def forward(micro_batch: Batch) -> Outputs:
            values = label_scores(self.learner.forward(micro_batch).scores, micro_batch["label"])
            return Outputs(dict(zip(("log_probs", "chosen"), values, strict=True)))

        self.learner.model.eval()
        found = self.learner.passes.collect(batch, forward, ("log_probs", "chosen"))
        return tuple(values.double().numpy() for values in found.tensors.values())

    @cached_property
    def _names(self) -> list[str]:
        return label_names(self.job.plan.start)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return label_ids(self._names)

    @cached_property
    def _weights(self) -> torch.Tensor:
        if self.settings.class_weights == "none":
            return torch.ones(len(self._names))
        rows = torch.tensor([each.train for each in self.job.plan.labels if each.id is not None])
        return rows.sum() / (rows.count_nonzero() * rows).clamp(min=1)


def _label_of(example: dict[str, Any]) -> str:
    return json.loads(example["about"])["label"]


def _f1_parts(wanted: list[str], chosen: list[str]) -> np.ndarray:
    """Returns a value for each example, whose mean is the mean F1 of the examples' labels.

    A label's F1 is 2 * its right examples / (those that have it + those that were given it).
    """
    numbers = np.unique_inverse(np.array([*wanted, *chosen], dtype=object)).inverse_indices
    truth, given = np.split(numbers, 2)
    return 2 * (truth == given) / np.bincount(numbers)[truth] * len(truth) / len(set(wanted))


ALGORITHM = ClassifyAlgorithm
