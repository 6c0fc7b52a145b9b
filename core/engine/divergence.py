"""The divergence between a student's and a teacher's next tokens, a few positions at a time.

With the teacher's distribution p and the student's q, and their mixture m = beta p + (1 - beta) q:

    at beta = 0:  KL(p || q)
    at beta = 1:  KL(q || p)
    in between:   beta * KL(p || m) + (1 - beta) * KL(q || m)

Only hidden states are kept for the backward pass, which computes each chunk's logits again.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from core.engine.head import Head

CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**25}  # of each model, in memory at once
BYTES_PER_LOGIT = 48  # both models' distributions, their mixture, and the gradients


class States(NamedTuple):
    """A model's last hidden states at some positions, and the head that makes logits of them."""

    hidden: torch.Tensor
    head: Head

    def logits(self, positions: slice) -> torch.Tensor:
        head, hidden = self.head, self.hidden[positions]
        bias = None if head.bias is None else head.bias.to(hidden.dtype)
        logits = linear(hidden, head.weight.to(hidden.dtype), bias).float()
        logits = logits if head.scale == 1 else logits * head.scale
        return head.softcap * (logits / head.softcap).tanh() if head.softcap else logits


@dataclass(frozen=True)
class Divergence:
    """A divergence of two models' logits. The default is the forward KL, which reports give."""

    beta: float = 0.0
    temperature: float = 1.0

    def of_states(
        self, student: States, teacher: States, targets: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """Returns what `of_logits` would, without ever holding all of the logits."""

        def of_chunk(positions: slice) -> torch.Tensor:
            taught = teacher.logits(positions).to(targets.device)
            return torch.stack(
                self.of_logits(student.logits(positions), taught, targets[positions])
            )

        widest = max(len(student.head.weight), len(teacher.head.weight))
        size = max(CHUNK_LOGITS[targets.device.type] // widest, 1)
        chunks = (slice(first, first + size) for first in range(0, max(len(targets), 1), size))
        found = [
            checkpoint(of_chunk, chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in chunks
        ]
        return torch.cat(found, dim=1).unbind()

    def of_logits(
        self, student: torch.Tensor, teacher: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """Returns for each position the student's log-probability of the target, the divergence,
        and whether both models rank the same token first.

        Embeddings are padded to different sizes. The rows that only one model has are no tokens,
        so the divergence leaves them out.
        """
        log_probs = student.gather(1, targets[:, None])[:, 0] - student.logsumexp(dim=1)
        shared = min(student.shape[1], teacher.shape[1])
        log_q, log_p = (self._log_softmax(each[:, :shared]) for each in (student, teacher))
        agrees = log_q.argmax(dim=1) == log_p.argmax(dim=1)
        return log_probs, self._between(log_p, log_q), agrees.float()

    def _log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(dim=1)

    def _between(self, log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
        beta = self.beta
        if beta in (0, 1):
            return _kl(log_q, log_p) if beta else _kl(log_p, log_q)
        log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
        return beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)


def _kl(log_first: torch.Tensor, log_second: torch.Tensor) -> torch.Tensor:
    return (log_first.exp() * (log_first - log_second)).sum(dim=1)
