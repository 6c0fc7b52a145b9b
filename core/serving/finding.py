"""What a model's name stands for, checked without loading its weights."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from core.data.inference import Conversations
from core.data.vocabulary import fit_vocabulary
from core.engine.sampler import check_can_sample
from core.errors import TuneryError
from core.folders import MANIFEST, inside_roots, read_manifest, sha256_of
from core.models import sources
from core.models.config import (
    IS_DIFFUSION,
    context_length,
    load_config,
    own_stop_ids,
    sdpa_is_exact,
    skeleton,
)
from core.models.families import stored_denoiser
from core.models.loading import embedding_rows
from core.models.lora import outline_adapter
from core.models.quantization import stored_quantization
from core.models.tokenizer import starting_tokenizer
from core.planning.diffusion import DiffusionPlanner
from core.planning.grading import find_reward_model
from core.planning.lineage import resolve_lineage
from core.protocol.chat import ServingTask, Trained
from core.protocol.tasks import PlanTask
from core.serving.bounds import bounded_memory
from core.sizing.shape import Shape
from core.spec.diffusion import Denoiser
from core.spec.graders import RewardModelGrader
from core.spec.job import JobSpec
from core.spec.plan import Head, ModelSource, Start
from core.spec.vocabulary import Vocabulary
from core.spec.weights import Attention, Dtype, EightBit, FourBit

REMEMBERED = 8
_TRAINING_STATE = (".pt", ".pth")
_Stamp = list[tuple[str, int, int, int]]


@dataclass
class Model:
    start: Start
    tokenizer: PreTrainedTokenizerBase
    shape: Shape
    context: int | None
    attention: Attention
    quantization: FourBit | EightBit | None
    trained_dtype: Dtype | None
    adapter_bytes: int
    embedding_rows: int
    stop_ids: list[int]
    conversations: Conversations | None  # None for a reward model
    denoiser: Denoiser | None  # for a diffusion model
    base_key: str  # equal for models that one loaded base serves


class Finder:
    """Remembers the last few models, for as long as their folders stay as they were."""

    def __init__(self, task: ServingTask) -> None:
        self._task = task
        self._known: OrderedDict[object, tuple[Model, _Stamp]] = OrderedDict()
        self._whole: dict[Path, _Stamp] = {}

    def find(self, name: str, trained: Trained | None, head: Head) -> Model:
        key = (name, trained and trained.model_dump_json(), head)
        model, stamp = self._known.pop(key, (None, None))
        if model is None or stamp != _stamp(_folders(model.start.base, model.start.adapter)):
            model = self._read(name, trained, head)
        self._known[key] = model, _stamp(_folders(model.start.base, model.start.adapter))
        if len(self._known) > REMEMBERED:
            self._known.popitem(last=False)
        return model

    def _read(self, name: str, trained: Trained | None, head: Head) -> Model:
        if trained:
            self._check_whole(trained.parent.weights, f"The files of {name}")
        start = self._start(name, trained, head)
        self._check_base(name, start)
        config = load_config(start.base, start.config_overrides)
        head = start.head
        outline, tokenizer = skeleton(start.base, config, head), starting_tokenizer(start)
        shape, rows, adapter_bytes = Shape.of(outline), embedding_rows(outline), 0
        attention: Attention = "sdpa" if sdpa_is_exact(outline) else "eager"
        if head == "tokens":
            check_can_sample(outline)
        if start.adapter:
            wrapped = outline_adapter(outline, sources.with_weights(start.adapter))
            rows = wrapped.config.get_text_config().vocab_size
            adapter_bytes = 4 * (sum(p.numel() for p in wrapped.parameters()) - shape.parameters)
        conversations, stop_ids, denoiser = None, [], None
        if head != "score":
            stops = own_stop_ids([s for s in (start.adapter, start.base) if s], config)
            if trained:
                vocabulary, system_prompt = trained.vocabulary, trained.system_prompt
                denoiser = stored_denoiser(trained.parent.weights)
            else:
                with bounded_memory():  # it runs the template
                    vocabulary, denoiser = _fit(name, start, tokenizer, rows, stops)
                system_prompt = None
            conversations = Conversations(tokenizer, vocabulary, system_prompt)
            rows, stop_ids = max(rows, vocabulary.embedding_rows), vocabulary.stop_ids
        return Model(
            start=start,
            tokenizer=tokenizer,
            shape=shape,
            context=context_length(config),
            attention=attention,
            quantization=start.adapter_quantization or stored_quantization(config),
            trained_dtype=trained.dtype if trained else None,
            adapter_bytes=adapter_bytes,
            embedding_rows=rows,
            stop_ids=stop_ids,
            conversations=conversations,
            denoiser=denoiser,
            base_key=_base_key(start),
        )

    def _start(self, name: str, trained: Trained | None, head: Head) -> Start:
        """The very weights that a further job would start from."""
        parent = trained.parent.model_copy(update={"merged": None}) if trained else None
        task = PlanTask(
            spec={},
            parent=parent,
            reward_models={name: parent} if parent else {},
            access=self._task.access,
            devices=self._task.devices,
            free_disk_bytes=0,
        )
        try:
            if head == "score":
                return find_reward_model(RewardModelGrader(type="reward_model", model=name), task)
            return _writer(name, task)
        except TuneryError as error:
            error.param = "model"
            if "is a reward model" in error.message:
                error.message = f"'{name}' is a reward model, and writes no text. POST /v1/scores."
            raise

    def _check_base(self, name: str, start: Start) -> None:
        base = start.base
        if not base.is_local:
            return
        if Path(base.name).is_relative_to(self._task.jobs_folder):
            self._check_whole(Path(base.name), f"The files of the base of {name}")
        else:  # the operator may have closed the folder since a job trained on it
            inside_roots(base.name, self._task.access.model_roots, "TUNERY_MODEL_ROOTS", "model")
        if not sources.has_fingerprint(Path(base.name), base.revision):
            raise TuneryError(
                f"The adapter of {name} was made for another base: the files in {base.name} have "
                "changed since. Put them back, or use the job's merge.",
                code="adapter_mismatch",
                param="model",
            )

    def _check_whole(self, folder: Path, what: str) -> None:
        stamp = _stamp([folder])
        if self._whole.get(folder) != stamp and (damage := _damage(folder)):
            raise TuneryError(
                f"{what} are missing or damaged: in {folder.name}, {damage}. Restore them from a "
                "backup, or name another checkpoint.",
                code="model_damaged",
                param="model",
            )
        self._whole[folder] = stamp


def _ignore(warning: str) -> None:
    """A plan's warnings are about training."""


