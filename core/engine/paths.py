"""The two ways to run a padded batch through a model. They give the same numbers.

The stock path hands the batch to the model as it is. The fast path runs the backbone once for each
distinct token, and the head once for each distinct trained token.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from core.engine import attention
from core.engine.batches import Batch, deal, images_in, trained_mask
from core.engine.cutting import deal_trees
from core.engine.fused_head import FusedCausalLMOutput, own_output_head
from core.engine.gather import gather_rows
from core.engine.image_tree import ImageTree
from core.engine.layers import faster_forward
from core.engine.patching import Patch, applied, attention_patches
from core.engine.recurrent.stand_ins import TREE_ARGUMENT, TreeIndices, stand_ins
from core.engine.tree import PrefixTree, unpadded
from core.engine.vision import showing_rows
from core.models.heads import unwrapped

ValueHead = Callable[[torch.Tensor], torch.Tensor]
_OF_EACH_TOKEN = ("log_probs", "entropy", "mean_logits", "is_top1", "label_mask", "state_values")


class _Patches(NamedTuple):
    """What the fast path replaces in a model while it runs."""

    layers: list[Patch]  # the `forward` of linear layers and MLPs
    attention: list[Patch]  # the name of the attention function, in each config
    recurrent: list[Patch]  # the functions that recurrent and convolutional layers call


@dataclass
class Predictions(FusedCausalLMOutput):
    """Each tensor is [sequences, positions - 1], with a token's values one position before it."""

    state_values: torch.Tensor | None = None


class StockPath:
    """Runs a padded batch through the model as TRL would."""

    is_fast = False
    deal = staticmethod(deal)

    def training(self, model: Any) -> AbstractContextManager[Any]:
        """Returns a context for a forward pass and its backward pass, which may rerun layers."""
        return nullcontext()

    def sampling(self, model: Any) -> AbstractContextManager[Any]:
        return nullcontext()

    def predict(
        self, model: Any, batch: Batch, *, routed: bool = False, value_head: ValueHead | None = None
    ) -> Predictions:
        """Returns the log-probabilities and entropy of the trained tokens, without any logits."""
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
        with showing_rows(model, batch["input_ids"], images_in(batch)):
            return _predict(model, inputs, routed, value_head and (lambda s: value_head(s[:, :-1])))

    def score(self, model: Any, batch: Batch) -> Any:
        return model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])


class FastPath(StockPath):
    """Runs a batch as a prefix tree, with the named attention implementation."""

    is_fast = True
    deal = staticmethod(deal_trees)

    def __init__(self, implementation: str) -> None:
        self.implementation = implementation
        self.last_tree: PrefixTree | None = None  # the start-up probe looks for leaks in it
        self._patches: dict[Any, _Patches] = {}
        self._patched: set[Any] = set()

    @contextmanager
    def training(self, model: Any) -> Iterator[None]:
        if model in self._patched:
            yield
            return
        with ExitStack() as stack:
            self._patched.add(model)
            stack.callback(self._patched.remove, model)
            for patches in self._patches_of(model):
                stack.enter_context(applied(patches))
            yield

    def sampling(self, model: Any) -> AbstractContextManager[Any]:
        return applied(self._patches_of(model).layers)

    def predict(
        self, model: Any, batch: Batch, *, routed: bool = False, value_head: ValueHead | None = None
    ) -> Predictions:
        # A router's loss counts every token. Otherwise nothing reads those after the last target.
        tree, showing_images = _tree_of(model, batch, needed_tokens(batch, whole=routed))
        targets = _TrainedTokens(tree, batch)
        with self._backbone_on(model, tree, targets.parents), showing_images(), own_output_head():
            inputs = {"input_ids": targets.ids, "shift_labels": targets.ids}
            # The backbone never sees this mask. The router's loss weighs each node by it.
            rows = np.bincount(np.concatenate(tree.paths))
            inputs["attention_mask"] = torch.from_numpy(rows[None])
            found = _predict(model, inputs, routed, value_head)
        spread = {name: targets.spread(found[name]) for name in _OF_EACH_TOKEN if name in found}
        return Predictions(**spread, aux_loss=found.aux_loss)

    def score(self, model: Any, batch: Batch) -> Any:
        """Scores each sequence. The head is given only the state of its last token."""
        tree = PrefixTree.of(needed_tokens(batch, whole=True))
        last = np.array([path[-1:] for path in tree.paths])
        with self._backbone_on(model, tree, last):
            return model(input_ids=torch.from_numpy(tree.ids[last]).to(batch["input_ids"].device))

    @contextmanager
    def _backbone_on(self, model: Any, tree: PrefixTree, read: np.ndarray) -> Iterator[None]:
        """Makes the backbone run the tree in place of its input, and output the nodes `read`."""
        backbone, self.last_tree = unwrapped(model).base_model, tree
        is_hybrid = bool(self._patches_of(model).recurrent)
        for_recurrent = {TREE_ARGUMENT: TreeIndices(tree)} if is_hybrid else {}

        def give_tree(_: Any, args: tuple, given: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            device = (args[0] if args else given["input_ids"]).device
            ids, positions = torch.from_numpy(np.stack([tree.ids, tree.positions])).to(device)
            inputs = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False}
            # Without a mask, transformers would take these positions to mean packed sequences.
            inputs["attention_mask"] = torch.ones_like(ids[None])
            return (), given | inputs | for_recurrent

        def hand_back(_: Any, args: tuple, outputs: Any) -> None:
            outputs.last_hidden_state = _at(outputs.last_hidden_state.squeeze(0), read)

        with (
            self.training(model),
            attention.over(tree),
            backbone.register_forward_pre_hook(give_tree, with_kwargs=True),
            backbone.register_forward_hook(hand_back),
        ):
            yield

    def _patches_of(self, model: Any) -> _Patches:
        if model not in self._patches:
            # Skip layers whose `forward` accelerate has replaced in order to move tensors.
            modules = [module for module in model.modules() if "forward" not in vars(module)]
            layers = [
                (vars(m), "forward", faster) for m in modules if (faster := faster_forward(m))
            ]
            names = attention_patches(model, self.implementation)
            self._patches[model] = _Patches(layers, names, stand_ins(model))
        return self._patches[model]


