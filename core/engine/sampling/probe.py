"""Checking on a few tokens that a way of decoding gives the logits of the model's forward pass."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from core.engine.patching import Patch, applied
from core.engine.sampling.batching import read_prompts
from core.engine.sampling.cache import StepShape
from core.engine.sampling.decoder import SlotDecoder
from core.engine.sampling.plain import PlainDecoder
from core.engine.sampling.requests import ActiveRow, SampleRequest, Sampling
from core.errors import TuneryError
from core.models.heads import unwrapped

STEPS = 2  # The second reads the keys and states that the first has written.
PROMPT_OF_ROW = [0, 0, 1]
# The largest allowed error in a row's logits, relative to their standard deviation. A wrong key or
# position gives far more.
IN_32_BITS, IN_FEWER_BITS = 0.005, 0.15


class DecodingProbe:
    """Gives fixed tokens to three rows. Two of them share a prompt, and the third's is shorter."""

    def __init__(self, model: Any) -> None:
        self._model = model
        vocabulary = unwrapped(model).config.get_text_config().vocab_size
        ids = [(vocabulary // 3 + 7 * at) % vocabulary for at in range(13)]
        self._prompts, self._steps = [ids[:5], ids[5:7]], [ids[7:10], ids[10:13]]

    def why_not_slots(self, stand_ins: list[Patch]) -> str | None:
        """Returns the reason why the slot cache cannot serve the model, if there is one."""
        if not unwrapped(self._model)._can_set_attn_implementation():
            return "its attention does not go through transformers' attention interface"
        return self._fault(applied(stand_ins)(self._with_slots), leeway=1)

    def why_not_batches(self) -> str | None:
        """Returns the reason why the model's own cache cannot hold several rows, if there is one.

        The fallback, one row at a time, is very slow, so this allows more rounding error.
        """
        return self._fault(self._with_own_cache, leeway=3)

    def why_not_pieces(self) -> str | None:
        """Returns the reason why a prompt cannot be read in several passes, if there is one."""
        return self._fault(self._in_pieces, leeway=1)

    def _fault(self, decode: Callable[[], list[torch.Tensor]], leeway: float) -> str | None:
        expected = self._expected
        try:
            found = torch.stack(decode(), dim=1).flatten(0, 1).float()
        except (torch.OutOfMemoryError, TuneryError):
            raise
        except NotImplementedError as error:
            return str(error)
        except Exception as error:  # An unknown architecture may raise anything.
            return f"its probe raised {type(error).__name__} ({str(error)[:200]})"
        if not expected.isfinite().all():
            return None  # The weights are at fault, and the caller will say so.
        expected = expected[: len(found)]  # It may have decoded only the first row.
        gaps = (found - expected).std(dim=1) / expected.std(dim=1).clamp(min=1e-6)
        if _is_in_32_bits(self._model):
            gap, most = float(gaps.max()), IN_32_BITS
        else:  # Rounding can send a token to another expert, so one row may differ by much.
            gap, most = float(gaps.quantile(0.6)), IN_FEWER_BITS
        if gap <= leeway * most:
            return None
        return f"on a probe its logits differ from those of a whole forward pass by {gap:.1%}"

    @cached_property
    def _expected(self) -> torch.Tensor:
        """The logits after each token of each row, computed with no cache and no padding."""
        own = zip(PROMPT_OF_ROW, zip(*self._steps, strict=True), strict=True)
        rows = [[*self._prompts[at], *tokens] for at, tokens in own]
        logits = []
        for equally_long in (rows[:2], rows[2:]):
            ids = torch.tensor(equally_long, device=self._model.device)
            logits.append(self._model(input_ids=ids, use_cache=False).logits[:, -STEPS:])
        return torch.cat(logits).flatten(0, 1).float()

    def _with_own_cache(self) -> list[torch.Tensor]:
        decoder, logits = PlainDecoder(self._model, self._prompts, prefill_tokens=64), []
        decoder.keep(PROMPT_OF_ROW)
        for tokens in self._steps:
            decoder.advance(tokens)
            logits.append(decoder.logits)
        return logits

    def _in_pieces(self) -> list[torch.Tensor]:
        decoder, logits = PlainDecoder(self._model, self._prompts[:1], prefill_tokens=3), []
        for tokens in self._steps:
            decoder.advance(tokens[:1])
            logits.append(decoder.logits)
        return logits

    def _with_slots(self) -> list[torch.Tensor]:
        requests = (SampleRequest(self._prompts[at], (0,)) for at in PROMPT_OF_ROW)
        rows = [ActiveRow(0, request, Sampling(STEPS + 1, [], str)) for request in requests]
        capacity = StepShape(3, 2, 2, len(self._prompts[0]), STEPS)
        decoder, logits = SlotDecoder(self._model, capacity), []
        for row, prompt in read_prompts(self._model, [rows[:2], rows[2:]], 64, lambda *_: None):
            decoder.start(row, prompt)
        for tokens in self._steps:
            for row, token in zip(rows, tokens, strict=True):
                row.append(token, 0, 0)
            logits.append(decoder.step()[1])
        return logits


def _is_in_32_bits(model: Any) -> bool:
    is_autocast = torch.is_autocast_enabled(model.device.type)
    return not is_autocast and all(weight.dtype == torch.float32 for weight in model.parameters())
