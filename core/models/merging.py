"""Merging an adapter into its base, one matrix at a time."""

from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from core.models.loading import embedding_rows, grow_embedding, is_tied
from core.models.lora import fitted_config, has_plain_start, load_adapter
from core.models.parameter_map import ParameterMap
from core.models.parts import name_of
from core.models.quantization import as_quantized, quantized_parameters
from core.models.quantized_experts import placeholder
from core.models.weight_files import WeightFiles
from core.spec.weights import Dtype, EightBit, FourBit


class MergedWeights:
    """The values of a base's parameters with an adapter merged in, computed as they are asked for.

    peft does the arithmetic, on a model whose large matrices are placeholders until their turn.
    A quantised base is rounded as training rounded it, since the adapter was fitted to those
    values: merged into the original ones, much of the update is lost.
    """

    def __init__(
        self,
        files: WeightFiles,
        skeleton: PreTrainedModel,
        adapter: Path,
        *,
        rows: int,
        quantization: FourBit | EightBit | None,
        dtype: Dtype,
        device: str,
    ) -> None:
        """Prepares the merge, which changes `skeleton` in place.

        `dtype` and `device` are those in which training quantised the base.
        """
        self._base, self._model = ParameterMap(files, skeleton), skeleton
        self._quantization, self._dtype, self._device = quantization, getattr(torch, dtype), device
        self._quantized = set(quantized_parameters(skeleton, quantization) if quantization else [])
        was_tied = is_tied(skeleton)
        self._fill(self._needed_at_once(adapter, rows))
        grow_embedding(skeleton, rows)
        wrapped = load_adapter(skeleton, adapter, trainable=False)
        self._layers = _take_out_waiting_layers(skeleton)
        _untie_for_adapter(skeleton)
        wrapped.merge_and_unload()
        _tie_if_equal(skeleton, was_tied)
        self._held = {n: t for n, t in skeleton.state_dict().items() if not _is_placeholder(t)}
        self.changed = {*self._held, *self._layers, *self._quantized}
        self.is_tied = is_tied(skeleton)

    @torch.no_grad()
    def value(self, name: str) -> torch.Tensor:
        if name in self._held:
            return self._held[name]
        weight = self._as_trained_on(name)
        if name not in self._layers:
            return weight
        layer, own_name = self._layers[name], name.rpartition(".")[2]
        parameter = torch.nn.Parameter(weight.float(), requires_grad=False)
        setattr(layer.get_base_layer(), own_name, parameter)
        layer.merge()
        merged = getattr(layer.get_base_layer(), own_name).data
        setattr(layer.get_base_layer(), own_name, placeholder(merged))
        layer.merged_adapters.clear()
        return merged

    def _as_trained_on(self, name: str) -> torch.Tensor:
        weight = self._base.read(name)
        if name not in self._quantized or self._quantization is None:
            return weight
        is_turned = isinstance(self._owners[name], Conv1D)
        weight = (weight.T if is_turned else weight).to(self._device, self._dtype)
        weight = as_quantized(weight, self._quantization).cpu()
        return weight.T if is_turned else weight

    def _needed_at_once(self, adapter: Path, rows: int) -> set[str]:
        """Returns the parameters that loading the adapter reads or writes."""
        model = self._model
        config, shapes, _ = fitted_config(model, adapter)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        stored = "\n".join(shapes).replace(".base_layer", "")
        needed = {name for name, p in parameters.items() if p.dim() < 2 or f".{name}" in stored}
        if config.lora_bias or not has_plain_start(adapter):
            needed |= {n for n in parameters if f".{n.removesuffix('.weight')}.lora_" in stored}
        ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        old_rows = embedding_rows(model)
        if rows > old_rows or any(f".{name_of(model, end)}." in stored for end in ends):
            needed |= {
                name for name, p in parameters.items() if len(p.shape) and len(p) == old_rows
            }
        return needed

    def _fill(self, needed: set[str]) -> None:
        """Gives the skeleton real values for `needed`, and placeholders for the rest."""
        named = dict(self._model.named_parameters(remove_duplicate=False))
        self._owners = {name: self._model.get_submodule(name.rpartition(".")[0]) for name in named}
        filled = {id(p): placeholder(torch.empty(()).expand(p.shape)) for p in named.values()}
        for name in needed & self._base.by_parameter.keys():
            value = self._as_trained_on(name).float()
            if value.shape == named[name].shape:  # unless a reward head replaces another head
                filled[id(named[name])] = torch.nn.Parameter(value, requires_grad=False)
        for name, parameter in named.items():
            setattr(self._owners[name], name.rpartition(".")[2], filled[id(parameter)])


def _is_placeholder(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or any(tensor.stride()):
        return tensor.is_meta
    return bool(tensor.as_strided((), ()).isnan())


def _take_out_waiting_layers(model: PreTrainedModel) -> dict[str, Any]:
    """Unwraps the LoRA layers whose base matrices are still placeholders.

    Returns them by the name of that matrix, to be merged when it is asked for.
    """
    layers = {}
    for path, layer in reversed(list(model.named_modules())):  # experts' wrappers are nested
        own_name = getattr(layer, "parameter_name", "weight")
        if isinstance(layer, LoraLayer) and _is_placeholder(
            getattr(layer.get_base_layer(), own_name)
        ):
            layers[f"{path.replace('.base_layer', '')}.{own_name}"] = layer
            model.set_submodule(path, layer.base_layer)
    return layers


def _untie_for_adapter(model: PreTrainedModel) -> None:
    """Unties the embedding and the head if either is adapted, so one's update spares the other."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and any(isinstance(end, BaseTunerLayer) for end in (embedding, head)):
        head = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


def _tie_if_equal(model: PreTrainedModel, was_tied: bool) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if was_tied and not is_tied(model) and torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
