"""Loads a language model that a job runs but does not train, such as a teacher or a judge."""

from typing import Any

import torch

from core.models import sources
from core.models.config import load_config, sdpa_is_exact, skeleton
from core.models.integrity import check_adapter_files
from core.models.loading import load_base
from core.models.lora import load_adapter
from core.spec.plan import Start
from core.spec.weights import Dtype


def load_frozen(start: Start, dtype: Dtype, device: str) -> Any:
    """Loads the model whole on one device, with its adapter."""
    outline = skeleton(start.base, load_config(start.base, start.config_overrides), "tokens")
    with torch.autocast(device, enabled=False):
        model = load_base(
            start.base,
            dtype=dtype,
            device=device,
            attention="sdpa" if sdpa_is_exact(outline) else "eager",
            quantization=start.adapter_quantization,
            config_overrides=start.config_overrides,
        )
        if start.adapter:
            folder = sources.with_weights(start.adapter)
            check_adapter_files(folder)
            model = load_adapter(model, folder, trainable=False)
    return model.eval()
