"""A probe that is made without a job's token file, for a job that exports another job's model."""

from datasets import Dataset

from core.data.tokens import tokenize
from core.models.config import load_config
from core.models.probe import Probe
from core.workspace.job import Job


def text_probe(job: Job) -> Probe:
    """Returns a probe of the first rows that the model was trained on, without their images.

    A fine-tune shows most on such rows. For a model that was made elsewhere it is a general text.
    """
    config, examples = load_config(job.plan.start.base, {}), []
    placeholder = getattr(config, "image_token_id", None)
    for row in job.plan.training_sample.rows:
        pieces = tokenize(job.tokenizer, [span.text for span in row.spans])
        tokens = [
            (token, span.trained)
            for span, ids in zip(row.spans, pieces, strict=True)
            for token in ids
            if token != placeholder
        ]
        if len(tokens) > 1:
            ids, trained = zip(*tokens, strict=True)
            examples.append({"input_ids": [ids], "trained": [[False, *trained[1:]]]})
    if not examples:
        return Probe.from_general_text(job.tokenizer, job.spec.training.max_length)
    return Probe.from_examples(Dataset.from_list(examples))
