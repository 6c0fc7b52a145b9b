"""The gated delta rule on one chunk of tokens, arranged for a CPU.

For each token the state S decays by exp(g), learns the pair of key and value, and is then read:

    S = exp(g) S;  S = S + beta k (v - S^T k)^T;  output = S^T q

Within a chunk the updates solve one triangular system. transformers' version scales the queries,
keys and values by each norm, decay and beta in turn. Here those factors are applied to the small
token-by-token matrices, which saves most passes over the wide tensors.
"""

import torch

from core.engine.recurrent.scan import Scanned
from core.engine.recurrent.segments import Call

NORM_EPSILON = 1e-6  # as in transformers and flash-linear-attention


def delta_rule_chunk(call: Call, state: torch.Tensor | None, *inputs: torch.Tensor) -> Scanned:
    """Scans [rows, tokens, heads, ...] with normalised queries and keys, in float32."""
    query, key, value, log_decay, beta = (tensor.transpose(1, 2).float() for tensor in inputs)
    if (groups := value.shape[1] // key.shape[1]) > 1:
        query, key = (tensor.repeat_interleave(groups, dim=1) for tensor in (query, key))
    with torch.autocast("cpu", enabled=False):
        both = torch.cat([query, key], dim=2)
        output, state = _chunk(both, value, log_decay, beta, state, call.continued is not None)
    return output.transpose(1, 2).to(inputs[0].dtype), state


def _chunk(
    both: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor | None,
    needs_state: bool,
) -> Scanned:
    """`both` holds the queries followed by the keys, so that one product serves the two."""
    tokens = value.shape[2]
    key = both[:, :, tokens:]
    norms = (torch.linalg.vecdot(both, both) + NORM_EPSILON).rsqrt()
    of_query, of_key = norms[..., :tokens] * both.shape[3] ** -0.5, norms[..., tokens:]
    total = log_decay.cumsum(dim=2)
    identity = torch.eye(tokens, device=both.device)
    is_later = torch.ones_like(identity, dtype=torch.bool).triu(1)
    # The weight of token j's update as token i sees it, with the norm of j's key.
    weights = (total[..., None] - total[..., None, :]).masked_fill(is_later, -torch.inf).exp()
    weights = weights * of_key[..., None, :]
    query_key, key_key = (both @ key.mT).split(tokens, dim=2)
    system = key_key * weights * (beta * of_key)[..., None]
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    if state is not None:
        decay = total.exp()
        read_by_query, read_by_key = (both @ state).split(tokens, dim=2)
        value = torch.addcmul(value, read_by_key, -(decay * of_key)[..., None])
    updates = (inverse * beta[..., None, :]) @ value
    output = (query_key * weights * of_query[..., None]) @ updates
    if state is not None:
        output = torch.addcmul(output, read_by_query, (decay * of_query)[..., None])
    if not needs_state:
        return output, None
    learnt = key.mT @ (updates * weights[..., -1, :, None])
    return output, learnt if state is None else torch.addcmul(learnt, state, decay[..., -1:, None])
