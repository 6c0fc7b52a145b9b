"""The export formats, by name.

To add one, put its name in `core.spec.job.Export`, and define `FORMAT` in `core/export/<name>.py`.
"""

from importlib import import_module
from typing import get_args

from core.errors import unsupported
from core.export.entry import ExportFormat
from core.spec.job import Export, JobSpec

FORMATS: dict[Export, ExportFormat] = {
    name: import_module(f"core.export.{name}").FORMAT for name in get_args(Export)
}


def choose_exports(spec: JobSpec) -> list[Export]:
    """Returns the exports that the spec lists, or the default ones. Its `lora` must be resolved.

    They are written in the order of `Export`, so a format can read the ones before it.
    """
    if spec.exports is None:
        usual = [n for n, each in FORMATS.items() if each.is_default and not each.refusal(spec)]
        return [*usual, "gguf"] if spec.gguf_quantization else usual
    for name in spec.exports:
        if reason := FORMATS[name].refusal(spec):
            raise unsupported("exports", reason)
    return [name for name in FORMATS if name in spec.exports]
