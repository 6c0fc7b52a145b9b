"""Finds the model that a chat request names, and checks it without loading its weights."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from core.data.inference import Conversations
from core.data.vocabulary import TokenSettings, fit_vocabulary
from core.engine.sampler import check_can_sample
from core.errors import TuneryError, unsupported
from core.folders import MANIFEST, inside_roots, read_manifest, sha256_of
from core.models import hub_access, sources
from core.models.config import (
    IS_CLASSIFIER,
    context_length,
    load_config,
    own_stop_ids,
    sdpa_is_exact,
    skeleton,
)
from core.models.diffusion import DiffusionModel
from core.models.families import stored_denoiser
from core.models.loading import embedding_rows
from core.models.lora import outline_adapter
from core.models.quantization import stored_quantization
from core.models.resolving import ModelQuery, resolve_model, resolve_reward_model
from core.models.tokenizer import starting_tokenizer
from core.protocol.chat import ServingTask, Trained
from core.serving.bounds import bounded_memory
from core.serving.images import ModelImages
from core.sizing.shape import Shape
from core.spec.diffusion import Denoiser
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
    images: ModelImages
    base_key: str  # equal for models that one loaded base serves


class Finder:
    """Finds models by name, and caches the last few for as long as their files are unchanged."""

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
        hub_access.check_start(model.start)  # it may have been found for another user
        if trained and trained.parent.plan:
            hub_access.check_start(trained.parent.plan.start)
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
        images = ModelImages(start, outline, tokenizer, trained)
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
            images=images,
            base_key=_base_key(start),
        )

    def _start(self, name: str, trained: Trained | None, head: Head) -> Start:
        """Resolves the name to a reward model if `head` is "score", else to a generative model."""
        query = ModelQuery(name, trained.parent if trained else None)
        try:
            if head == "score":
                return resolve_reward_model(query, self._task.access)
            start = resolve_model(query, self._task.access).start
        except TuneryError as error:
            error.param = "model"
            raise
        if start.head == "labels":
            raise unsupported("model", f"'{name}' {IS_CLASSIFIER}.")
        if start.head == "score":
            raise unsupported(
                "model", f"'{name}' is a reward model, and writes no text. POST /v1/scores."
            )
        return start

    def _check_base(self, name: str, start: Start) -> None:
        base = start.base
        if not base.is_local:
            return
        if Path(base.name).is_relative_to(self._task.jobs_folder):
            self._check_whole(Path(base.name), f"The files of the base of {name}")
        else:  # the operator may have removed the folder from the allowed roots since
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
    """Drops a warning about training, which chat does not do."""


def _fit(
    name: str, start: Start, tokenizer: PreTrainedTokenizerBase, rows: int, stops: list[int]
) -> tuple[Vocabulary, Denoiser | None]:
    """Finds the template and stop tokens of a model that no job of this service has made."""
    if start.head == "tokens":
        return fit_vocabulary(tokenizer, TokenSettings(), rows, stops, _ignore), None
    model = DiffusionModel(ModelQuery(name), start, rows, tokenizer)
    vocabulary = fit_vocabulary(
        tokenizer, TokenSettings(), rows, stops, _ignore, "masks", model.family
    )
    return vocabulary, model.earlier or model.denoiser(vocabulary.stop_ids)


def _damage(folder: Path) -> str | None:
    """Says which file is damaged, if any. It skips the optimizer's state, which is large."""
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
    """Returns a key for the loaded base. It holds file times, as old fingerprints miss changes."""
    head = start.adapter if start.head == "score" else None  # a reward model stays loaded whole
    fields = {"base", "adapter_quantization", "config_overrides", "head"}
    return f"{start.model_dump_json(include=fields)} {head} {_stamp(_folders(start.base, head))}"


def _folders(*among: ModelSource | None) -> list[Path]:
    return [Path(source.name) for source in among if source and source.is_local]


def _stamp(folders: list[Path]) -> _Stamp:
    files = sorted(path for folder in folders for path in folder.glob("*") if path.is_file())
    stats = [(str(path), path.stat()) for path in files]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
