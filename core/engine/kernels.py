"""The kernels that can multiply matrices on a CPU.

Each returns `rows @ weight.T + bias` for two-dimensional `rows`, without a gradient. All of them
sum in float32, so they differ only in rounding. Which is fastest depends on the processor.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch.nn.functional import linear

# A sampling step has few rows. Its speed is set by reading the weight, and not by the arithmetic.
FEW_ROWS = 64
WIDENED_AT_ONCE = 2**21  # values of a weight
KernelName = Literal["torch", "onednn", "onednn_packed", "widened"]
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


def torch_product(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Multiplies with torch's own kernel, which is MKL's for float32 on x86.

    For few rows that kernel keeps to about one thread. As a batch of products, each thread reads
    its own part of the weight.
    """
    threads = torch.get_num_threads()
    if len(rows) > FEW_ROWS or threads == 1 or len(weight) % threads or not weight.is_contiguous():
        return linear(rows, weight, bias)
    parts = torch.bmm(rows.expand(threads, -1, -1), weight.unflatten(0, (threads, -1)).mT)
    outputs = torch.cat(parts.unbind(), dim=1)
    return outputs if bias is None else outputs.add_(bias)


def onednn_product(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Multiplies with oneDNN. The weight may be one that `pack` has returned."""
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # for other strides oneDNN has only its slow reference code
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def widened_product(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Multiplies 16-bit matrices in float32, for processors that have no 16-bit arithmetic."""
    outputs, wide_rows = rows.new_empty(len(rows), len(weight)), rows.float()
    width = max(WIDENED_AT_ONCE // weight.shape[1], 1)
    for start in range(0, len(weight), width):
        part = slice(start, start + width)
        wide_bias = None if bias is None else bias[part].float()
        outputs[:, part] = torch_product(wide_rows, weight[part].float(), wide_bias)
    return outputs


def pack(weight: torch.Tensor) -> torch.Tensor:
    """Returns a copy of a weight in the order in which oneDNN reads it."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), FEW_ROWS)


KERNELS: dict[KernelName, Kernel] = {
    "torch": torch_product,
    "onednn": onednn_product,
    "onednn_packed": onednn_product,  # the sampler packs the weights first
    "widened": widened_product,
}


def available_kernels(dtype: torch.dtype) -> list[KernelName]:
    """Returns the kernels that run here on float32 or bfloat16, the simplest first."""
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(
        torch.ops.mkldnn, "_linear_pointwise"
    )
    names: list[KernelName] = ["torch"]
    if dtype == torch.bfloat16:
        names.append("widened")
        has_onednn = has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if has_onednn:
        names += ["onednn", "onednn_packed"]
    return names
