"""Fixed completions in place of sampled ones, so that an RL test depends on no random draw.

This file is the only place where the golden losses and the comparisons with TRL know the sampler.
"""

import inspect
import sys
import zlib
from collections import Counter

import torch
from transformers import AutoTokenizer

from core.engine.sampler import Completion, sample

# They differ in length and in reward. The last has no end-of-turn token, so the limit cuts it off.
TEXTS = [
    "blue bird<|end|>",
    "red<|end|>",
    "blue bird sings sings<|end|>",
    "cat sleeps today<|end|>",
    "blue dog<|end|>",
    "<|end|>",
    "green bird" + " runs" * 20,
]
_active = {}


class Replay:
    """Gives each prompt's completions from `TEXTS` in turn, starting at a hash of the prompt.

    Neither the seeds nor the order of the prompts change what a group is given.
    """

    def __init__(self, model_folder):
        tokenizer = AutoTokenizer.from_pretrained(model_folder)
        self._choices = [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS]
        self.is_used = False

    def ids_for(self, prompts, max_new_tokens):
        seen, completions = Counter(), []
        for prompt in map(tuple, prompts):
            place = zlib.crc32(repr(prompt).encode()) + seen[prompt]
            seen[prompt] += 1
            completions.append(self._choices[place % len(self._choices)][:max_new_tokens])
        return completions


def replay_completions(monkeypatch, model_folder):
    """Replaces `sample` wherever the core has imported it, and returns the `Replay`."""
    monkeypatch.setitem(_active, "replay", Replay(model_folder))
    for name, module in list(sys.modules.items()):
        if name.startswith("core."):
            for attribute in [key for key, value in vars(module).items() if value is sample]:
                monkeypatch.setattr(module, attribute, _replayed_sample)
    return _active["replay"]


def _replayed_sample(*args, **kwargs):
    if not _active:  # a module that was first imported during a replay keeps this function
        return sample(*args, **kwargs)
    given = inspect.signature(sample).bind(*args, **kwargs).arguments
    model, prompts, sampling = given["model"], given["prompts"], given["sampling"]
    _active["replay"].is_used = True
    completions = _active["replay"].ids_for(prompts, sampling.max_new_tokens)
    return [_scored(model, *row, sampling) for row in zip(prompts, completions, strict=True)]


@torch.no_grad()
def _scored(model, prompt, ids, sampling):
    """Returns the completion with the log-probabilities and entropies that the model gives it."""
    logits = model(input_ids=torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    log_probs = (logits.float() / (sampling.temperature or 1)).log_softmax(dim=-1)
    return Completion(
        ids=list(ids),
        log_probs=log_probs[range(len(ids)), ids].tolist(),
        entropies=(-(log_probs.exp() * log_probs).sum(dim=-1)).tolist(),
        finished=ids[-1] in sampling.stop_ids,
    )
