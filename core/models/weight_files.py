"""Reading a model's weight files one tensor at a time, with quantised tensors dequantised."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig
from transformers.modeling_utils import str_to_torch_dtype

from core.errors import TuneryError
from core.models import sources
from core.models.config import load_config, mapped_layout
from core.models.parts import renamed
from core.models.quantization import stored_settings
from core.spec.plan import ModelSource

# A quantised tensor is stored as several pieces. For each format, these (pattern, replacement)
# pairs turn a piece's name into its tensor's name.
_PIECES = {
    "mxfp4": [(r"_(blocks|scales)$", "")],
    "fp8": [(r"_scale_inv$", ""), (r"\.activation_scale$", ".weight"), (r"_activation_scale$", "")],
    "bitsandbytes": [
        (r"\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)$", ""),
        (r"\.(SCB|weight_format)$", ".weight"),
    ],
}


@dataclass(frozen=True)
class Stored:
    """One tensor as a file holds it."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class WeightFiles:
    """A model's tensors under the names that an unquantised copy of it would be published with."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._settings = stored_settings(load_config(source, {}))
        self._method = self._settings.get("quant_method")
        self._open: dict[Path, Any] = {}
        layout = mapped_layout(source)
        self.pieces: dict[str, list[Stored]] = defaultdict(list)
        for path in sources.weight_files(source):
            for stored in self._list(path):
                name = renamed(stored.key, layout.renames) if layout else stored.key
                self.pieces[renamed(name, dict(_PIECES.get(self._method or "", [])))].append(stored)
        self.pieces = dict(self.pieces)

    def is_quantized(self, name: str) -> bool:
        return len(self.pieces[name]) > 1

    @cached_property
    def main_dtype(self) -> torch.dtype:
        """The most common dtype among the weights that are not quantised."""
        counts: dict[torch.dtype, int] = defaultdict(int)
        for name, (stored, *_) in self.pieces.items():
            if stored.dtype.is_floating_point and not self.is_quantized(name):
                counts[stored.dtype] += torch.Size(stored.shape).numel()
        return max(counts, key=counts.__getitem__)

    def read_stored(self, stored: Stored) -> torch.Tensor:
        file = self._open[stored.path]
        return file[stored.key].clone() if isinstance(file, dict) else file.get_tensor(stored.key)

    def read(self, name: str) -> torch.Tensor:
        pieces = {piece.key: self.read_stored(piece) for piece in self.pieces[name]}
        if len(pieces) == 1:
            [tensor] = pieces.values()
            if tensor.is_floating_point() and tensor.itemsize == 1:
                raise self._unreadable(f"{name} is in 8 bits and has no {name}_scale_inv")
            return tensor
        if self._method == "mxfp4":
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            return convert_moe_packed_tensors(pieces[f"{name}_blocks"], pieces[f"{name}_scales"])
        if self._method == "fp8":
            block = self._settings.get("weight_block_size")
            return _from_fp8(pieces[name], pieces[f"{name}_scale_inv"], block)
        return _from_bitsandbytes(name, pieces)

    def on_demand(self) -> dict[str, "_OnDemand"]:
        """Returns a state dict for `from_pretrained`, which reads each tensor when it needs it."""
        return {name: _OnDemand(self, name) for name in self.pieces}

    def _list(self, path: Path) -> list[Stored]:
        if path.suffix != ".safetensors":
            tensors = self._open[path] = torch.load(path, "cpu", weights_only=True, mmap=True)
            return [Stored(path, key, tuple(t.shape), t.dtype) for key, t in tensors.items()]
        # Read, not mapped: the pages of a mapped file would count as the process's memory.
        file = self._open[path] = safe_open(path, "pt", backend="pread")
        slices = {key: file.get_slice(key) for key in file.offset_keys()}
        return [
            Stored(path, key, tuple(each.get_shape()), str_to_torch_dtype[each.get_dtype()])
            for key, each in slices.items()
        ]

    def _unreadable(self, problem: str) -> TuneryError:
        return TuneryError(
            f"'{self._source.name}' is quantised in a way that cannot be read: {problem}. Name the "
            "model's 16-bit version.",
            code="unsupported_model",
            param="model",
        )


@dataclass(frozen=True)
class _OnDemand:
    files: WeightFiles
    name: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.files.read(self.name)[index]


def needs_dequantizing(config: PreTrainedConfig) -> bool:
    """Whether the files are in a format that cannot be trained as it is stored."""
    return stored_settings(config).get("quant_method") in ("mxfp4", "fp8")


def _from_fp8(weight: torch.Tensor, scale: torch.Tensor, block: list[int] | None) -> torch.Tensor:
    """Dequantises an FP8 weight, using the block size that the config states. transformers infers
    the size from the grid of scales, which fails or misplaces them where the last block is cut
    short.
    """
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    if block and scale.dim() == weight.dim():
        scale = scale.repeat_interleave(block[0], -2)[..., : weight.shape[-2], :]
        scale = scale.repeat_interleave(block[1], -1)[..., : weight.shape[-1]]
    return weight.float() * scale.reshape(*scale.shape, *[1] * (weight.dim() - scale.dim()))


def _from_bitsandbytes(name: str, pieces: dict[str, torch.Tensor]) -> torch.Tensor:
    from bitsandbytes import functional  # imported late, as it starts CUDA on a GPU box

    weight = pieces.pop(name)
    if weight.dtype == torch.int8:
        return functional.int8_vectorwise_dequant(weight, pieces[re.sub("weight$", "SCB", name)])
    state = functional.QuantState.from_dict(pieces, device=weight.device)
    return functional.dequantize_4bit(weight, state)
