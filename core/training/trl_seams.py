"""The private parts of TRL that Tunery leans on. `tests/training/test_seams.py` watches them."""

from trl.trainer import utils

from core.planning.memory import CALIBRATIONS


def tune_output_head(device: str) -> None:
    """Score trained positions only, as TRL does on a GPU, in tiles of the size that was planned."""
    utils._use_triton = lambda _: True  # here it only picks the positions; the kernel has its own
    utils._CHUNKED_LOGPROB_CHUNK_SIZE = CALIBRATIONS[device].tile_vocabulary
