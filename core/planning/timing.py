"""Estimating a job's time from its arithmetic and its device's usual speed.

This is all that is known before a job has run on the box. After that, `core.store.durations`
corrects the estimate by how long similar jobs really took.
"""

import math
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from core.algorithms.base import EXAMPLES_AT_ONCE
from core.models import parts
from core.planning.teacher import teacher_passes
from core.sizing.memory import Load
from core.sizing.shape import Shape
from core.spec.hardware import Device
from core.spec.plan import Plan
from core.spec.weights import DTYPE_BYTES


@dataclass(frozen=True)
class Speed:
    """What a device achieves in practice."""

    flops: float
    bytes_per_second: float  # of reading the weights, which bounds sampling
    layer_seconds: float  # of Python's own work in one layer's forward pass


# NVIDIA's figures for a common card of each compute capability: dense 16-bit TFLOP/s, and GB/s.
_CARDS = {
    0.0: (12, 350),  # P40, in float32
    7.0: (125, 900),  # V100
    7.5: (65, 320),  # T4
    8.0: (312, 1555),  # A100
    8.6: (125, 600),  # A10
    8.9: (165, 1008),  # RTX 4090
    9.0: (990, 3350),  # H100
    10.0: (2250, 8000),  # B200
    12.0: (210, 1792),  # RTX 5090
}
_SHARE_OF_PEAK = 0.35
_FLOAT32_SLOWDOWN = 6  # on a GPU, since it does without the tensor cores
_CORE_FLOPS, _CORE_BYTES_PER_SECOND = 6e10, 1e10  # with AVX2, in float32
_START_SECONDS = 5  # for the processes of all stages
_DISK_BYTES_PER_SECOND = 5e8
_WEIGHT_TRANSFERS = 4  # loading to train, to report and to check, and writing the export
_CHECKED_TOKENS = 2000  # the probes of the weights and of the exports, and the general text


def estimate_time(
    plan: Plan, model: PreTrainedModel, shape: Shape, load: Load, device: Device
) -> None:
    """Sets the plan's estimates of the time of a step, and of the whole job."""
    clock = _Clock(plan, shape, load, _active_parameters(model, shape), _speed(device, load))
    step_seconds = clock.step() / plan.device.count if plan.steps else 0.0
    plan.estimated_step_seconds = float(f"{step_seconds:.3g}")
    plan.estimated_seconds = math.ceil(plan.steps * plan.estimated_step_seconds + clock.rest())
    plan.estimate_basis = "hardware"


def _speed(device: Device, load: Load) -> Speed:
    if device.kind == "cpu":
        cores = torch.get_num_threads()
        flops = _CORE_FLOPS * (1.5 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1)
        if load.dtype == "bfloat16" and device.fast_bfloat16:
            flops *= 3
        return Speed(cores * flops, cores * _CORE_BYTES_PER_SECOND, 1e-3)
    teraflops, gigabytes = _CARDS[max(each for each in _CARDS if each <= device.capability)]
    flops = teraflops * 1e12 * _SHARE_OF_PEAK
    if load.dtype == "float32" and device.capability >= 7.0:
        flops /= _FLOAT32_SLOWDOWN
    return Speed(flops, gigabytes * 1e9, 1e-3)


def _active_parameters(model: PreTrainedModel, shape: Shape) -> float:
    """Returns how many of the layers' weights one token is multiplied by."""
    used = parts.active_experts(model)
    experts = sum(stack[0].numel() * used for stack in parts.fused_experts(model).values())
    return shape.linear_parameters - shape.expert_parameters + experts


