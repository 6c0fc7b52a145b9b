"""TRL's fused output head, which gives log-probabilities without holding all the logits.

This is the only file that imports TRL. It uses some private names, and
`tests/core/engine/test_seams.py` fails if one of them moves.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import TrainableTokensWrapper
from trl.kernels import ChunkedLogProbFunction, chunked_logprob
from trl.trainer import utils
from trl.trainer.utils import FusedCausalLMOutput as FusedCausalLMOutput

from core.engine.head import Head, score_targets
from core.errors import unsupported
from core.models.heads import unwrapped
from core.protocol.tasks import Note, Reporter

# Takes the trained positions' hidden states, the head and their targets. Returns three values for
# each position, which the paths give as its `log_probs`, `entropy` and `is_top1`.
HeadFunction = Callable[[torch.Tensor, Head, torch.Tensor], tuple[torch.Tensor, ...]]


def attach_fused_head(model: Any, temperature: float) -> None:
    """Lets the model be called with `fused_lm_head=True`, as the paths in `paths.py` do."""
    head = model.get_output_embeddings()
    if isinstance(head, BaseTunerLayer):  # the fused head reads the weight, and skips an adapter
        raise unsupported(
            "lora.targets", "An adapter on the output head would not train. Leave the head out."
        )
    if isinstance(head, TrainableTokensWrapper):  # it does not pass on the bias, which TRL reads
        vars(head)["bias"] = head.original_module.bias
    outputs = ("log_probs", "entropy", "is_top1")
    utils.add_fused_lm_head(unwrapped(model), temperature, outputs=outputs)


def tune_output_head(tile_vocabulary: int) -> None:
    """Makes the head score only trained positions, as it does on a GPU, in tiles of this size."""
    utils._use_triton = lambda _: True  # only selects positions; the kernel has its own check
    utils._CHUNKED_LOGPROB_CHUNK_SIZE = tile_vocabulary


def fall_back_if_triton_fails(device: torch.device, plain_tile: int, report: Reporter) -> None:
    """Switches the head to plain torch, with a warning, if its Triton kernels do not run here.

    Plain torch holds several copies of a tile, so it gets the smaller size `plain_tile`.
    """
    problem = _triton_problem(device) if device.type == "cuda" else None
    if problem is None:
        return
    chunked_logprob._TRITON_AVAILABLE = False
    utils.is_triton_available = lambda: False
    utils._CHUNKED_LOGPROB_CHUNK_SIZE = plain_tile
    message = (
        f"Triton's kernels do not run here ({problem}), so the loss is computed by slower ones. "
        "Triton needs a C compiler and Python's headers: `apt install gcc python3-dev`."
    )
    report(Note(type="triton_unavailable", level="warn", message=message))


def _triton_problem(device: torch.device) -> str | None:
    if not chunked_logprob._TRITON_AVAILABLE:
        return "Triton is not installed"
    hidden = torch.ones(2, 16, device=device, requires_grad=True)
    targets = torch.zeros(2, dtype=torch.long, device=device)
    try:
        weight = torch.ones(32, 16, device=device)
        ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32)[0].sum().backward()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # from the compiler, the linker or Triton itself
        return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:200]
    return None


@contextmanager
def own_output_head() -> Iterator[None]:
    """Makes TRL's fused head use Tunery's implementation on a CPU, where that is faster."""
    if utils._ChunkedLogProbFunction is not ChunkedLogProbFunction:  # see `in_place_of_head`
        yield
        return
    utils._ChunkedLogProbFunction = SimpleNamespace(apply=_score_targets)
    try:
        yield
    finally:
        utils._ChunkedLogProbFunction = ChunkedLogProbFunction


@contextmanager
def in_place_of_head(function: HeadFunction) -> Iterator[None]:
    """Makes TRL's fused head call `function`, for a loss that needs more than log-probabilities."""

    def apply(*arguments: Any) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, targets, _, _, softcap, scale, *_ = arguments
        first, second, third = function(hidden, Head(weight, bias, scale, softcap), targets)
        return first, second, None, None, third, None

    utils._ChunkedLogProbFunction = SimpleNamespace(apply=apply)
    try:
        yield
    finally:
        utils._ChunkedLogProbFunction = ChunkedLogProbFunction


def _score_targets(*arguments: Any) -> tuple[torch.Tensor | None, ...]:
    hidden, weight, bias, targets, temperature, _, softcap, scale, *_ = arguments
    if hidden.is_cuda:  # TRL has Triton kernels for a GPU
        return ChunkedLogProbFunction.apply(*arguments)
    head = Head(weight, bias, scale, softcap, temperature)
    log_probs, entropy, mean_logits, is_top1 = score_targets(hidden, head, targets)
    return log_probs, entropy, None, mean_logits, is_top1, None
