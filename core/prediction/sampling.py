"""Writes a completion for each row, in file order, and alike whether or not the job was stopped.

A row has its own random numbers, but the rounding of a forward pass depends on the rows beside it.
So the sampler starts afresh at fixed rows, and an attempt that resumes goes back to the last such
row. It then runs the very batches that an uninterrupted job would have run.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from core.data.planned_rows import PlannedRow, read_planned_rows
from core.engine.diffusion import stream_unmasked
from core.engine.images import placed
from core.engine.sampler import (
    HELD_OUT_DRAWS,
    Completion,
    SampleRequest,
    SamplerLimits,
    Sampling,
    Seed,
    as_finished,
)
from core.errors import TuneryError
from core.protocol.tasks import Reporter
from core.workspace.completions import sampler_notices, sampling_of
from core.workspace.job import Job

# The sampler starts afresh after this many times the rows that it writes at once. More would fill
# its slots better, and make a resumed job repeat more.
ROUNDS_PER_BLOCK = 16
Numbered = Iterator[tuple[int, PlannedRow]]
Answered = tuple[int, PlannedRow, Completion | None]  # A row with an error has no completion.


def sampling_for(job: Job) -> Sampling:
    own = job.spec.prediction
    assert own
    return replace(sampling_of(job), top_p=own.top_p, top_k=own.top_k, stop_texts=own.stop)


def answer_rows(model: Any, job: Job, first: int, report: Reporter) -> Iterator[Answered]:
    """Yields each row from the one at index `first` on, with its index and its completion."""
    at_once = job.plan.sampled_at_once or 1
    block = at_once if job.plan.diffusion else at_once * ROUNDS_PER_BLOCK
    start = first - first % block
    rows = enumerate(read_planned_rows(job.task.prepared, start), start)
    for head in rows:
        some = chain([head], islice(rows, block - 1))
        if job.plan.diffusion:
            answered = _unmasked(model, job, some)
        else:
            answered = _sampled(model, job, some, report)
        yield from (each for each in answered if each[0] >= first)


def _seed(job: Job, index: int) -> Seed:
    return job.spec.training.seed, HELD_OUT_DRAWS, index


def _sampled(model: Any, job: Job, rows: Numbered, report: Reporter) -> Iterator[Answered]:
    """Streams the rows through the sampler. A row that ends early waits for those before it."""
    plan, training = job.plan, job.spec.training
    waiting: deque[tuple[int, PlannedRow]] = deque()
    indexes: list[int] = []  # of the rows, by the number of their request
    finished: dict[int, Completion] = {}
    read_image = job.images.inputs if job.images else None

    def requests() -> Iterator[SampleRequest]:
        for index, row in rows:
            waiting.append((index, row))
            if row.prompt_ids:
                indexes.append(index)
                room = training.max_length - len(row.prompt_ids)
                images = placed([dict(span) for span in row.images], read_image)
                yield SampleRequest(row.prompt_ids, _seed(job, index), room, images)

    def ready() -> Iterator[Answered]:
        while waiting and (waiting[0][1].error or waiting[0][0] in finished):
            index, row = waiting.popleft()
            yield index, row, finished.pop(index, None)

    limits = SamplerLimits(
        plan.sampled_at_once or 1, plan.lengths.max, training.micro_batch_tokens or 1
    )
    sampling, notify = sampling_for(job), sampler_notices(report)
    for number, completion in as_finished(model, requests(), sampling, limits, notify=notify):
        _check_finite(completion, job)
        finished[indexes[number]] = completion
        yield from ready()
    yield from ready()


def _unmasked(model: Any, job: Job, rows: Numbered) -> Iterator[Answered]:
    """Has a diffusion model answer the rows in one batch."""
    assert job.plan.diffusion
    batch = list(rows)
    prompts = {index: row.prompt_ids for index, row in batch if row.prompt_ids}
    finished: dict[int, Completion] = {}
    if prompts:
        seeds = [_seed(job, index) for index in prompts]
        *_, completions = stream_unmasked(
            model, list(prompts.values()), seeds, sampling_for(job), job.plan.diffusion
        )
        finished = dict(zip(prompts, completions, strict=True))
    return ((index, row, finished.get(index)) for index, row in batch)


def _check_finite(completion: Completion, job: Job) -> None:
    if any(map(math.isnan, completion.log_probs)):
        raise TuneryError(
            f"The output of {job.spec.model} is NaN: its weights are damaged, or too large for "
            "float16. Use an earlier checkpoint, or another dtype.",
            code="model_damaged",
            param="model",
        )
