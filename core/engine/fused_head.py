"""The private parts of TRL that Tunery leans on, and the habits of its trainers that Tunery undoes.

`tests/core/engine/test_seams.py` fails when one of them moves.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from peft.utils import TrainableTokensWrapper
from transformers import GPT2Config, GPT2LMHeadModel, Trainer
from trl.kernels import ChunkedLogProbFunction, chunked_logprob
from trl.trainer import utils

from core.engine.head import Head, score_targets
from core.protocol.tasks import Note, Reporter
from core.sizing.memory import CALIBRATIONS


def tune_output_head(device: str) -> None:
    """Score trained positions only, as TRL does on a GPU, in tiles of the size that was planned."""
    utils._use_triton = lambda _: True  # here it only picks the positions; the kernel has its own
    utils._CHUNKED_LOGPROB_CHUNK_SIZE = CALIBRATIONS[device].tile_vocabulary


def fall_back_if_triton_fails(device: torch.device, report: Reporter) -> None:
    """Switches TRL's loss to plain torch, with a warning, if its Triton kernels do not run here."""
    problem = _triton_problem(device) if device.type == "cuda" else None
    if problem is None:
        return
    chunked_logprob._TRITON_AVAILABLE = False
    utils.is_triton_available = lambda: False
    # Plain torch holds several copies of a tile, so smaller tiles keep to the planned memory.
    utils._CHUNKED_LOGPROB_CHUNK_SIZE = CALIBRATIONS["cpu"].tile_vocabulary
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
    """Inside TRL's fused head, Tunery's arithmetic takes the place of TRL's where it is faster."""
    utils._ChunkedLogProbFunction = SimpleNamespace(apply=_score_targets)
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


class OwnBatches:
    """The plan has tokenised the rows, and the plain Trainer's order of them resumes exactly."""

    get_train_dataloader = Trainer.get_train_dataloader
    _get_train_sampler = Trainer._get_train_sampler

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset

    def log(self: Any, logs: dict[str, float], start_time: float | None = None) -> None:
        """TRL's own metrics are means of micro-batches' means."""
        for recorded in getattr(self, "_metrics", {}).values():
            recorded.clear()
        Trainer.log(self, logs, start_time)


class OwnReference:
    """For DPO and KTO: the reference's log-probabilities come with each batch.

    Given no reference model, TRL would add a `ref` adapter to the policy, or load a copy of it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        sizes = GPT2Config(n_layer=0, n_embd=1, n_head=1, n_positions=1, vocab_size=1)
        sizes.bos_token_id = sizes.eos_token_id = None
        super().__init__(*args, ref_model=GPT2LMHeadModel(sizes), **kwargs)  # type: ignore[call-arg]
        self.ref_model, self.precompute_ref_logps = None, True

    def _compute_kl_logps(self, _model: Any, batch: dict[str, Any]) -> torch.Tensor | None:
        """KTO would estimate its KL from each micro-batch."""
        return batch.get("kl")


@contextmanager
def left_as_it_was(model: Any) -> Iterator[None]:
    """Around a TRL trainer's `__init__`."""
    trainable = [(p, p.data) for p in model.parameters() if p.requires_grad]
    config = model.config.get_text_config()
    pad_id = getattr(config, "pad_token_id", None)
    yield
    # TRL rounds a QLoRA adapter to bfloat16, where small updates vanish.
    for parameter, in_float32 in trainable:
        if parameter.dtype != in_float32.dtype:
            parameter.data = in_float32
    # Reloaded, a pad id freezes that token's embedding, and the pad token is often the terminator.
    config.pad_token_id = pad_id
    # TRL reads the head's bias, which peft's wrapper for single rows does not pass on.
    head = model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        vars(head)["bias"] = head.original_module.bias


def policy_inputs(input_ids: torch.Tensor, trained: torch.Tensor) -> dict[str, torch.Tensor]:
    """For GRPO and RLOO, which want prompts padded on the left and answers on the right: all but
    the first token passes as the answer, and its mask picks out what was sampled."""
    return {
        "prompt_ids": input_ids[:, :1],
        "prompt_mask": torch.ones_like(input_ids[:, :1]),
        "completion_ids": input_ids[:, 1:],
        "completion_mask": trained[:, 1:].long(),
    }
