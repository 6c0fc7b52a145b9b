"""A job as its stages see it: its folders, loading its starting model, and saving its weights."""

import json
import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from core.data.images.store import IMAGES, ImageStore
from core.engine.images import ReadImage
from core.engine.ranks import Ranks
from core.errors import TuneryError
from core.folders import publish, seal
from core.models import sources
from core.models.config import load_config, skeleton
from core.models.heads import PEFT_TASKS
from core.models.integrity import check_adapter_files
from core.models.loading import SPREAD, load_base
from core.models.lora import adapter_head, outline_adapter
from core.models.processor import load_processor
from core.models.provenance import Provenance
from core.models.writing.configs import write_generation_config
from core.models.writing.diffusion import write_denoiser
from core.models.writing.weights import NewValues
from core.models.writing.whole_model import WholeModel
from core.protocol.tasks import JobTask
from core.spec.plan import Head, ModelSource, merged_start
from core.spec.weights import Dtype

_ALONE = Ranks()


class Job:
    def __init__(self, task: JobTask, ranks: Ranks = _ALONE) -> None:
        self.id, self.plan, self.spec = task.job_id, task.plan, task.plan.spec
        self.task, self.ranks = task, ranks
        self.device = task.plan.device.kind
        self.start_evidence = task.start_evidence
        self.trained_evidence = task.attempt_folder / "trained.pt"
        self.exports = task.exports
        self._merged_start = merged_start(task.job_folder)
        self._has_checked_adapter = False
        if self.device == "cuda":
            _check_gpu()
        self.tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            task.prepared / "tokenizer", trust_remote_code=self.plan.start.tokenizer.remote_code
        )

    @cached_property
    def images(self) -> ImageStore | None:
        """The images that the plan stored, or None if the rows have none."""
        if self.plan.images is None or self.spec.data is None:
            return None
        start, max_side = self.plan.start, self.spec.data.max_image_side
        config = load_config(start.base, start.config_overrides)
        return ImageStore(
            self.task.prepared / IMAGES,
            lambda: load_processor(start.base, self.tokenizer, config, max_side),
        )

    @property
    def read_image(self) -> ReadImage | None:
        return self.images.inputs if self.images else None

    @property
    def starts_from_merge(self) -> bool:
        return self.spec.trains and self.plan.start.adapter_use == "merge"

    @property
    def is_sharded(self) -> bool:
        return self.spec.resources.strategy == "sharded"

    @property
    def fits_one_device(self) -> bool:
        return self.spec.resources.strategy not in ("sharded", "layers")

    @property
    def placement(self) -> str:
        """The device that the model to train is loaded on. A sharded model is loaded on the CPU."""
        return self.device if self.fits_one_device else "cpu" if self.is_sharded else SPREAD

    @property
    def base(self) -> ModelSource:
        """The whole model that this job trains, or puts its adapter on."""
        if self.starts_from_merge:
            return self.own(self._merged_start)
        return self.plan.start.base

    def own(self, folder: Path) -> ModelSource:
        """Returns a whole model that this job wrote. It needs remote code if its base does."""
        return sources.local(folder, remote_code=self.plan.start.base.remote_code)

    def load(self, source: ModelSource | None = None, **changes: Any) -> PreTrainedModel:
        """Loads the base, or `source`, with the plan's settings and any `changes` to them."""
        settings: dict[str, Any] = {
            "dtype": self.plan.dtype,
            "device": self.device if self.fits_one_device else "cpu",
            "attention": self.plan.attention,
            "quantization": self.spec.quantization,
            "config_overrides": self.plan.start.config_overrides,
            "head": self.plan.start.head,
            "pad_id": self.tokenizer.pad_token_id,
        }
        return load_base(source or self.base, **(settings | changes))

    def load_under_start_adapter(self) -> PreTrainedModel:
        start, head = self.plan.start, adapter_head(self.start_adapter(), self.plan.start.base)
        return self.load(start.base, quantization=start.adapter_quantization, head=head)

    def start_adapter(self) -> Path:
        assert self.plan.start.adapter
        folder = sources.with_weights(self.plan.start.adapter)
        if not self._has_checked_adapter:  # the files may have changed since the plan checked them
            check_adapter_files(folder)
            self._has_checked_adapter = True
        return folder

    def write_merged_start(self) -> None:
        """Merges the adapter that the spec's `model` names into its base, unless already done.

        The result is this job's base.
        """
        if self._merged_start.is_dir():
            return
        staged = self.task.attempt_folder / "base"
        self.write_start_merged(staged, self.plan.dtype)
        seal(staged)
        publish(staged, self._merged_start)

    def write_start_merged(self, folder: Path, dtype: Dtype) -> None:
        """Writes the adapter that the spec's `model` names, merged into its own base."""
        start, adapter = self.plan.start, self.start_adapter()
        whole = self._whole_model(start.base, adapter_head(adapter, start.base))
        if self.spec.trains:  # this job's own new tokens are added when it loads the merge
            base = skeleton(start.base, load_config(start.base, start.config_overrides), whole.head)
            outline_adapter(base, adapter)
            whole = replace(whole, embedding_rows=base.config.get_text_config().vocab_size)
        merged = whole.merged_with(
            adapter, start.adapter_quantization, self.plan.dtype, self.device
        )
        self._save(whole, merged, dtype, folder, step=0)

    def write_merged(self, checkpoint: Path, folder: Path, step: int) -> None:
        """Writes the whole model that a checkpoint stands for, in the export's precision."""
        whole = self._whole_model(self.base, self.plan.start.head)
        if sources.is_adapter(checkpoint):
            quantization = self.spec.quantization
            values = whole.merged_with(checkpoint, quantization, self.plan.dtype, self.device)
        else:
            values = whole.stored_in(self.own(checkpoint))
        self._save(whole, values, self.plan.export_dtype, folder, step)

    def save_whole(
        self, model: PreTrainedModel, folder: Path, step: int, weights: Any = None
    ) -> None:
        """Saves a model with full weights. For a sharded model, pass its gathered `weights`."""
        whole = self._trained_model
        values = whole.trained_in(model, weights or model.state_dict())
        self._save(whole, values, "float32", folder, step)

    @cached_property
    def _trained_model(self) -> WholeModel:
        """What all checkpoints have in common, which is worked out once."""
        return self._whole_model(self.base, self.plan.start.head)

    def _whole_model(self, base: ModelSource, head: Head) -> WholeModel:
        vocabulary, overrides = self.plan.vocabulary, self.plan.start.config_overrides
        return WholeModel(
            base,
            head,
            overrides,
            self.tokenizer,
            vocabulary.embedding_rows,
            vocabulary.stop_ids,
            trains_vision_tower=self.spec.trains and self.spec.training.train_vision_tower,
        )

    def _save(
        self, whole: WholeModel, values: NewValues, dtype: Dtype, folder: Path, step: int
    ) -> None:
        whole.write(values, dtype, folder)
        if self.plan.diffusion and whole.head == "masks":  # not the merge of a causal parent
            write_denoiser(self.plan.diffusion, folder)
        is_quantized = self.spec.quantization is not None and step > 0
        self._record(
            step,
            full_weights=self.spec.trains and self.spec.lora is None,
            holds_qlora_update=self.plan.start.holds_qlora_update or is_quantized,
        ).write(folder)

    def save_adapter(self, model: Any, folder: Path, step: int, *, with_embeddings: bool) -> None:
        model.save_pretrained(folder, save_embedding_layers=with_embeddings)
        if self.plan.start.head == "tokens":
            write_generation_config(
                self.base, {"eos_token_id": self.plan.vocabulary.stop_ids}, folder
            )
        if self.plan.diffusion:
            write_denoiser(self.plan.diffusion, folder)
        self.tokenizer.save_pretrained(folder)
        for path in sources.cached_side_files(self.base) if self.plan.images else []:
            if path.name.endswith("processor_config.json"):  # for `AutoProcessor`
                shutil.copyfile(path, folder / path.name)
        (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card
        base = self.base
        # peft would name the folder in this worker's cache.
        pinned = {
            "base_model_name_or_path": base.name,
            "revision": None if base.is_local else base.revision,
            "task_type": PEFT_TASKS[self.plan.start.head],
        }
        config = folder / sources.ADAPTER_CONFIG
        settings = json.loads(config.read_text()) | pinned
        if settings["ensure_weight_tying"] and settings["modules_to_save"]:
            # peft ties the weights on loading only if this name is listed, and has just dropped it.
            settings["modules_to_save"] = sorted({*settings["modules_to_save"], "lm_head"})
        config.write_text(json.dumps(settings, indent=2))
        self._record(
            step,
            base=base,
            lora=self.spec.lora,
            quantization=self.spec.quantization,
            config_overrides=self.plan.start.config_overrides,
            holds_qlora_update=self.plan.start.holds_qlora_update,
        ).write(folder)

    def _record(self, step: int, **fields: Any) -> Provenance:
        start = self.plan.start
        return Provenance(
            job_id=self.id,
            step=step,
            algorithm=self.spec.algorithm.name,
            ancestors=start.ancestors,
            origin=start.origin,
            remote_code_of=start.remote_code_of,
            **fields,
        )


def _check_gpu() -> None:
    """Runs a kernel on the GPU, since `is_available` accepts a driver or GPU that is too old."""
    try:
        (torch.ones(1, device="cuda") + 1).item()
    except (AssertionError, RuntimeError) as error:
        if "out of memory" in str(error):
            raise
        raise TuneryError(
            f"torch {torch.__version__} on the worker cannot use its GPU ({str(error)[:200]}). "
            "Install a build that matches the driver and the GPU, or pass --devices cpu.",
            code="device_unavailable",
        ) from error
