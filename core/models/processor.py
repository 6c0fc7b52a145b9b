"""Loads a model's own processor, which turns an image into tensors and into placeholder tokens."""

import copy
import inspect
import math
import sys
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from core.errors import TuneryError
from core.models import sources
from core.spec.plan import ModelSource

_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_REMEMBERED_SIZES = 65_536


class Expansion(NamedTuple):
    """What a processor writes in place of one image's placeholder."""

    text: str
    slots: int  # how many of its tokens take one of the image's features


class ImageProcessor:
    """transformers' processor, applied to one image at a time.

    `settings` are the arguments that keep it within `max_side`.
    """

    def __init__(self, processor: Any, slot_id: int, max_side: int | None) -> None:
        self.processor, self.slot_id = processor, slot_id
        self.placeholder = str(processor.image_token)  # what the chat template writes for an image
        self.settings = _bounded(processor.image_processor, max_side) if max_side else {}
        self.expansion = lru_cache(_REMEMBERED_SIZES)(self._expansion)

    def inputs(self, picture: Image.Image) -> dict[str, torch.Tensor]:
        """Returns the model's inputs for one image, without those that have a value per token."""
        made = self._run(picture)
        return {
            name: value
            for name, value in made.items()
            if name not in _PER_TOKEN and isinstance(value, torch.Tensor)
        }

    def _expansion(self, size: tuple[int, int]) -> Expansion:
        """Returns the tokens of an image of this width and height, which alone decide them."""
        quick = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}
        made = self._run(Image.new("RGB", size), **quick)
        [ids] = made["input_ids"].tolist()
        text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Expansion(sys.intern(text), ids.count(self.slot_id))  # Many sizes share one text.

    def _run(self, picture: Image.Image, **more: Any) -> Any:
        return self.processor(
            text=[self.placeholder],
            images=[[picture]],
            add_special_tokens=False,
            return_tensors="pt",
            **self.settings,
            **more,
        )


def load_processor(
    source: ModelSource,
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    max_side: int | None,
) -> ImageProcessor:
    """Loads the processor that the model's files describe, without its video and audio parts."""
    try:
        # Some processors add tokens to the tokenizer that they are given.
        processor = _for_images_only(source, copy.deepcopy(tokenizer), config)
        return ImageProcessor(processor, config.image_token_id, max_side)
    except (TuneryError, MemoryError):
        raise
    except Exception as error:
        raise TuneryError(
            f"The image processor of '{source.name}' cannot be loaded "
            f"({type(error).__name__}: {str(error).strip()[:300]}). The model needs its "
            "preprocessor_config.json or processor_config.json, for a processor that transformers "
            "has. Add those files, or choose another model.",
            code="unsupported_model",
            param="model",
        ) from error


def _for_images_only(
    source: ModelSource, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> Any:
    """Builds the processor from its parts. `AutoProcessor` would need torchvision for video."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    folder = sources.small_files(source)
    # Pillow is used even where torchvision is installed, so that all workers see the same pixels.
    images = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    stored, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    name = stored.get("processor_class")
    whole = getattr(transformers, name) if name else transformers.PROCESSOR_MAPPING[type(config)]
    if getattr(whole, "is_dummy", False):
        whole = _without_torchvision(whole)

    class ForImagesOnly(whole):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> None:
            """Accepts None for the parts that are left out."""

    accepted = inspect.signature(whole.__init__).parameters
    arguments = {name: value for name, value in stored.items() if name in accepted}
    arguments |= dict.fromkeys(whole.get_attributes())
    return ForImagesOnly(**arguments | {"image_processor": images, "tokenizer": tokenizer})


def _without_torchvision(stand_in: type) -> Any:
    """Imports a processor that transformers has replaced by a stand-in, for lack of torchvision.

    Such a processor (Pixtral's is one) only imports helpers from its torchvision image processor.
    The Pillow image processor has the same helpers, and is given to it instead.
    """
    package = stand_in.__module__.rpartition(".")[0]
    family = package.rpartition(".")[2]
    with_torchvision = f"{package}.image_processing_{family}"
    sys.modules[with_torchvision] = import_module(f"{package}.image_processing_pil_{family}")
    try:
        return getattr(import_module(stand_in.__module__), stand_in.__name__)
    finally:
        del sys.modules[with_torchvision]


def _bounded(images: Any, side: int) -> dict[str, Any]:
    """Returns the settings that keep an image processor from enlarging an image beyond `side`.

    Scaling the image down is not enough, since many processors scale it up again to fill their
    budget of tiles or tokens. Each kind of budget has a setting of its own.
    """
    if own := getattr(images, "max_soft_tokens", None):  # one of a few budgets, as in Gemma 4
        wanted = side**2 / (images.patch_size * images.pooling_kernel_size) ** 2
        budgets = sorted(getattr(inspect.getmodule(images), "_SUPPORTED_SOFT_TOKENS", [own]))
        fitting = [budget for budget in budgets if budget <= wanted] or budgets[:1]
        return {"max_soft_tokens": min(own, fitting[-1])}
    size = {name: value for name, value in dict(images.size or {}).items() if value is not None}
    if "longest_edge" in size:
        most = side**2 if hasattr(images, "merge_size") else side  # Qwen's "edges" are areas.
        return {"size": {name: min(value, most) for name, value in size.items()}}
    if "height" in size and getattr(images, "max_patches", None):  # tiles, as in InternVL
        return {"max_patches": min(images.max_patches, math.ceil(side / size["height"]) ** 2)}
    return {}