def _spec_of(name: str, algorithm: str = "sft") -> JobSpec:
    data = {"train": {"sample": "tickets"}}
    return JobSpec.model_validate({"model": name, "algorithm": algorithm, "data": data})


def _writer(name: str, task: PlanTask) -> Start:
    """A causal model stays causal, and a diffusion model is taken as one."""
    try:
        return resolve_lineage(_spec_of(name), task, _ignore).start
    except TuneryError as error:
        if IS_DIFFUSION not in error.message:
            raise
    return resolve_lineage(_spec_of(name, "diffusion"), task, _ignore).start


def _fit(
    name: str, start: Start, tokenizer: PreTrainedTokenizerBase, rows: int, stops: list[int]
) -> tuple[Vocabulary, Denoiser | None]:
    """As a plan would, for a model that no job of this service has made."""
    if start.head == "tokens":
        return fit_vocabulary(tokenizer, _spec_of(name), rows, stops, _ignore), None
    spec = _spec_of(name, "diffusion")
    masks = DiffusionPlanner(spec, start, rows, tokenizer)
    vocabulary = fit_vocabulary(tokenizer, spec, rows, stops, _ignore, "masks", masks.family)
    return vocabulary, masks.earlier or masks.finish(spec, vocabulary, None, _ignore)


def _damage(folder: Path) -> str | None:
    """Of what inference reads. An optimizer's state can be twice the size of the weights."""
    try:
        files = read_manifest(folder).files
    except (OSError, ValueError):
        return f"{MANIFEST} is missing or unreadable"
    for name, expected in files.items():
        if name.endswith(_TRAINING_STATE):
            continue
        if not (folder / name).is_file():
            return f"{name} is missing"
        if sha256_of(folder / name) != expected.sha256:
            return f"{name} does not match its checksum"
    return None


def _base_key(start: Start) -> str:
    """Returns what names a loaded base. An old fingerprint misses changes, so times count too."""
    head = start.adapter if start.head == "score" else None  # a reward model stays loaded whole
    fields = {"base", "adapter_quantization", "config_overrides", "head"}
    return f"{start.model_dump_json(include=fields)} {head} {_stamp(_folders(start.base, head))}"


def _folders(*among: ModelSource | None) -> list[Path]:
    return [Path(source.name) for source in among if source and source.is_local]


def _stamp(folders: list[Path]) -> _Stamp:
    files = sorted(path for folder in folders for path in folder.glob("*") if path.is_file())
    stats = [(str(path), path.stat()) for path in files]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
