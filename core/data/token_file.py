"""The file that carries a plan's tokens to its job, so that what was previewed is what trains."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from core.data.split import HELD_OUT
from core.data.tokens import Sequence
from core.spec.data_summary import Source

if TYPE_CHECKING:
    from datasets import Dataset

_IMAGE_SPAN = pa.struct({"key": pa.string(), "start": pa.int32(), "end": pa.int32()})
_SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.list_(pa.int32())),
        "trained": pa.list_(pa.list_(pa.bool_())),
        "about": pa.string(),  # JSON, so that no row takes on another's keys or types
        "images": pa.list_(pa.list_(_IMAGE_SPAN)),
    }
)
_TOKENS, _REPEATS = "tokens.arrow", "repeats.npy"


class TokenWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer = pa.ipc.new_stream(str(folder / _TOKENS), _SCHEMA)

    def write(self, examples: list[list[Sequence]]) -> None:
        ids = [[sequence.ids for sequence in example] for example in examples]
        trained = [[sequence.trained for sequence in example] for example in examples]
        about = [json.dumps(example[0].about, default=str) for example in examples]
        images = [[sequence.images for sequence in example] for example in examples]
        self._writer.write_batch(pa.record_batch([ids, trained, about, images], schema=_SCHEMA))

    def finish(self, held_out: np.ndarray, repeats: np.ndarray | None = None) -> None:
        """Stores the split. Without `repeats`, an epoch has each training example once."""
        self._writer.close()
        np.save(self._folder / HELD_OUT, held_out)
        if repeats is not None:
            np.save(self._folder / _REPEATS, repeats)


def read_tokens(folder: Path) -> dict[Source, "Dataset"]:
    """Returns the training and held-out examples, memory-mapped.

    Each has `input_ids`, `trained` and `images`, with one list for each of its sequences. The files
    of earlier releases lack `images`.
    """
    from datasets import Dataset

    examples = Dataset.from_file(str(folder / _TOKENS))
    held_out = np.load(folder / HELD_OUT)
    repeats = np.load(folder / _REPEATS) if (folder / _REPEATS).is_file() else ~held_out
    return {
        "train": examples.select(np.arange(len(repeats)).repeat(repeats), keep_in_memory=True),
        "eval": examples.select(np.flatnonzero(held_out), keep_in_memory=True),
    }
