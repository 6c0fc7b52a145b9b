"""Loading a base model's weights, whole or not at all."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel

from core.errors import TuneryError
from core.models.config import load_config
from core.models.quantization import bnb_config, stored_quantization
from core.models.sources import with_weights
from core.spec.plan import ModelSource
from core.spec.weights import Attention, Dtype, EightBit, FourBit


def load_base(
    source: ModelSource,
    *,
    dtype: Dtype,
    device: str,
    attention: Attention,
    quantization: FourBit | EightBit | None = None,
    config_overrides: dict[str, Any] | None = None,
) -> PreTrainedModel:
    folder = with_weights(source)
    config = load_config(source, config_overrides or {})
    options = {}
    if stored_quantization(config):
        config.quantization_config["bnb_4bit_compute_dtype"] = dtype
    elif quantization:
        options["quantization_config"] = bnb_config(quantization, dtype)
    try:
        model, loaded = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=getattr(torch, dtype),
            device_map={"": device},
            attn_implementation=attention,
            trust_remote_code=source.remote_code,
            ignore_mismatched_sizes=True,  # so that they are listed below
            output_loading_info=True,
            **options,
        )
    except SafetensorError as error:
        raise _damaged(source, f"cannot be read ({error})") from error
    # transformers fills these with random numbers, and only logs it.
    random = sorted({*loaded["missing_keys"], *(entry[0] for entry in loaded["mismatched_keys"])})
    if random:
        raise _damaged(source, f"lack {len(random)} tensors that its config needs, as {random[0]}")
    if quantization and not any(hasattr(layer, "source_cls") for layer in model.modules()):
        raise TuneryError(
            "No layer of this model was quantised. Leave `quantization` out, or skip fewer.",
            code="unsupported_setting",
            param="quantization",
        )
    return model


def _damaged(source: ModelSource, problem: str) -> TuneryError:
    return TuneryError(
        f"The weights of '{source.name}' {problem}. Check the files, and any config_overrides.",
        code="model_damaged",
        param="model",
    )


def embedding_rows(model: PreTrainedModel) -> int:
    return int(model.get_input_embeddings().weight.shape[0])


def is_tied(model: PreTrainedModel) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


@torch.no_grad()
def grow_embedding(model: PreTrainedModel, rows: int) -> None:
    """New rows start at the mean of the old: no new token is likely, and every load agrees."""
    old = embedding_rows(model)
    if rows <= old:
        return
    model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for tensor in layer.parameters():
            tensor[old:] = tensor[:old].mean(dim=0, dtype=torch.float32)
