"""Estimating the most disk space that a job's checkpoints and exports take at one time."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from core.errors import TuneryError
from core.export.entry import ModelSizes
from core.export.formats import FORMATS
from core.fixes import propose
from core.models import sources
from core.models.probe import PROBE_TOKENS
from core.protocol.tasks import PlanTask
from core.sizing.memory import OPTIMIZER_BYTES, Load, trained_parameters
from core.sizing.shape import Shape
from core.spec.job import JobSpec, TrainingSpec
from core.spec.plan import ModelSource, Start
from core.spec.weights import DTYPE_BYTES

_FOLDER_BYTES = 2**16  # configs, the model card, the manifest and the random state
_TENSOR_BYTES = 2**11  # headers, for each of the base's tensors, its adapters and their optimizer


def side_bytes(start: Start, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    """Returns the size of all but the numbers in a checkpoint or an export."""
    files = {path.name: path.stat().st_size for path in sources.cached_side_files(start.base)}
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        written = len(backend.to_str(pretty=True).encode())
        files["tokenizer.json"] = max(written, files.get("tokenizer.json", 0))
    return sum(files.values()) + _FOLDER_BYTES + _TENSOR_BYTES * len(model.state_dict())


def disk_needed(
    spec: JobSpec, start: Start, shape: Shape, load: Load, steps: int, side: int, task: PlanTask
) -> int:
    """Returns the estimate, or refuses a job that the disk has no room for."""
    needed = 0
    if spec.makes_model:
        sizes = _model_sizes(start, shape, load, side, task)
        needed = _training_bytes(spec, start, load, steps, sizes)
        needed += sum(FORMATS[name].size(spec, sizes) for name in spec.exports or [])
    if needed > task.free_disk_bytes:
        raise TuneryError(
            (
                f"Checkpoints and exports need about {needed / 2**30:.2f} GiB, and the disk "
                f"under TUNERY_HOME has {task.free_disk_bytes / 2**30:.2f} GiB free. Delete "
                "old jobs, lower training.keep_checkpoints, or set "
                + propose("exports", ["adapter"])
                + "."
            ),
            code="disk_full",
        )
    return needed


def _model_sizes(start: Start, shape: Shape, load: Load, side: int, task: PlanTask) -> ModelSizes:
    # Training a tied head apart from its embedding gives the merge a matrix more.
    untied = shape.outputs * shape.hidden if load.adapter and load.adapter.trains_head else 0
    hosts = [device.host_memory_bytes for device in task.devices if device.kind == "cuda"]
    return ModelSizes(
        shape=shape,
        parameters=shape.parameters + untied,
        adapter_parameters=load.adapter.parameters if load.adapter else 0,
        unloaded_bytes=_unloaded_bytes(start.base, shape),
        side_bytes=side,
        host_memory_bytes=min(filter(None, hosts), default=None),
    )


def _training_bytes(spec: JobSpec, start: Start, load: Load, steps: int, sizes: ModelSizes) -> int:
    """Returns the most that checkpoints and a job's other working files take."""
    shape = sizes.shape
    trained = trained_parameters(shape, load)
    weights = sizes.adapter if load.adapter else sizes.whole_model(4)
    evidence = 4 * PROBE_TOKENS * shape.outputs  # what the export check compares with
    if load.tower:
        evidence += evidence // 4 + load.tower.pixel_bytes
    checkpoint = weights + trained * OPTIMIZER_BYTES[load.optimizer]
    checkpoint += evidence if spec.training.keep_best else 0
    total = _checkpoints_at_once(spec.training, steps) * checkpoint + 2 * evidence
    if load.reference == "adapter":
        total += 4 * trained
    if spec.trains and start.adapter_use == "merge":
        total += sizes.whole_model(DTYPE_BYTES[load.dtype])
    return int(total)


def _checkpoints_at_once(training: TrainingSpec, steps: int) -> int:
    every = training.checkpoint_every
    written = -(-steps // every) + 2 if every else steps  # the clock or a pause adds some
    # One more than is kept: the newest is whole before the oldest goes.
    count = min(written, training.keep_checkpoints + 1)
    if training.keep_best:  # the best, and the best before it
        count = training.keep_checkpoints + 3
    return min(steps, count + training.keep_epochs)


def _unloaded_bytes(base: ModelSource, shape: Shape) -> int:
    """Returns the size of the tensors that transformers ignores and a whole model still copies."""
    return max(sources.weight_bytes(base) - shape.parameters * shape.stored_bytes, 0)
