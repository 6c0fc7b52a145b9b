"""Writing a model's weights as its base was published: the same tensors, with new values."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from core.models.heads import head_of
from core.models.parameter_map import ParameterMap
from core.models.weight_files import WeightFiles
from core.spec.objective import scores_sequences

MAX_SHARD_BYTES = 5 * 10**9
Tensors = Iterator[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class NewValues:
    """The parameter values that a job produced. Those not in `changed` keep the base's values."""

    changed: set[str]
    value: Callable[[str], torch.Tensor]
    is_tied: bool  # whether the embedding is still the output head


class WeightsWriter:
    """Writes the base's weight files with the new values, holding one shard in memory at a time."""

    def __init__(
        self, base: WeightFiles, model: PreTrainedModel, new: NewValues, dtype: torch.dtype
    ) -> None:
        """`model` is the skeleton of the result."""
        self._base, self._model, self._new, self._dtype = base, model, new, dtype
        self._map, self._shapes = ParameterMap(base, model), model.state_dict(keep_vars=True)
        self._waiting: dict[str, torch.Tensor] = {}
        quantized = [name for name in base.pieces if base.is_quantized(name)]
        # The files stay quantised only if no quantised tensor changed, because an update would not
        # survive being quantised again.
        self.stays_quantized = bool(quantized) and not any(map(self._is_changed, quantized))

    def write(self, folder: Path) -> None:
        by_file = groupby(self._base.pieces, lambda name: self._base.pieces[name][0].path.name)
        sources = [(file, list(names)) for file, names in by_file]
        shards = _Shards(folder)
        for number, (_, names) in enumerate(sources, start=1):
            for name in names:
                shards.add(self._tensors_for(name))
            if number == len(sources):
                shards.add(self._added_tensors())
            shards.flush()
        shards.finish([file for file, _ in sources])

    def _is_changed(self, name: str) -> bool:
        group = self._map.by_tensor.get(name)
        return group is not None and not self._new.changed.isdisjoint(group.parameters)

    def _tensors_for(self, name: str) -> Tensors:
        if self._base.is_quantized(name) and self.stays_quantized:
            yield from (
                (each.key, self._base.read_stored(each)) for each in self._base.pieces[name]
            )
        elif self._is_changed(name):
            if name not in self._waiting:
                group = self._map.by_tensor[name]
                values = {each: self._new_value(each) for each in group.parameters}
                self._waiting |= self._map.to_tensors(group, values)
            yield name, self._waiting.pop(name)
        elif name in self._map.by_tensor:
            yield name, self._cast(self._map.by_tensor[name].parameters[0], self._base.read(name))
        elif not scores_sequences(head_of(self._model)):  # such a head replaces the old ones
            yield name, self._not_loaded(name)

    def _new_value(self, name: str) -> torch.Tensor:
        read = self._new.value if name in self._new.changed else self._map.read
        return self._cast(name, read(name).detach()).cpu()

    def _not_loaded(self, name: str) -> torch.Tensor:
        """Returns a tensor that transformers ignores, such as a multi-token-prediction head."""
        tensor = self._base.read(name)
        return tensor.to(self._dtype) if self._base.is_quantized(name) else tensor

    def _added_tensors(self) -> Tensors:
        """Yields what the base lacks: a reward head, or an output head that is no longer tied."""
        present = {id(self._shapes[name]) for name in self._map.by_parameter}
        for name, shape in self._shapes.items():
            if name in self._new.changed and id(shape) not in present:
                yield from revert_weight_conversion(
                    self._model, {name: self._new_value(name)}
                ).items()

    def _cast(self, parameter: str, tensor: torch.Tensor) -> torch.Tensor:
        """Casts a tensor to the export's dtype.

        A tensor that the base or transformers keeps in float32 beside 16-bit weights stays float32.
        """
        if not tensor.is_floating_point():
            return tensor
        group = self._map.by_parameter.get(parameter)
        stored = self._base.pieces[next(iter(group.tensors))] if group else []
        is_apart = len(stored) == 1 and stored[0].dtype == torch.float32 != self._base.main_dtype
        is_asked = any(name in parameter for name in self._model._get_dtype_plan(self._dtype))
        return tensor.to(torch.float32 if is_apart or is_asked else self._dtype)


class _Shards:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, torch.Tensor] = {}
        self._storages: set[int] = set()
        self._written: list[list[str]] = []
        self._bytes = self._total_bytes = 0

    def add(self, tensors: Tensors) -> None:
        for name, tensor in tensors:
            if self._bytes + tensor.nbytes > MAX_SHARD_BYTES:
                self.flush()
            tensor = tensor.contiguous()
            if tensor.untyped_storage().data_ptr() in self._storages:
                tensor = tensor.clone()  # safetensors refuses tensors that share memory
            self._storages.add(tensor.untyped_storage().data_ptr())
            self._tensors[name] = tensor
            self._bytes += tensor.nbytes

    def flush(self) -> None:
        if self._tensors:
            save_file(self._tensors, self._staged(len(self._written)), metadata={"format": "pt"})
            self._written.append(list(self._tensors))
        self._total_bytes += self._bytes
        self._tensors, self._storages, self._bytes = {}, set(), 0

    def finish(self, base_files: list[str]) -> None:
        """Names the shards as the base does, if they are as many, and writes their index."""
        count, names = len(self._written), base_files
        if count == 1:
            names = ["model.safetensors"]
        elif count != len(set(names)) or not all(n.endswith(".safetensors") for n in names):
            names = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
        for number, name in enumerate(names):
            self._staged(number).rename(self._folder / name)
        if count > 1:
            places = {
                k: name for name, keys in zip(names, self._written, strict=True) for k in keys
            }
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
            text = json.dumps(index, indent=2, sort_keys=True)
            (self._folder / "model.safetensors.index.json").write_text(text)

    def _staged(self, number: int) -> Path:
        return self._folder / f"shard-{number}.partial"
