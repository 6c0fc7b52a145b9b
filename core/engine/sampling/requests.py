"""What the sampler is asked for, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from core.engine.images import Images

Seed = tuple[int, ...]


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and what ends a completion."""

    max_new_tokens: int
    stop_ids: list[int]
    decode: Callable[[list[int]], str]
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0
    stop_texts: list[str] = field(default_factory=list)
    banned_ids: list[int] = field(default_factory=list)  # never drawn; log_probs ignore the ban

    def has_ended(self, ids: list[int]) -> bool:
        """Returns whether the last token is a stop token or completes a stop text."""
        if ids[-1] in self.stop_ids:
            return True
        # A token holds at least one byte, so a stop text lies within this many final tokens.
        reach = max((len(text.encode()) + 1 for text in self.stop_texts), default=0)
        tail = self.decode(ids[-reach:]) if reach else ""
        return any(text in tail for text in self.stop_texts)

    def text_of(self, ids: list[int]) -> str:
        """Returns a completion's text, without its stop token or anything after a stop text."""
        text = self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)
        ends = [text.index(stop) + len(stop) for stop in self.stop_texts if stop in text]
        return text[: min(ends, default=len(text))]


@dataclass(frozen=True)
class SampleRequest:
    """Asks for one completion. Consecutive requests with equal prompts and images share keys."""

    prompt: list[int]
    seed: Seed
    max_new_tokens: int | None = None  # a lower limit than that of `Sampling`
    images: Images = ()  # those in the prompt


@dataclass(frozen=True)
class SamplerLimits:
    """The sizes that decide the sampler's memory."""

    rows: int  # completions that are written at once
    longest_prompt: int
    prefill_tokens: int  # prompt tokens in one forward pass
    prompts: int | None = None  # distinct prompts among those rows; None allows one for each row


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # with the stop token
    log_probs: list[float] = field(default_factory=list)  # at the temperature, before top-p and -k
    entropies: list[float] = field(default_factory=list)  # of the same distributions
    finished: bool = False  # False if it is still growing, or was cut at the token limit


class ActiveRow:
    """A request whose completion is being written, with its own random numbers."""

    def __init__(self, index: int, request: SampleRequest, sampling: Sampling) -> None:
        self.index, self.prompt, self.completion = index, request.prompt, Completion()
        self.images = request.images
        self.random = np.random.default_rng(request.seed)
        self._sampling = sampling
        self._limit = min(request.max_new_tokens or np.inf, sampling.max_new_tokens)

    @property
    def is_done(self) -> bool:
        return self.completion.finished or len(self.completion.ids) >= self._limit

    def append(self, token: int, log_prob: float, entropy: float) -> None:
        self.completion.ids.append(token)
        self.completion.log_probs.append(log_prob)
        self.completion.entropies.append(entropy)
        self.completion.finished = self._sampling.has_ended(self.completion.ids)
