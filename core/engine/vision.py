"""Giving images to a model's forward pass, through the model's own methods.

The vision tower encodes one image at a time, so an image's features do not depend on the others in
its batch. The backbone takes the features as `mm_encoder_outputs`, and puts them in the slots.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.utils._pytree import tree_leaves, tree_map
from transformers.utils import ModelOutput

from core.engine.images import Images, PlacedImage
from core.engine.layers import faster_forward
from core.engine.patching import applied
from core.engine.ranks import Ranks
from core.engine.sharding import local
from core.models.heads import unwrapped
from core.models.vision import (
    Tensors,
    for_tower,
    named_by,
    token_types,
    vision_modules,
    vision_parameters,
)

# A frozen tower's latest features are kept in the host's memory, up to this size.
MOST_KEPT_BYTES = 512 * 2**20
_UNPROJECTED = ("last_hidden_state", "hidden_states", "attentions")
_Key = tuple[str, bool]  # an image's key, and whether the tower's adapter was turned off


@dataclass(frozen=True)
class _Encoded:
    features: dict[str, Any]  # the fields of the tower's output that the language model reads
    output_class: type[ModelOutput]
    grid: Tensors  # what the model needs of the image to number its positions


class _Latest:
    """Encoded images up to a size in all. Those that were used longest ago are dropped."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[_Key, _Encoded] = OrderedDict()
        self._bytes = 0

    def get(self, key: _Key, make: Callable[[], _Encoded]) -> _Encoded:
        if key not in self.by_key:
            self.by_key[key] = make()
            self._bytes += _size(self.by_key[key])
        self.by_key.move_to_end(key)
        while self._bytes > MOST_KEPT_BYTES and len(self.by_key) > 1:
            self._bytes -= _size(self.by_key.popitem(last=False)[1])
        return self.by_key[key]


class _KeptFeatures:
    """The features of the images that a frozen tower encoded last.

    The tower always runs in the same way here, so a resumed job, which starts with none kept,
    computes the same values.
    """

    def __init__(self, model: Any) -> None:
        self._towers = [model.get_submodule(name) for name in vision_modules(model)]
        modules = [m for tower in self._towers for m in tower.modules()]
        faster = ((m, faster_forward(m)) for m in modules if not hasattr(m, "_hf_hook"))
        self._patches = [(vars(m), "forward", forward) for m, forward in faster if forward]
        self.weights = _weights_of_tower(model)
        self._adapted = [module for module in modules if isinstance(module, BaseTunerLayer)]
        self.latest = _Latest()

    def peek(self, image: PlacedImage) -> _Encoded | None:
        return self.latest.by_key.get(self._key(image))

    def _key(self, image: PlacedImage) -> _Key:
        """A reference policy may turn off an adapter that a parent job trained on the tower."""
        return image.key, any(layer.disable_adapters for layer in self._adapted)

    def get(self, image: PlacedImage, encode: partial[_Encoded]) -> _Encoded:
        return self.latest.get(self._key(image), partial(self._on_host, encode))

    def _on_host(self, encode: partial[_Encoded]) -> _Encoded:
        for tower in self._towers:
            tower.eval()
        with torch.no_grad(), applied(self._patches):
            found = encode()
        return _Encoded(tree_map(torch.Tensor.cpu, found.features), found.output_class, found.grid)


_kept: WeakKeyDictionary[Any, _KeptFeatures] = WeakKeyDictionary()  # by backbone


def keep_features(model: Any) -> None:
    """Makes later passes of the model reuse an image's features. Its tower must stay as it is.

    Call it again after putting an adapter on the model. The features are dropped if that has
    changed the tower.
    """
    inner = unwrapped(model)
    kept = _kept.get(inner.base_model)
    if kept is None or kept.weights != _weights_of_tower(inner):
        _kept[inner.base_model] = _KeptFeatures(inner)


def keep_features_of_reference(reference: Any, policy: Any, ranks: Ranks) -> None:
    """Makes a frozen second model reuse features, and share the policy's if their towers are equal.

    Every rank must call it, after `prepare_to_train` on the policy.
    """
    keep_features(reference)
    shared = _kept.get(unwrapped(policy).base_model)
    ours, theirs = (list(map(local, vision_parameters(model))) for model in (reference, policy))
    is_equal = len(ours) == len(theirs) and all(
        a.dtype == b.dtype and a.equal(b.to(a.device)) for a, b in zip(ours, theirs, strict=True)
    )
    if not ranks.any(not is_equal) and shared:
        _kept[unwrapped(reference).base_model].latest = shared.latest


def _weights_of_tower(model: Any) -> list[tuple[int, int]]:
    """Returns what changes if a weight of the tower is added, replaced or written to."""
    return [(id(weight), weight._version) for weight in vision_parameters(model)]


