"""Has a classifier label every row, in file order, and alike whether or not the job was stopped."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from core.data.planned_rows import read_planned_rows
from core.engine.batches import collate, split
from core.errors import TuneryError
from core.models.labels import label_names
from core.prediction.journal import Outcome
from core.workspace.job import Job

# Rounding depends on a row's neighbours, so the rows always run in the same blocks.
BLOCK_ROWS = 512
PROBABILITY = "probability"  # the score that holds the chosen label's probability


def label_rows(model: Any, job: Job, first: int) -> Iterator[tuple[list[Outcome], int]]:
    """Yields the outcomes of the rows from index `first` on, a block at a time, with its tokens."""
    names, skipped = label_names(job.plan.start), first % BLOCK_ROWS
    rows = read_planned_rows(job.task.prepared, first - skipped)
    while block := list(islice(rows, BLOCK_ROWS)):
        texts = [row.prompt_ids for row in block if row.prompt_ids]
        chosen = zip(*_likeliest(model, job, texts), strict=True) if texts else iter(())
        outcomes = [Outcome() for _ in block]
        for at in (at for at, row in enumerate(block) if row.prompt_ids):
            probability, label = next(chosen)
            outcomes[at] = Outcome(names[label], finished=True, scores={PROBABILITY: probability})
        yield outcomes[skipped:], sum(map(len, texts))
        skipped = 0


def _likeliest(model: Any, job: Job, texts: list[list[int]]) -> tuple[list[float], list[int]]:
    """Returns the probability and the number of each text's likeliest label."""
    examples = [{"input_ids": [ids], "trained": [[False] * len(ids)]} for ids in texts]
    batch = collate(examples, job.tokenizer.pad_token_id)
    probabilities, labels = torch.zeros(len(texts)), torch.zeros(len(texts), dtype=torch.long)
    for part in split(batch, job.spec.training.micro_batch_tokens or 1):
        inputs = {name: part[name].to(model.device) for name in ("input_ids", "attention_mask")}
        best = model(**inputs).logits.float().softmax(dim=1).cpu().max(dim=1)
        probabilities[part["example"]], labels[part["example"]] = best.values, best.indices
    if probabilities.isnan().any():
        raise TuneryError(
            f"The output of {job.spec.model} is NaN: its weights are damaged, or too large for "
            "float16. Use an earlier checkpoint, or another dtype.",
            code="model_damaged",
            param="model",
        )
    return probabilities.tolist(), labels.tolist()
