"""The sizes of a model that its memory depends on, read from its skeleton."""

from dataclasses import dataclass
from typing import Any, Self

from transformers import PreTrainedModel

from core.models.modules import weighted_modules

_ATTENTION_DROPOUTS = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")


@dataclass(frozen=True)
class Shape:
    parameters: int
    linear_parameters: int  # what quantisation shrinks
    largest_linear: int
    stored_bytes: int  # of one number in the published weights
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    outputs: int  # of the head: the vocabulary, or one score
    # The rest are for one token in one layer.
    attention: int  # the width of the queries
    keys: int
    mlp: int
    mlp_tensors: int  # of that width, kept for the backward pass
    normalized: int  # numbers that pass through norms
    soft_capped: bool
    attention_dropout: bool

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        config = model.config.get_text_config()
        kinds = weighted_modules(model)
        linear = [model.get_submodule(n).weight.numel() for n in kinds if kinds[n] == "linear"]
        vocabulary, hidden = model.get_input_embeddings().weight.shape
        head = model.get_output_embeddings()
        hidden = _setting(config, "hidden_size", hidden) if head is None else head.weight.shape[1]
        layers, heads = config.num_hidden_layers, _setting(config, "num_attention_heads", 1)
        head_size = _setting(config, "head_dim", hidden // heads)
        dense = _setting(config, "intermediate_size", _setting(config, "n_inner", 4 * hidden))
        widths = {
            "q_norm": heads * head_size,
            "k_norm": _setting(config, "num_key_value_heads", heads) * head_size,
        }
        norms = [
            n.rpartition(".")[2] for n in kinds if "Norm" in type(model.get_submodule(n)).__name__
        ]
        is_gated = any(part in name for part in ("gate", "experts", "mlp.Wi") for name in kinds)
        # gelu_new is written out in several steps, each of which keeps a tensor.
        activation = _setting(config, "activation_function", _setting(config, "hidden_act", ""))
        return cls(
            parameters=model.num_parameters(),
            linear_parameters=sum(linear),
            largest_linear=max(linear, default=0),
            stored_bytes=getattr(model.config.dtype, "itemsize", 4),
            layers=layers,
            hidden=hidden,
            heads=heads,
            vocabulary=vocabulary,
            outputs=1 if head is None else head.weight.shape[0],
            attention=heads * head_size,
            keys=widths["k_norm"],
            mlp=_setting(config, "moe_intermediate_size", dense)
            * _setting(config, "num_experts_per_tok", 1),
            mlp_tensors=3 if is_gated else 4 if activation == "gelu_new" else 1,
            normalized=sum(widths.get(name, hidden) for name in norms) // layers,
            soft_capped=bool(_setting(config, "attn_logit_softcapping", None)),
            attention_dropout=any(_setting(config, name, 0) for name in _ATTENTION_DROPOUTS),
        )


def _setting(config: Any, name: str, otherwise: Any) -> Any:
    value = getattr(config, name, None) or otherwise
    return max(value) if isinstance(value, list) else value  # some are given for each layer
