"""How a learner runs its model."""

from dataclasses import dataclass, field

import torch

from core.engine.ranks import Ranks
from core.spec.diffusion import Denoiser
from core.spec.plan import Head
from core.spec.weights import Dtype


@dataclass(frozen=True)
class LearnerSettings:
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    dtype: Dtype = "float32"  # of the arithmetic; the weights that train stay in float32
    head: Head = "tokens"
    denoiser: Denoiser | None = None  # required by the `masks` head
    temperature: float = 1.0  # divides the logits of the `tokens` head
    router_loss: bool = True  # whether a mixture of experts adds its load-balancing loss
    micro_batch_tokens: int = 2048
    rows_together: int = 1  # consecutive sequences that must share a micro-batch: 2 for pairs
    activation_checkpointing: bool = False
    activation_offloading: bool = False
    reads_images: bool = False  # whether some batches or prompts will have images
    ranks: Ranks = field(default_factory=Ranks)
    is_sharded: bool = False  # whether the model's weights are divided among the ranks
