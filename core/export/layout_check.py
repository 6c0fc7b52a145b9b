"""Comparing a merged model's class, config, tensor names and files with those of its base."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from core.models import sources
from core.models.config import load_config, mapped_layout
from core.models.heads import sequence_head
from core.models.quantization import stored_settings
from core.models.weight_files import WeightFiles
from core.models.writing.configs import read_json
from core.models.writing.whole_model import copied_files
from core.spec.objective import scores_sequences
from core.spec.plan import ModelSource, Plan

# The config's fields that any job may change, and those that a new head changes.
_FREE = {"dtype", "torch_dtype", "eos_token_id", "use_cache", "tie_word_embeddings"}
_OF_SCORES = {"architectures", "id2label", "label2id", "pad_token_id", "problem_type"}
_OF_HEAD = {
    "tokens": set(),
    "score": _OF_SCORES,
    "labels": _OF_SCORES,
    "masks": {"is_causal"},
}


def layout_faults(base: ModelSource, export: ModelSource, plan: Plan) -> Iterator[str]:
    """Yields each way in which the export is not the published model with new values."""
    folder, head = Path(export.name), plan.start.head
    for path in copied_files(base, head):
        if not (folder / path.name).is_file():
            yield f"lacks the base's {path.name}"
    config = load_config(base, {})
    if not mapped_layout(base):  # such a base is exported as a transformers class
        yield from _config_faults(base, folder, plan)
    if scores_sequences(head) and not sequence_head(config):
        return  # the new head replaces the tensors of the old ones
    before, after = WeightFiles(base).pieces, WeightFiles(export).pieces
    if missing := sorted(before.keys() - after.keys()):
        yield f"lacks {len(missing)} of the base's tensors, such as {missing[0]}"
    added = sorted(after.keys() - before.keys())
    exported = load_config(export, {})
    is_untied = _is_tied(config) and not _is_tied(exported)
    if len(added) > is_untied:
        yield f"has {len(added)} tensors that the base lacks, such as {added[0]}"
    if stored_settings(exported) and all(len(p) == 1 for p in after.values()):
        yield "says in its config that it is quantised, and is not"


def _is_tied(config: Any) -> bool:
    return any(vars(part).get("tie_word_embeddings") for part in (config, config.get_text_config()))


def _config_faults(base: ModelSource, folder: Path, plan: Plan) -> Iterator[str]:
    before = dict(_flattened(read_json(sources.small_files(base) / "config.json")))
    after = dict(_flattened(read_json(folder / "config.json")))
    free = _FREE | _OF_HEAD[plan.start.head] | {"quantization_config"}
    # A config override may be written under another key, and loading the export has already shown
    # that it applies. So with overrides, only the model's class is compared.
    is_overridden = plan.start.config_overrides.keys() - free
    paths = [("architectures",), ("model_type",)] if is_overridden else before
    for path in paths:
        is_free = not free.isdisjoint(path) or "vocab_size" in path[-1]
        if not is_free and after.get(path) != before.get(path):
            name = ".".join(path)
            yield f"has {name} = {after.get(path)!r} in its config, and the base {before[path]!r}"


def _flattened(fields: dict[str, Any], *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, *path, name)
        else:
            yield (*path, name), value