def needed_tokens(batch: Batch, *, whole: bool) -> list[np.ndarray]:
    """Returns each sequence whole, or only the part before its last trained token."""
    sequences = unpadded(batch["input_ids"], batch["attention_mask"])
    if whole:
        return sequences
    trained = unpadded(trained_mask(batch), batch["attention_mask"])
    ends = (np.flatnonzero(mask).max(initial=1) for mask in trained)
    return [ids[: max(end, 1)] for ids, end in zip(sequences, ends, strict=True)]


def _tree_of(
    model: Any, batch: Batch, sequences: list[np.ndarray]
) -> tuple[PrefixTree, Callable[[], AbstractContextManager[Any]]]:
    """Returns the tree of a batch's sequences, and a context that shows the model their images."""
    if (rows := images_in(batch)) is None:
        return PrefixTree.of(sequences), nullcontext
    with_images = ImageTree(model, batch, rows, [len(sequence) for sequence in sequences])
    return with_images.tree, with_images.showing


class _TrainedTokens:
    """The distinct trained tokens of a batch: each is an id, and the node that predicts it."""

    def __init__(self, tree: PrefixTree, batch: Batch) -> None:
        ids, is_real = batch["labels"].cpu().numpy(), batch["attention_mask"].cpu().numpy()
        nodes = np.full(ids.shape, -1)
        for row, path in enumerate(tree.paths):
            nodes[row, np.flatnonzero(is_real[row])[: len(path)]] = path
        trained = trained_mask(batch).cpu().numpy()[:, 1:] & (nodes[:, :-1] >= 0)
        pairs = nodes[:, :-1][trained] << 32 | ids[:, 1:][trained]
        distinct, which = np.unique(pairs, return_inverse=True)
        self.parents = distinct[None] >> 32
        self.ids = torch.from_numpy(distinct[None] & 2**32 - 1).to(batch["input_ids"].device)
        self._places = np.full(trained.shape, len(distinct))
        self._places[trained] = which

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """Spreads [1, targets] out to the batch's shape, with 0 where nothing is trained."""
        return _at(pad(values.squeeze(0), (0, 1)), self._places)


def _predict(
    model: Any, inputs: dict[str, Any], routed: bool, value_head: ValueHead | None
) -> Predictions:
    states: list[torch.Tensor] = []
    with unwrapped(model).base_model.register_forward_hook(lambda *call: states.append(call[2][0])):
        routers = {"output_router_logits": True} if routed else {}
        outputs = model(**inputs, **routers, fused_lm_head=True)
    return Predictions(**outputs, state_values=value_head(states[0]) if value_head else None)


def _at(values: torch.Tensor, index: np.ndarray) -> torch.Tensor:
    flat = torch.from_numpy(index.ravel()).to(values.device)
    return gather_rows(values, flat).view(*index.shape, *values.shape[1:])
