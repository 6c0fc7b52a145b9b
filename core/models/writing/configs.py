"""An export's config.json and generation_config.json: the base's, with only the job's changes.

transformers would write them again in its own newest form, which other programs misread. Ollama,
for one, finds no `rope_theta` inside `rope_parameters`.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from core.models import sources
from core.models.config import load_config, mapped_layout
from core.spec.plan import ModelSource

Fields = dict[str, Any]
GENERATION_CONFIG = "generation_config.json"
_NOT_SETTINGS = {"transformers_version", "_name_or_path", "dtype"}


def read_json(path: Path) -> Fields:
    fields: Fields = json.loads(path.read_bytes())
    return fields


def edit_json(path: Path, edit: Callable[[Fields], None]) -> None:
    """Applies `edit` to a JSON file. If that changes nothing, the file is not rewritten."""
    fields = read_json(path)
    edit(fields)
    if fields != read_json(path):
        path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_config(base: ModelSource, config: PreTrainedConfig, dtype: str, folder: Path) -> None:
    """Makes the folder's copy of the base's config.json load as `config` does."""
    path, wanted = folder / "config.json", settings_of(config)
    if not mapped_layout(base):
        published = settings_of(load_config(base, {}))
        edit_json(path, lambda fields: _apply_changes(fields, published, wanted))
    if mapped_layout(base) or settings_of(type(config).from_json_file(path)) != wanted:
        # The base's config format cannot express one of the changes, so write transformers' own.
        config.to_json_file(path)
    edit_json(path, lambda fields: _set_dtype(fields, dtype, is_top=True))


def settings_of(config: PreTrainedConfig) -> Fields:
    """Returns every field with its value, as JSON has it, however the file spelled them."""

    def cleaned(fields: Fields) -> Fields:
        return {name: value for name, value in fields.items() if name not in _NOT_SETTINGS}

    settings: Fields = json.loads(config.to_json_string(use_diff=False), object_hook=cleaned)
    return settings


def _apply_changes(fields: Fields, before: Fields, after: Fields) -> None:
    for name in before.keys() - after.keys():
        fields.pop(name, None)
    for name, value in after.items():
        if name in before and value == before[name]:
            continue
        if isinstance(value, dict) and "model_type" in value and fields.get(name):
            _apply_changes(fields[name], before[name], value)
        elif name == "rope_parameters" and name not in fields and "rope_theta" in (value or {}):
            scaling = dict(value)
            fields["rope_theta"] = scaling.pop("rope_theta")
            fields["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
        else:
            fields[name] = value


def _set_dtype(fields: Fields, dtype: str, *, is_top: bool) -> None:
    named = [name for name in ("dtype", "torch_dtype") if fields.get(name)]
    fields |= dict.fromkeys(named or (["dtype"] if is_top else []), dtype)
    for part in fields.values():
        if isinstance(part, dict) and "model_type" in part:
            _set_dtype(part, dtype, is_top=False)


def write_generation_config(base: ModelSource, token_ids: Fields, folder: Path) -> None:
    """Writes the base's settings for generation, with the job's stop tokens and other ids."""
    path, own = folder / GENERATION_CONFIG, sources.small_files(base) / GENERATION_CONFIG
    if own.is_file():
        path.write_bytes(own.read_bytes())
    else:
        GenerationConfig.from_model_config(load_config(base, {})).to_json_file(path)
        edit_json(path, lambda fields: fields.update(_from_model_config=False))

    def edit(fields: Fields) -> None:
        for name, ids in token_ids.items():
            if _as_set(ids) != _as_set(fields.get(name)):
                fields[name] = ids
        if fields.get("use_cache") is False:  # as some trainers leave it
            fields["use_cache"] = True

    edit_json(path, edit)


def _as_set(ids: Any) -> set[int]:
    return set(ids if isinstance(ids, list) else [ids])
