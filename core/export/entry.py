"""What an export format declares. Each format is one `ExportFormat`, in a file of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from core.protocol.tasks import Access
from core.sizing.shape import Shape
from core.spec.job import JobSpec
from core.spec.plan import Head, Plan
from core.spec.report import ExportCheck
from core.workspace.evidence import Evidence
from core.workspace.job import Job


@dataclass(frozen=True)
class ModelSizes:
    """What the plan knows about the size of a job's result."""

    shape: Shape
    parameters: int  # of the whole model, with a head that training has untied
    adapter_parameters: int
    unloaded_bytes: int  # of tensors that transformers ignores, and that a whole model still copies
    side_bytes: int  # of the tokenizer, the configs and the other small files
    host_memory_bytes: int | None  # of the smallest GPU box that may run the job

    def whole_model(self, bytes_each: float) -> int:
        """Returns the size of the whole model at this many bytes for each parameter."""
        return int(self.parameters * bytes_each) + self.unloaded_bytes + self.side_bytes

    @property
    def adapter(self) -> int:
        return 4 * self.adapter_parameters + self.side_bytes


@dataclass(frozen=True)
class Usage:
    """What a model card says about one export."""

    summary: str  # such as "A LoRA adapter"
    library: str  # the hub's `library_name`
    snippet: str  # loads the export from the current folder, and runs it once
    language: str = "python"


@dataclass(frozen=True)
class ExportFormat:
    # Writes the export of the weights (the first path) into a new folder (the second).
    write: Callable[[Job, Path, Path], None]
    # Reloads the folder, in a fresh process, and compares it with what the starting and the
    # trained model gave. It raises `check.failed` if the export must not be published.
    check: Callable[[Job, Path, Evidence, Evidence], ExportCheck]
    # Returns the most disk space that writing and checking take, in bytes.
    size: Callable[[JobSpec, ModelSizes], int]
    usage: Callable[[Job], Usage]
    # Says why a job cannot have this export, or returns None. The spec's `lora` is resolved.
    refusal: Callable[[JobSpec], str | None] = lambda _: None
    # Whether a job that can have this export gets it when its spec lists none.
    is_default: bool = False
    # Says how to keep more of the fine-tune, if little of it survived.
    advice: Callable[[JobSpec], str] = lambda _: "Train more, or use the adapter."
    # These two raise an error in the plan if the model cannot be exported. The first is quick, and
    # runs before the data is read. The second gets the finished plan and the job's tokenizer.
    check_start: Callable[[Head, Access], None] = lambda *_: None
    try_out: Callable[[Plan, PreTrainedTokenizerBase, Access], None] = lambda *_: None
