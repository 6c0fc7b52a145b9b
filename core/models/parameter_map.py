"""Matching the tensors in a model's files with the parameters that transformers makes of them.

transformers renames many tensors as it loads them, and joins or splits some: a layer's experts
become one stacked parameter, for example. This follows its own table of conversions, both ways.
"""

import copy
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from core.models.weight_files import WeightFiles


@dataclass
class Group:
    """Stored tensors that are converted together into these parameters. Most groups are 1:1."""

    parameters: list[str]
    converter: WeightConverter | None
    tensors: dict[str, str | None] = field(default_factory=dict)  # with the pattern each matched


class ParameterMap:
    def __init__(self, files: WeightFiles, model: PreTrainedModel) -> None:
        """`model` is read only for names and shapes, so it can be a skeleton."""
        self.files, self._model = files, model
        self.by_tensor: dict[str, Group] = {}  # a tensor that the class does not load is absent
        self.by_parameter: dict[str, Group] = {}
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        known, prefix = model.state_dict(), model.base_model_prefix
        for tensor in sorted(files.pieces, key=dot_natural_key):
            name, pattern = rename_source_key(tensor, renamings, converters, prefix, known)
            if name not in known and tensor in known:
                name, pattern = tensor, None
            if name not in known:
                continue
            if name not in self.by_parameter:
                converter = by_pattern.get(pattern)
                group = Group(_parameters_made(name, converter, set(known)), converter)
                self.by_parameter |= dict.fromkeys(group.parameters, group)
            self.by_tensor[tensor] = self.by_parameter[name]
            self.by_tensor[tensor].tensors[tensor] = pattern

    def read(self, name: str) -> torch.Tensor:
        """Returns a parameter's value as the files have it."""
        group = self.by_parameter[name]
        if group.converter is None:
            tensor = next(iter(group.tensors))
            value = self.files.read(tensor)
            layer = self._model.get_submodule(name.rpartition(".")[0])
            # bitsandbytes stores GPT-2's Conv1D weights the other way round.
            is_turned = isinstance(layer, Conv1D) and self.files.is_quantized(tensor)
            return value.T if is_turned else value
        converter = copy.deepcopy(group.converter)
        for tensor, pattern in group.tensors.items():
            converter.add_tensor(group.parameters[0], tensor, pattern, self.files.read(tensor))
        return self._convert(converter, group.parameters[0])[name]

    def to_tensors(self, group: Group, values: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Turns new values of a group's parameters into the tensors that the files hold."""
        if group.converter is None:
            return dict.fromkeys(group.tensors, values[group.parameters[0]])
        converter = group.converter.reverse_transform()
        for name, value in values.items():
            target, pattern = converter.rename_source_key(name)
            converter.add_tensor(target, name, pattern, value)
        made = self._convert(converter, target)
        # These names lack the renamings that loading applied, but they sort in the same order.
        ordered = [made[name] for name in sorted(made, key=dot_natural_key)]
        pairs = zip(group.tensors, ordered, strict=True)
        return {name: self._as_stored(name, tensor) for name, tensor in pairs}

    def _as_stored(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Transposes a tensor back to its stored shape if the reverse conversion has not.

        Some conversions transpose only where the shapes differ, and so never on the way back.
        """
        stored = self.files.pieces[name][0].shape
        is_turned = tensor.dim() == 3 and tensor.shape != stored and tensor.mT.shape == stored
        return tensor.mT if is_turned else tensor

    def _convert(self, converter: WeightConverter, name: str) -> dict[str, torch.Tensor]:
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _parameters_made(first: str, converter: WeightConverter | None, known: set[str]) -> list[str]:
    if converter is None:
        return [first]
    targets = converter.target_patterns
    names = dict.fromkeys(first.replace(targets[0], target) for target in targets)
    return [name for name in names if name in known]
