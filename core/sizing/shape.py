"""The sizes of a model that its memory depends on, read from its skeleton."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from transformers import PreTrainedModel

from core.engine.support import recurrent_layers, why_not_served
from core.models import parts
from core.models.heads import is_multimodal
from core.models.modules import weighted_modules
from core.sizing.tracing import Kept, Layer, layers_of, state_bytes, trace_layers

_ATTENTION_DROPOUTS = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")


@dataclass(frozen=True)
class Activations:
    """What the layers keep for each token until the backward pass, apart from attention itself."""

    frozen: list[Layer]
    trained: list[Layer]  # when all weights train
    frozen_on_tree: list[Layer]  # on the fast path, where recurrent layers keep less
    trained_on_tree: list[Layer]
    state_bytes: int  # of recurrent layers, for each sequence that is being sampled
    trace_error: str | None = None  # if set, the figures come from the layers' widths alone
    refuses_text: bool = False  # whether that error is a multimodal model's demand for an image

    def layers(self, *, trains_weights: bool, is_fast: bool) -> list[Layer]:
        if is_fast:
            return self.trained_on_tree if trains_weights else self.frozen_on_tree
        return self.trained if trains_weights else self.frozen

    def recomputed_bytes(self, size: int) -> float:
        """Returns the most that a recurrent layer computes again for a token on the fast path."""
        pairs = zip(self.frozen, self.frozen_on_tree, strict=True)
        return max((a.kept.bytes(size) - b.kept.bytes(size) for a, b in pairs), default=0)


@dataclass(frozen=True)
class Shape:
    parameters: int
    tower_parameters: int  # of vision and audio, which text does not pass through
    linear_parameters: int  # the language model's, with its experts
    expert_parameters: int  # those of them that are stacked
    largest_experts: int  # in one layer
    largest_linear: int
    stored_bytes: int  # of one number in the published weights
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    outputs: int  # of the head: the vocabulary, or one score
    attending: int  # how many layers have softmax attention
    # The next three are for one token in one layer.
    attention: int  # the width of the queries
    keys: int
    mlp: int
    activations: Activations
    soft_capped: bool
    attention_dropout: bool

    @property
    def text_parameters(self) -> int:
        return self.parameters - self.tower_parameters

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        config, activations = model.config.get_text_config(), _activations(model)
        linear = _linear_layers(model, model)
        experts = {name: stack.numel() for name, stack in parts.fused_experts(model).items()}
        by_layer: Counter[str] = Counter()
        for name, count in experts.items():
            by_layer[name.rpartition(".")[0]] += count
        vocabulary, hidden = model.get_input_embeddings().weight.shape
        head = model.get_output_embeddings()
        hidden = _setting(config, "hidden_size", hidden) if head is None else head.weight.shape[1]
        attending = [layer for layer in activations.frozen if layer.heads]
        if not attending and (heads := _setting(config, "num_attention_heads", 0)):
            # Its attention does not go through transformers' interface, so the trace missed it.
            attending = [Layer(heads=heads, queries=hidden, keys=hidden)] * len(activations.frozen)
        active = parts.active_experts(model)
        widths = [max(layer.weight.shape) for layer in linear]
        widths += [active * min(stack.shape[1:]) for stack in parts.fused_experts(model).values()]
        return cls(
            parameters=model.num_parameters(),
            tower_parameters=sum(
                weight.numel()
                for name in parts.towers(model)
                for weight in model.get_submodule(name).parameters()
            ),
            linear_parameters=sum(layer.weight.numel() for layer in linear) + sum(experts.values()),
            expert_parameters=sum(experts.values()),
            largest_experts=max(by_layer.values(), default=0),
            largest_linear=max((layer.weight.numel() for layer in linear), default=0),
            stored_bytes=getattr(model.config.dtype, "itemsize", 4),
            layers=max(len(activations.frozen), 1),
            hidden=hidden,
            heads=max((layer.heads for layer in attending), default=0),
            vocabulary=vocabulary,
            outputs=1 if head is None else head.weight.shape[0],
            attending=len(attending),
            attention=_mean([layer.queries for layer in attending]),
            keys=_mean([layer.keys for layer in attending]),
            mlp=max(widths, default=hidden),
            activations=activations,
            soft_capped=bool(_setting(config, "attn_logit_softcapping", None)),
            attention_dropout=any(_setting(config, name, 0) for name in _ATTENTION_DROPOUTS),
        )


_traced: dict[tuple[type, str], Activations] = {}
_MOST_REMEMBERED = 64


def _activations(model: PreTrainedModel) -> Activations:
    key = type(model), model.config.to_json_string(use_diff=False)
    if key not in _traced:
        if len(_traced) >= _MOST_REMEMBERED:
            _traced.clear()
        _traced[key] = _trace(model)
    return _traced[key]


def _trace(model: PreTrainedModel) -> Activations:
    try:
        stock = fast = [trace_layers(model, trains_weights=way) for way in (False, True)]
        if recurrent_layers(model) and why_not_served(model, max_length=1) is None:
            fast = [trace_layers(model, trains_weights=way, on_tree=True) for way in (False, True)]
        return Activations(stock[0], stock[1], fast[0], fast[1], state_bytes(model))
    except Exception as error:  # an unknown architecture may raise anything; the plan warns
        layers = [_by_widths(model, layer) for layer in layers_of(model)]
        # These are how a model refuses its arguments. The meta device raises others.
        refuses = is_multimodal(model.config) and isinstance(error, TypeError | ValueError)
        cause = f"{type(error).__name__}: {str(error)[:150]}"
        return Activations(layers, layers, layers, layers, 0, cause, refuses_text=refuses)


def _by_widths(model: PreTrainedModel, layer: Any) -> Layer:
    """Counts each linear layer's input and output as kept, which is more than most models keep."""
    named = dict(layer.named_modules(prefix=parts.name_of(model, layer)))
    routed = [m for name, m in named.items() if parts.is_separate_expert(name)]
    stacks = [stack.shape[1:] for stack in parts.fused_experts(layer).values()]
    shapes = {m: m.weight.shape for m in _linear_layers(model, layer)}
    dense = sum(sum(shape) for module, shape in shapes.items() if module not in routed)
    of_expert = {shape for module, shape in shapes.items() if module in routed}
    expert = sum(map(sum, stacks)) + 2 * sum(map(sum, of_expert))
    return Layer(Kept(numbers=dense + parts.active_experts(model) * expert))


def _linear_layers(model: PreTrainedModel, inside: Any) -> list[Any]:
    names = [name for name, kind in weighted_modules(model).items() if kind == "linear"]
    members = set(inside.modules())
    return [layer for layer in map(model.get_submodule, names) if layer in members]


def _mean(values: list[int]) -> int:
    return sum(values) // max(len(values), 1)


def _setting(config: Any, name: str, otherwise: Any) -> Any:
    value = None
    with suppress(Exception):  # transformers refuses to read a field that differs by layer
        value = getattr(config, name, None)
    return max(value) if value and isinstance(value, list) else value or otherwise
