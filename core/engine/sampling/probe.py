"""Checking on a few tokens that the slot cache gives a model the same logits as its own cache."""

from typing import Any

import torch

from core.engine.patching import Patch, applied
from core.engine.sampling.batching import read_prompts
from core.engine.sampling.cache import StepShape
from core.engine.sampling.decoder import SlotDecoder
from core.engine.sampling.plain import PlainDecoder
from core.engine.sampling.requests import ActiveRow, SampleRequest, Sampling
from core.models.heads import unwrapped

STEPS = 2  # The second reads the keys and states that the first has written.
# The difference of a row's logits, over their spread. A wrong key or position gives far more.
IN_32_BITS, IN_FEWER_BITS = 0.005, 0.15


def why_slots_cannot_serve(model: Any, stand_ins: list[Patch]) -> str | None:
    """Returns the reason why the model must take the plain path, if there is one."""
    if not unwrapped(model)._can_set_attn_implementation():
        return "its attention does not go through transformers' attention interface"
    vocabulary = unwrapped(model).config.get_text_config().vocab_size
    ids = [(vocabulary // 3 + 7 * at) % vocabulary for at in range(16)]
    prompts, tokens = [ids[:5], ids[5:7]], [ids[7:10], ids[10:13]]
    expected = _with_own_cache(model, prompts, tokens)
    try:
        with applied(stand_ins):
            found = _with_slots(model, prompts, tokens)
    except torch.OutOfMemoryError:
        raise
    except NotImplementedError as error:
        return str(error)
    except Exception as error:  # Any architecture may come here.
        return f"its probe raised {type(error).__name__} ({str(error)[:200]})"
    if not expected.isfinite().all():
        return None  # The weights are at fault, and the caller will say so.
    gaps = (found - expected).std(dim=1) / expected.std(dim=1).clamp(min=1e-6)
    if _is_in_32_bits(model):
        gap, most = float(gaps.max()), IN_32_BITS
    else:  # Rounding can send a token to another expert, so one row may differ by much.
        gap, most = float(gaps.quantile(0.6)), IN_FEWER_BITS
    return None if gap <= most else f"on a probe its logits differ from its own by {gap:.1%}"


def _with_own_cache(model: Any, prompts: list[list[int]], tokens: list[list[int]]) -> torch.Tensor:
    decoder, logits = PlainDecoder(model, prompts, prefill_tokens=64), []
    decoder.keep([0, 0, 1])
    for step in range(STEPS):
        decoder.advance(tokens[step])
        logits.append(decoder.logits)
    return torch.cat(logits).float()


def _with_slots(model: Any, prompts: list[list[int]], tokens: list[list[int]]) -> torch.Tensor:
    sampling = Sampling(STEPS + 1, [], str)
    rows = [ActiveRow(0, SampleRequest(prompts[at], (0,)), sampling) for at in (0, 0, 1)]
    decoder, logits = SlotDecoder(model, StepShape(3, 2, 2, len(prompts[0]), STEPS)), []
    for row, prompt in read_prompts(model, [rows[:2], rows[2:]], 64, lambda *_: None):
        decoder.start(row, prompt)
    for step in range(STEPS):
        for row, token in zip(rows, tokens[step], strict=True):
            row.append(token, 0, 0)
        logits.append(decoder.step()[1])
    return torch.cat(logits).float()


def _is_in_32_bits(model: Any) -> bool:
    is_autocast = torch.is_autocast_enabled(model.device.type)
    return not is_autocast and all(weight.dtype == torch.float32 for weight in model.parameters())
