"""Keeps libraries from fetching kernels from the Hub. Import this before bitsandbytes."""

import logging
from contextlib import suppress
from typing import Any

from transformers.utils.import_utils import is_env_variable_true

# On a CPU with bfloat16 instructions, importing bitsandbytes asks the hub for this kernel, with no
# time limit, so a hub that does not answer would hang every job. `keep_trainable_layout` ensures
# that the kernel is never called.
UNUSED_KERNEL = "kernels-community/quantization-bitsandbytes"

with suppress(ImportError):  # without it, nothing is fetched
    import kernels

    _get_kernel = kernels.get_kernel

    def _get_other_kernel(repo_id: str, *arguments: Any, **options: Any) -> Any:
        if repo_id == UNUSED_KERNEL:
            raise ImportError(f"Tunery does not use {repo_id}")
        # transformers asks for some in spite of this setting, as when GPT-Neo's code is imported.
        if not is_env_variable_true("USE_HUB_KERNELS"):
            raise ImportError(f"{repo_id} is not fetched, since USE_HUB_KERNELS is off")
        return _get_kernel(repo_id, *arguments, **options)

    kernels.get_kernel = _get_other_kernel

# Silence two loggers. The first advises trusting remote code for that kernel. The second says, for
# every layer of every pass, that int8 takes its input in float16.
for _name in ("backends.cpu.ops", "autograd._functions"):
    logging.getLogger(f"bitsandbytes.{_name}").setLevel(logging.ERROR)
