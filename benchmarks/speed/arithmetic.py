"""The arithmetic that a step needs, and the rate at which this machine multiplies matrices."""

import time

import numpy as np
import torch

from core.engine.batches import Batch, trained_mask
from core.engine.paths import needed_tokens
from core.engine.tree import PrefixTree, unpadded
from core.sizing.shape import Shape
from core.spec.plan import Plan


def needed_operations(batch: Batch, shape: Shape, plan: Plan) -> float:
    """Under LoRA: each distinct token of the whole batch once, and the head on trained ones."""
    tree = PrefixTree.of(needed_tokens(batch, whole=False))
    whole = PrefixTree.of(needed_tokens(batch, whole=True))
    trained = unpadded(trained_mask(batch), batch["attention_mask"])
    targets = np.concatenate([path[mask] for path, mask in zip(whole.paths, trained, strict=True)])
    frozen = 2 * len(tree) * shape.linear_parameters
    frozen += 2 * len(np.unique(targets)) * shape.hidden * shape.outputs
    # For these the backward pass costs two forward passes, and for frozen weights one.
    others = 2 * len(tree) * plan.trainable_parameters
    others += 4 * shape.layers * shape.attention * int((tree.positions + 1).sum())
    more_passes = bool(plan.spec.reference) + bool(plan.sampled_at_once)
    return frozen * (2 + more_passes) + others * (3 + more_passes)


def matmul_rate(plan: Plan) -> float:
    """Operations a second on large square matrices, over about half a second."""
    size = 8192 if plan.device.kind == "cuda" else 2048
    matrix = torch.randn(size, size, dtype=getattr(torch, plan.dtype), device=plan.device.kind)
    product, count = matrix @ matrix, 0
    product[0, 0].item()
    began = time.perf_counter()
    while time.perf_counter() - began < 0.5:
        for _ in range(2):
            torch.mm(matrix, matrix, out=product)
        product[0, 0].item()  # waits for a GPU
        count += 2
    return 2 * size**3 * count / (time.perf_counter() - began)
