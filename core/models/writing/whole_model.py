"""Writing a whole model: the published model that it was made from, with new values."""

import copy
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from core.models import sources
from core.models.config import load_config, mapped_layout, own_stop_ids, skeleton
from core.models.families import DENOISER_FILE
from core.models.heads import fit_head
from core.models.loading import grow_embedding, is_tied
from core.models.merging import MergedWeights
from core.models.parameter_map import ParameterMap
from core.models.parts import is_inside, renamed, text_only_renames, towers
from core.models.quantization import forget_stored_settings, stored_quantization
from core.models.vision import vision_modules
from core.models.weight_files import WeightFiles
from core.models.writing.configs import write_config, write_generation_config
from core.models.writing.tokenizer_files import published_tokenizer, write_tokenizer
from core.models.writing.weights import NewValues, WeightsWriter
from core.spec.objective import scores_sequences
from core.spec.plan import Head, ModelSource
from core.spec.weights import Dtype, EightBit, FourBit


@dataclass(frozen=True)
class WholeModel:
    """A base, and all that a job changes in it besides the values of its weights."""

    base: ModelSource
    head: Head
    config_overrides: dict[str, Any]
    tokenizer: PreTrainedTokenizerBase
    embedding_rows: int
    stop_ids: list[int]
    trains_vision_tower: bool = False

    def merged_with(
        self, adapter: Path, quantization: FourBit | EightBit | None, dtype: Dtype, device: str
    ) -> NewValues:
        """Returns the base's values with the adapter merged in.

        `quantization`, `dtype` and `device` are those that the adapter was trained with.
        """
        config = self._config()
        merge = MergedWeights(
            WeightFiles(self.base),
            skeleton(self.base, config, self.head),
            adapter,
            rows=self.embedding_rows,
            quantization=None if stored_quantization(config) else quantization,
            dtype=dtype,
            device=device,
        )
        return NewValues(merge.changed, merge.value, merge.is_tied)

    def trained_in(self, model: PreTrainedModel, weights: Mapping[str, Any]) -> NewValues:
        """Returns the values of a model in memory.

        `weights` is its state dict, gathered if sharded.
        """
        names = self._trained_names(list(weights))
        return NewValues(set(names), lambda name: weights[names[name]], is_tied(model))

    def stored_in(self, checkpoint: ModelSource) -> NewValues:
        """Returns the values of a checkpoint with full weights, which are read on demand."""
        model = skeleton(checkpoint, load_config(checkpoint, {}), self.head)
        stored = ParameterMap(WeightFiles(checkpoint), model)
        tensors = model.state_dict(keep_vars=True)
        holders = {id(tensors[name]): name for name in stored.by_parameter}  # of tied ones too
        names = self._trained_names([name for name in tensors if id(tensors[name]) in holders])

        def value(name: str) -> torch.Tensor:
            return stored.read(holders[id(tensors[names[name]])])

        return NewValues(set(names), value, is_tied(model))

    def write(self, new: NewValues, dtype: Dtype, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        config, model = self._config(), self._skeleton
        _copy_sizes(model.config, config)
        if is_tied(model) and not new.is_tied:
            model = copy.deepcopy(model)
            head = model.get_output_embeddings()
            head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        writer = WeightsWriter(WeightFiles(self.base), model, new, getattr(torch, dtype))
        writer.write(folder)

        for path in copied_files(self.base, self.head):
            shutil.copyfile(path, folder / path.name)
        roles = write_tokenizer(
            self._published_tokenizer, self.tokenizer, folder, needs_padding=self.head != "tokens"
        )
        if scores_sequences(self.head) or mapped_layout(self.base):
            config.architectures = [type(model).__name__]
        if not writer.stays_quantized:
            forget_stored_settings(config)
        if self.head == "tokens":
            self._set_for_generation(config)
            ids = {f"{role}_id": getattr(self.tokenizer, f"{role}_id") for role in roles}
            ids.pop("mask_token_id", None)
            write_generation_config(self.base, ids | {"eos_token_id": self.stop_ids}, folder)
        write_config(self.base, config, dtype, folder)

    @cached_property
    def _skeleton(self) -> PreTrainedModel:
        """The result's modules and shapes. Every checkpoint of a job shares it."""
        model = skeleton(self.base, self._config(), self.head)
        grow_embedding(model, self.embedding_rows)
        return model

    @cached_property
    def _published_tokenizer(self) -> PreTrainedTokenizerBase | None:
        return published_tokenizer(self.base)

    def _config(self) -> PreTrainedConfig:
        config = load_config(self.base, self.config_overrides)
        fit_head(config, self.head, self.tokenizer.pad_token_id)
        return config

    def _trained_names(self, names: list[str]) -> dict[str, str]:
        """Returns, for each name in the base's class, the one of `names` that stands for it."""
        renames, frozen = text_only_renames(self._skeleton, names), towers(self._skeleton)
        if self.trains_vision_tower:
            frozen = [name for name in frozen if name not in vision_modules(self._skeleton)]
        return {renamed(name, renames): name for name in names if not is_inside(name, frozen)}

    def _set_for_generation(self, config: PreTrainedConfig) -> None:
        is_new_stop = self.stop_ids[0] not in own_stop_ids([self.base], config)
        for part in (config, config.get_text_config()):
            if is_new_stop and (part is config.get_text_config() or "eos_token_id" in vars(part)):
                part.eos_token_id = self.stop_ids[0]
            if vars(part).get("use_cache") is False:  # as some trainers leave it
                part.use_cache = True


def copied_files(base: ModelSource, head: Head) -> list[Path]:
    """Returns the base's files, other than weights, that are copied into a whole model."""
    files = [path for path in sources.side_files(base) if path.name != DENOISER_FILE]
    if mapped_layout(base):  # it becomes one of transformers' own classes, with no code of its own
        return [path for path in files if path.name.upper().startswith(("LICENSE", "NOTICE"))]
    unused = "generation_config.json" if scores_sequences(head) else None
    return [path for path in files if path.name != unused]


def _copy_sizes(grown: PreTrainedConfig, config: PreTrainedConfig) -> None:
    for source, target in ((grown, config), (grown.get_text_config(), config.get_text_config())):
        vars(target).update({n: v for n, v in vars(source).items() if "vocab_size" in n})
