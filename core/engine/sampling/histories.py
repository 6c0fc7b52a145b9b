"""Keeps what the model has read of a conversation, so that a later turn reads only what is new."""

import copy
from typing import Any
from weakref import WeakValueDictionary

import torch

from core.engine.sampling.plain import PlainDecoder

Pieces = tuple[tuple[int, ...], ...]


class History(PlainDecoder):
    """The model's own cache after one row of tokens, which it read in `pieces`."""

    def __init__(self, model: Any, ids: tuple[int, ...], prefill_tokens: int) -> None:
        super().__init__(model, [list(ids)], prefill_tokens)
        self.ids, self._prefill_tokens = ids, prefill_tokens
        self.pieces: Pieces = (ids,)

    def followed_by(self, ids: tuple[int, ...]) -> "History":
        """Returns a longer history. This one stays as it is, since others may continue it too."""
        longer = copy.copy(self)
        longer.cache = copy.deepcopy(self.cache)
        longer.ids, longer.pieces = self.ids + ids, (*self.pieces, ids)
        for some in torch.tensor([ids], device=self._mask.device).split(self._prefill_tokens, 1):
            longer._run(some, torch.ones_like(some))
        return longer


class Histories:
    """Reads prompts. Conversations that have had the same tokens so far share one `History`.

    Each is read alone, and is shared only if it came in the same pieces. So its numbers do not
    depend on which other conversations are open.
    """

    def __init__(self, model: Any, prefill_tokens: int) -> None:
        self._model, self._prefill_tokens = model, prefill_tokens
        self._in_use: WeakValueDictionary[Pieces, History] = WeakValueDictionary()

    def read(self, ids: list[int], earlier: History | None) -> History:
        """Returns the history of `ids`. It continues `earlier`, if `ids` begin with that."""
        wanted = tuple(ids)
        if earlier and wanted[: len(earlier.ids)] != earlier.ids:
            earlier = None
        new = wanted[len(earlier.ids) :] if earlier else wanted
        if earlier and not new:
            return earlier
        pieces = (*earlier.pieces, new) if earlier else (new,)
        if (found := self._in_use.get(pieces)) is None:
            found = self._in_use[pieces] = (
                earlier.followed_by(new)
                if earlier
                else History(self._model, new, self._prefill_tokens)
            )
        return found