@dataclass(frozen=True)
class _Clock:
    """The seconds that each part of a job takes on one device."""

    plan: Plan
    shape: Shape
    load: Load
    active_parameters: float
    speed: Speed

    def step(self) -> float:
        """Returns the time of one step, in forward passes plus any sampling."""
        if prediction := self.plan.prediction:  # Each row is a step, and many are written at once.
            at_once = self.plan.sampled_at_once or EXAMPLES_AT_ONCE  # A classifier samples none.
            share = prediction.expected_tokens / max(self.plan.spec.max_new_tokens, 1)
            reading = self._read(at_once) + self._encode(at_once)
            return (reading + share * self._write(at_once, at_once)) / at_once
        algorithm, rows = self.plan.spec.objective, self.plan.spec.training.batch_size
        assert algorithm
        # The backward pass costs one forward pass for the activations, and one for the weights.
        passes = (2 if self.load.adapter else 3) + self.load.checkpointing
        reference = algorithm.reference_policy is not None
        if (sampling := algorithm.sampling) is None:
            others = reference + teacher_passes(self.plan, self.shape)
            seconds = (passes + others) * self._read(rows, rows * algorithm.sampled_tokens)
            seconds += self._encode(rows, passes + reference)
            at_once = self.plan.sampled_at_once or rows
            return seconds + self._write(rows, at_once, algorithm.sampled_tokens)
        completions = rows * sampling.group_size
        written = completions * sampling.sampled_tokens_at_most
        learning = (passes * sampling.update_epochs + reference) * self._read(rows, written)
        at_once = self.plan.sampled_at_once or completions
        learning += self._encode(rows, 1 + passes * sampling.update_epochs + reference)
        return self._read(rows) + self._write(completions, at_once) + learning

    def rest(self) -> float:
        """Returns the time of loading, the held-out measures, the report, export and checks."""
        stored_bytes = self.shape.parameters * self.shape.stored_bytes
        seconds = _START_SECONDS + _WEIGHT_TRANSFERS * stored_bytes / _DISK_BYTES_PER_SECOND
        seconds += self._forward(_CHECKED_TOKENS, _CHECKED_TOKENS)
        plan, report = self.plan, self.plan.evaluation
        if report is None or not (report.rows or report.prompts):
            return seconds
        algorithm = plan.spec.objective
        seconds += 3 * self._encode(max(report.rows, report.prompts))  # training, report and swap
        curve = plan.steps // (plan.spec.training.eval_every or 1) * plan.measures_in_training
        completions = self._read(report.prompts)
        completions += self._write(report.prompts, report.answered_at_once)
        if plan.spec.best_needs_completions:
            seconds += (curve + 1) * completions
        if algorithm and algorithm.sampling:
            return seconds + (curve + 2) * completions
        losses = self._read(report.rows) * (algorithm.held_out_passes if algorithm else 0)
        if algorithm and (tokens := algorithm.sampled_tokens):
            losses += self._write(report.rows, plan.sampled_at_once or 1, tokens)
        return seconds + (curve + 2) * losses + 2 * completions

    def _read(self, examples: int, written_tokens: int = 0) -> float:
        """Returns the time of a forward pass over average examples, and completions to them."""
        plan = self.plan
        tokens = trained = float(plan.lengths.p50)
        if plan.rows.train and plan.tokens.total:
            tokens, trained = (
                n / plan.rows.train for n in (plan.tokens.total, plan.tokens.trained)
            )
        shared = self.load.shared_prefix * max(examples * self.load.rows_together - 1, 0)
        distinct = max(examples * tokens - shared, examples * trained)
        return self._forward(distinct + written_tokens, examples * trained + written_tokens)

    def _encode(self, examples: int, passes: int = 1) -> float:
        """Returns the vision tower's time for average examples. A frozen one makes one pass."""
        tower, images = self.load.tower, self.plan.images
        if tower is None or images is None:
            return 0
        slots = examples * images.tokens / max(self.plan.rows.used, 1)
        return 2 * tower.products(slots) * (passes if tower.trains else 1) / self.speed.flops

    def _write(self, completions: int, at_once: int, tokens: int | None = None) -> float:
        """Returns the time to sample completions of `tokens`, or else of the length limit."""
        side_by_side = min(completions, at_once)
        spec = self.plan.spec
        most = spec.sampling.sampled_tokens_at_most if spec.sampling else spec.max_new_tokens
        tokens = most if tokens is None else tokens
        rounds = math.ceil(completions / at_once) * tokens
        if self.plan.diffusion:  # each pass reads the prompt and all of the masks
            side_by_side *= self.plan.lengths.p50
        return rounds * self._forward(side_by_side, side_by_side)

    def _forward(self, tokens: float, scored_tokens: float) -> float:
        """Returns the time of a forward pass in which `scored_tokens` go through the head."""
        shape, speed = self.shape, self.speed
        attention = shape.attending * shape.attention * min(self.plan.lengths.p50, tokens)
        products = tokens * (self.active_parameters + attention)
        products += scored_tokens * shape.hidden * shape.outputs
        weight_bytes = shape.text_parameters * DTYPE_BYTES[self.load.dtype]
        each_batch = weight_bytes / speed.bytes_per_second + shape.layers * speed.layer_seconds
        batches = math.ceil(tokens / max(self.load.tokens, 1))
        return 2 * products / speed.flops + batches * each_batch