def prepare_to_train(model: Any) -> None:
    """Keeps the features of a frozen vision tower, or gives a trained one a gradient in each pass.

    A pass with no image then gives the tower a gradient of 0. The ranks of a sharded model must all
    sum the same gradients, and the optimizer would skip a weight that has none.
    """
    inner = unwrapped(model)
    if not any(parameter.requires_grad for parameter in vision_parameters(inner)):
        keep_features(inner)
        return
    towers = [inner.get_submodule(name) for name in vision_modules(inner)]

    def add_zero(_: Any, __: Any, outputs: Any) -> None:
        if torch.is_grad_enabled():
            states = outputs.last_hidden_state
            trained = (p for tower in towers for p in tower.parameters() if p.requires_grad)
            outputs.last_hidden_state = states + sum(
                p.flatten()[:0].sum().to(states) for p in trained
            )

    inner.base_model.register_forward_hook(add_zero)


class ImageFeed:
    """Gives images to some forward passes of a model. It reads and encodes each image once."""

    def __init__(self, model: Any) -> None:
        self.backbone = unwrapped(model).base_model
        self.slot_id: int = self.backbone.config.image_token_id
        self._kept = _kept.get(self.backbone)
        self._read: dict[str, Tensors] = {}
        self._encoded: dict[str, _Encoded] = {}

    def showing(self, images: list[PlacedImage], inputs: Tensors) -> AbstractContextManager[Any]:
        """Returns a context in which the backbone gets these images, and `inputs` besides.

        The images are in the order of their slots. They are encoded inside the model's forward
        pass, because only then does a sharded model hold the tower's weights.
        """

        def add(_: Any, args: tuple, given: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            features = {"mm_encoder_outputs": {"image": self._features(images)}} if images else {}
            return args, given | inputs | features

        return self.backbone.register_forward_pre_hook(add, with_kwargs=True)

    def token_types(self, ids: torch.Tensor) -> Tensors:
        return token_types(self.backbone, ids == self.slot_id)

    def grids(self, rows: list[Images], device: torch.device) -> Tensors:
        """Returns the images' sizes, if the model numbers their tokens by row and column."""
        if not hasattr(self.backbone, "get_rope_index"):
            return {}
        grids = [self._grid(image) for row in rows for image in row]
        return {name: torch.cat([grid[name] for grid in grids]).to(device) for name in grids[0]}

    def positions(
        self, ids: torch.Tensor, mask: torch.Tensor, rows: list[Images]
    ) -> torch.Tensor | None:
        """Returns multimodal positions as [axes, rows, tokens], or None if the model has none."""
        if not (grids := self.grids(rows, ids.device)):
            return None
        inputs = named_by(self.backbone.get_rope_index, grids | self.token_types(ids))
        return self.backbone.get_rope_index(ids, attention_mask=mask, **inputs)[0]

    def _grid(self, image: PlacedImage) -> Tensors:
        known = self._encoded.get(image.key) or (self._kept and self._kept.peek(image))
        if known:
            return known.grid
        if image.key not in self._read:
            self._read[image.key] = image.read(image.key)
        return self._grid_in(self._read[image.key])

    def _grid_in(self, inputs: Tensors) -> Tensors:
        number = getattr(self.backbone, "get_rope_index", None)
        return named_by(number, inputs) if number else {}

    def _features(self, images: list[PlacedImage]) -> ModelOutput:
        for image in images:
            if image.key not in self._encoded:
                encode = partial(self._encode, image)
                found = self._kept.get(image, encode) if self._kept else encode()
                self._encoded[image.key] = found
        parts = [self._encoded[image.key] for image in images]
        move = partial(torch.Tensor.to, device=self.backbone.device)
        fields = {name: _joined([p.features[name] for p in parts]) for name in parts[0].features}
        return parts[0].output_class(**tree_map(move, fields))

    def _encode(self, image: PlacedImage) -> _Encoded:
        read = self._read.pop(image.key, None) or image.read(image.key)
        backbone = self.backbone
        inputs = for_tower(backbone, named_by(backbone.get_image_features, read))
        outputs = backbone.get_image_features(**inputs, return_dict=True)
        features = {name: value for name, value in outputs.items() if name not in _UNPROJECTED}
        return _Encoded(features, type(outputs), self._grid_in(read))


def showing_rows(
    model: Any, ids: torch.Tensor, rows: list[Images] | None
) -> AbstractContextManager[Any]:
    """Returns a context in which the model's ordinary pass on padded `ids` gets their images."""
    if not rows:
        return nullcontext()
    feed = ImageFeed(model)
    inputs = feed.token_types(ids) | feed.grids(rows, ids.device)
    return feed.showing([image for row in rows for image in row], inputs)


def _joined(parts: list[Any]) -> Any:
    """Joins one field of several images' features, as the tower would give it for all at once.

    A field is a tensor, a list with a tensor for each image, or such a list for each layer.
    """
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    if all(isinstance(item, torch.Tensor) for item in parts[0]):
        return [item for part in parts for item in part]
    return [_joined(list(of_layer)) for of_layer in zip(*parts, strict=True)]


def _size(encoded: _Encoded) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(encoded.features))
