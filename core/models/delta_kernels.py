"""Finds out whether flash-linear-attention's kernels can serve a model's gated delta layers.

transformers uses them on a GPU whenever the package imports. They are compiled by Triton as they
first run, which can still fail, for example on a box with no C compiler.
"""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# The names that transformers' model files give the functions which the package replaces.
_REPLACED = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)


def settle_delta_kernels(model: torch.nn.Module, dtype: str) -> str | None:
    """Switches a model on a GPU to plain torch if the kernels do not run, and returns the reason.

    Returns None if they run, or if the model has no gated delta layers.
    """
    found = [(names, name) for names in model_files(model) for name in _REPLACED if name in names]
    problem = _problem(dtype) if found else None
    if problem:
        for names, name in found:
            names[name] = _in_torch(names[name])
    return problem


def model_files(model: torch.nn.Module) -> list[dict[str, Any]]:
    """Returns the global names of each of transformers' files that defines a part of the model."""
    files = {type(module).__module__ for module in model.modules()}
    return [vars(sys.modules[f]) for f in sorted(files) if f.startswith("transformers.models.")]


def uses_fla(function: Callable) -> bool:
    """Whether this delta rule function of transformers runs flash-linear-attention on a GPU."""
    return isinstance(function, torch.nn.Module) and _import_problem() is None


def _in_torch(function: Any) -> Callable:
    """Returns transformers' plain torch function from inside its kernel-dispatching wrappers."""
    if not isinstance(function, torch.nn.Module):
        return function
    return inspect.unwrap(inspect.getclosurevars(type(function).forward).nonlocals["func"])


@cache
def _import_problem() -> str | None:
    try:
        importlib.import_module("fla.ops.gated_delta_rule")
    except Exception as error:  # transformers ignores any failure too
        if isinstance(error, ModuleNotFoundError) and error.name == "fla":
            return "flash-linear-attention is not installed. Run `make install` on the worker's box"
        return _failure("import", error)
    return None


@cache
def _problem(dtype: str) -> str | None:
    if problem := _import_problem():
        return problem
    kernel = sys.modules["fla.ops.gated_delta_rule"].chunk_gated_delta_rule
    try:
        with torch.inference_mode(False), torch.enable_grad():
            ones = torch.ones(1, 64, 1, 128, dtype=getattr(torch, dtype), device="cuda")
            keys, gate = ones.requires_grad_(), ones.detach()[..., 0] / 2
            output, _ = kernel(keys, keys, keys, -gate.float(), gate, use_qk_l2norm_in_kernel=True)
            output.sum().backward()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # from the compiler, the linker, Triton or the package itself
        return _failure("run", error)
    return None


def _failure(step: str, error: Exception) -> str:
    return (
        f"flash-linear-attention does not {step} here ({type(error).__name__}: {str(error)[:200]})."
        " It needs Triton, a C compiler and Python's headers: `apt install gcc python3-dev`"
    )
