"""Runs llama.cpp's converter on a model's folder, and reads the settings of a GGUF file.

The converter runs in the stage's own process, which has imported torch and transformers already.
"""

import copy
import json
import logging
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from core.export.llama_cpp.programs import LlamaCpp
from core.models.writing.configs import Fields, read_json

_SETTINGS_FILES = ("config.json", "tokenizer_config.json")


class ConversionFailed(Exception):
    """The converter cannot convert a model. The message gives its reason."""


def link_model(model: Path, folder: Path, template: Any, *, remote_code: bool) -> None:
    """Fills a new folder with links to a model's files, as the converter is to see them.

    For some architectures the converter runs the repository's own code without asking. So unless
    the operator allows that, the folder neither holds nor names any.
    """
    folder.mkdir()
    for path in model.iterdir():
        is_code = path.suffix == ".py" and not remote_code
        if path.is_file() and not is_code and path.name not in (*_SETTINGS_FILES, "README.md"):
            (folder / path.name).symlink_to(path.absolute())
    config, tokenizer_config = (read_json(model / name) for name in _SETTINGS_FILES)
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    tokenizer_config["chat_template"] = template
    for name, fields in zip(_SETTINGS_FILES, (config, tokenizer_config), strict=True):
        kept = {key: value for key, value in fields.items() if remote_code or key != "auto_map"}
        (folder / name).write_text(json.dumps(kept))


def convert(llama_cpp: LlamaCpp, model: Path, output: Path, *options: str) -> None:
    """Converts the model, with these options of `convert_hf_to_gguf.py`."""
    _add_to_path(llama_cpp)
    # With a handler in place, the converter does not turn on its log of every tensor.
    errors, arguments = BufferingHandler(capacity=1000), sys.argv
    errors.setLevel(logging.ERROR)
    logging.root.addHandler(errors)
    try:
        if "--mmproj" not in options and _can_drop_draft_layers(model):
            options = (*options, "--no-mtp")
        sys.argv = [str(llama_cpp.converter), str(model), f"--outfile={output}", *options]
        with _reading_published_settings(model):
            runpy.run_path(str(llama_cpp.converter), run_name="__main__")
    except SystemExit as error:
        reasons = [record.getMessage() for record in errors.buffer]
        raise ConversionFailed(" ".join(reasons) or f"exit code {error.code}") from error
    except MemoryError:
        raise
    except Exception as error:
        traceback.print_exc()
        raise ConversionFailed(f"{type(error).__name__}: {str(error)[:300]}") from error
    finally:
        sys.argv = arguments
        logging.root.removeHandler(errors)


def _can_drop_draft_layers(model: Path) -> bool:
    """Whether the converter can leave out this architecture's multi-token-prediction layers.

    They were not trained with the rest, and many versions of Ollama and llama.cpp refuse them.
    """
    conversion = import_module("conversion")
    settings = conversion.ModelBase.load_hparams(model, False)
    architecture = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
    model_class = conversion.get_model_class(architecture)
    # Later versions of the converter declare it. The pinned one can do it only for Qwen3.5.
    return bool(getattr(model_class, "supports_mtp_export", "Qwen3_5" in model_class.__name__))


@contextmanager
def _reading_published_settings(model: Path) -> Iterator[None]:
    """Gives the converter the fields of config.json that transformers drops as it loads the file.

    The converter reads the config through transformers, whose newer versions turn published fields,
    such as Gemma 4's `global_head_dim`, into others that the converter does not know.
    """
    base = import_module("conversion").ModelBase
    load, published = base.load_hparams, read_json(model / "config.json")

    def load_all(*arguments: Any, **options: Any) -> Fields:
        return _with_dropped(load(*arguments, **options), published)

    base.load_hparams = staticmethod(load_all)
    try:
        yield
    finally:
        base.load_hparams = staticmethod(load)


def _with_dropped(loaded: Fields, published: Fields) -> Fields:
    for name, value in published.items():
        if isinstance(value, dict) and isinstance(loaded.get(name), dict):
            _with_dropped(loaded[name], value)
        loaded.setdefault(name, copy.deepcopy(value))
    return loaded


def model_settings(llama_cpp: LlamaCpp, file: Path) -> Fields:
    """Returns what a GGUF file says of its architecture, such as `llama.rope.freq_base`."""
    _add_to_path(llama_cpp)
    fields = import_module("gguf").GGUFReader(file).fields
    prefix = fields["general.architecture"].contents() + "."
    return {name: field.contents() for name, field in fields.items() if name.startswith(prefix)}


def tensor_widths(llama_cpp: LlamaCpp, file: Path) -> dict[str, int]:
    _add_to_path(llama_cpp)
    return {t.name: int(t.shape[0]) for t in import_module("gguf").GGUFReader(file).tensors}


def _add_to_path(llama_cpp: LlamaCpp) -> None:
    for folder in (llama_cpp.folder, llama_cpp.folder / "gguf-py"):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
