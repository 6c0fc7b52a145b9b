"""A model's outputs on a few fixed tokens, which show whether two models behave the same."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from core.models.heads import head_of, unwrapped
from core.models.vision import Tensors, for_tower, named_by, token_types
from core.spec.diffusion import Denoiser
from core.spec.objective import scores_sequences

PROBE_TOKENS = 128
_BEFORE_IMAGE = 8  # the tokens of a row that a probe keeps before its image
_OFFSETS = 2**16
_GENERAL_TEXT = (
    "A ferry leaves the harbour at six each morning. It carries bread, letters and 14 passengers "
    "to the island, and is back by noon.\nWhat does it carry? How long does the trip take? "
    "Write the answer as a list, then explain each step in one short sentence."
)


@dataclass
class Probe:
    """Sequences of ids, and the positions in each whose predictions are compared.

    A job's probe is text alone, which any program can run. If the job has images, `on_image` is a
    second probe of one sequence, whose `image_inputs` are the processor's tensors for its image.
    """

    sequences: list[tuple[list[int], list[int]]]
    image_inputs: Tensors = field(default_factory=dict)
    on_image: "Probe | None" = None

    @classmethod
    def from_examples(
        cls, examples: Any, read_image: Callable[[str], Tensors] | None = None
    ) -> "Probe":
        """Builds a probe from the first examples' trained positions, which change the most."""
        sequences, room = [], PROBE_TOKENS
        for example in examples.select(range(min(len(examples), 8))):
            ids, trained = (
                _without_images(example, "input_ids"),
                _without_images(example, "trained"),
            )
            if not any(trained):  # a prompt alone: probe its last positions
                ids, trained = (
                    [*ids, ids[-1]],
                    [at > max(len(ids) - 16, 0) for at in range(len(ids) + 1)],
                )
            positions = [at - 1 for at, is_trained in enumerate(trained) if is_trained]
            if positions := positions[: min(room, PROBE_TOKENS // 4)]:
                sequences.append((ids[: positions[-1] + 2], positions))
                room -= len(positions)
        rows = enumerate(examples["images"] if read_image else [])
        first = next((at for at, spans in rows if spans[0]), None)
        if first is None or read_image is None:
            return cls(sequences)
        return cls(sequences, on_image=cls._around_image(examples[first], read_image))

    @classmethod
    def _around_image(cls, example: Any, read_image: Callable[[str], Tensors]) -> "Probe":
        """Builds a probe of an example's first image, and the end of the text that follows it."""
        ids, image = example["input_ids"][0], example["images"][0][0]
        text = _without_images(example, "input_ids")[image["start"] :]
        before = ids[max(image["start"] - _BEFORE_IMAGE, 0) : image["end"]]
        return cls.of_image(before, text, read_image(image["key"]))

    @classmethod
    def of_image(cls, image_ids: list[int], text_ids: list[int], inputs: Tensors) -> "Probe":
        """Builds a probe that predicts the end of a text after an image."""
        ids = image_ids + text_ids[-(PROBE_TOKENS // 4) :]
        return cls([(ids, list(range(len(image_ids) - 1, len(ids) - 1)))], inputs)

    def as_example(self, model: Any) -> dict[str, Any]:
        """Returns the first sequence as a planned example, whose image `read_image` gives."""
        ids, positions = self.sequences[0]
        example: dict[str, Any] = {
            "input_ids": [ids],
            "trained": [[at - 1 in positions for at in range(len(ids))]],
        }
        if self.image_inputs:
            slots = [at for at, token in enumerate(ids) if token == model.config.image_token_id]
            example["images"] = [[{"key": "probe", "start": slots[0], "end": slots[-1] + 1}]]
        return example

    def read_image(self, _key: str) -> Tensors:
        return self.image_inputs

    @classmethod
    def from_general_text(cls, tokenizer: Any, max_length: int) -> "Probe":
        ids = tokenizer(_GENERAL_TEXT)["input_ids"][: min(PROBE_TOKENS, max_length)]
        return cls([(ids, list(range(len(ids) - 1)))])

    def masked(self, denoiser: Denoiser | None) -> "Probe":
        """Returns the probe for a diffusion model, with every other probed token masked.

        With no `denoiser` it returns the probe unchanged.
        """
        if denoiser is None:
            return self
        sequences = []
        for ids, positions in self.sequences:
            hidden = [at + 1 for at in positions[::2]]
            noised = [denoiser.mask_id if at in hidden else token for at, token in enumerate(ids)]
            sequences.append((noised, [at - denoiser.shift_logits for at in hidden]))
        return Probe(sequences)

    @torch.no_grad()
    def log_probs(self, model: Any) -> torch.Tensor:
        """Returns the model's log-probabilities as [positions, vocabulary], in float32 on the CPU.

        For a reward model it returns the scores, as [texts, 1], and for a classifier its logits.
        """
        model.eval()
        if scores_sequences(head_of(unwrapped(model))):
            texts = [
                ids[:end] for ids, at in self.sequences for end in (at[len(at) // 2] + 1, None)
            ]
            scores = (model(input_ids=torch.tensor([ids], device=model.device)) for ids in texts)
            return torch.cat([output.logits.float().cpu() for output in scores])
        rows = (_logits_at(model, ids, at, self.image_inputs) for ids, at in self.sequences)
        return torch.cat([logits.float().log_softmax(-1).cpu() for logits in rows])


def _without_images(example: Any, column: str) -> list[Any]:
    """Returns a value for each token of an example's first sequence that is not an image's."""
    values = list(example[column][0])
    for image in reversed((example.get("images") or [[]])[0]):
        del values[image["start"] : image["end"]]
    return values


def _logits_at(model: Any, ids: list[int], positions: list[int], image: Tensors) -> torch.Tensor:
    """Runs the model's own forward pass, which is given an image as pixels."""
    row = torch.tensor([ids], device=model.device)
    inputs = {"input_ids": row, "use_cache": False}
    if image:
        backbone = unwrapped(model).base_model
        inputs |= for_tower(backbone, named_by(type(backbone).forward, image))
        inputs |= token_types(backbone, row == model.config.image_token_id)
    # The logits of a whole long prompt can take more memory than training does.
    if "logits_to_keep" in inspect.signature(type(unwrapped(model)).forward).parameters:
        # Pass a list: accelerate would move a tensor to the first GPU, and the head may be on
        # another.
        return model(**inputs, logits_to_keep=positions).logits[0]
    return model(**inputs).logits[0, positions]


def mean_kl(reference: torch.Tensor, other: torch.Tensor) -> float:
    """Returns the mean KL(reference || other) over positions; infinity if the shapes differ."""
    if reference.shape != other.shape:
        return float("inf")
    if reference.shape[1] == 1:  # scores, taken as the means of unit Gaussians
        return (reference.double() - other).square().mean().item() / 2
    total = torch.zeros((), dtype=torch.float64)
    for pair in zip(reference, other, strict=True):  # a row at a time: float64 copies are large
        p, q = (row.double().log_softmax(-1) for row in pair)
        total += (p.exp() * (p - q)).sum()
    return (total / len(reference)).clamp(min=0).item()


@contextmanager
def rounding_noise(model: torch.nn.Module, epsilon: float) -> Iterator[None]:
    """Perturbs each linear layer's output as rounding its weights to steps of `epsilon` would.

    Drawing new noise for every output would take as long as the forward pass. Each output takes a
    slice of one pool, at another offset, so no two are multiplied by the same factors.
    """
    pools: dict[torch.device, torch.Tensor] = {}
    offsets = random.Random(0)

    def shake(_module: torch.nn.Module, _inputs: Any, output: Any) -> Any:
        if not isinstance(output, torch.Tensor):  # some routers subclass Linear and return a tuple
            return output
        device, size = output.device, output.numel()
        if device not in pools or len(pools[device]) < size + _OFFSETS:
            generator = torch.Generator(device).manual_seed(0)
            noise = torch.rand(size + _OFFSETS, generator=generator, device=device)
            pools[device] = noise.sub_(0.5).mul_(2 * epsilon).add_(1)
        first = offsets.randrange(_OFFSETS)
        return (output * pools[device][first : first + size].view(output.shape)).to(output.dtype)

    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
    hooks = [layer.register_forward_hook(shake) for layer in layers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
