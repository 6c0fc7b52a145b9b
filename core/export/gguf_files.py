"""The paths of a GGUF export's files."""

from pathlib import Path

from core.workspace.job import Job

PROJECTOR = "mmproj.gguf"
TEMPLATE = "chat_template.jinja"


def model_file(job: Job) -> str:
    return f"model-{job.spec.gguf_type}.gguf"


def work_folder(job: Job) -> Path:
    """Returns the folder of the files that writing leaves for the check. It is not published."""
    return job.task.attempt_folder / "gguf-work"


def unquantized_file(job: Job) -> Path:
    return work_folder(job) / "unquantized.gguf"
