"""The environment of the processes that run stages."""

import os

from core.credentials import SERVICE_VARIABLES, TRACKER_VARIABLES

_FIXED = {
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",  # or TRL imports MLflow, which takes seconds
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # Libraries check for CUDA at import. Checking through NVML does not start CUDA.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
# These make freed memory be returned or reused, so that the peak matches the plan's estimate.
_ALLOCATORS = {
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    # torch aligns its blocks, and glibc's caches keep the leftover pieces, so a freed block cannot
    # serve the next request of its size. Huge pages make it cheap to release memory and take it
    # again.
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}" for setting in ("tcache_count=0", "mxfast=0", "hugetlb=1")
    ),
    "MALLOC_MMAP_THRESHOLD_": str(4 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(32 * 2**20),
    # oneDNN, and torch's wrapper of it, each keep the compiled code of 1,024 matrix shapes, at
    # about half a MiB each. Every pass has a new number of rows, and uses a few dozen shapes.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96",
    "LRU_CACHE_CAPACITY": "96",
}
# OpenMP's default spin makes training on a CPU many times slower while a plan shares the cores.
_THREADS = {"GOMP_SPINCOUNT": "3000"}
# torch would replace a few of its operations, such as the rotary embedding's product, with Triton
# kernels. Every stage, and chat, would then need a C compiler.
_KERNELS = {"TORCH_DISABLE_NATIVE_JIT": "1"}


def stage_environment(gpus: list[str]) -> dict[str, str]:
    # Stages run users' templates and models' code, so they get no credentials of the service.
    withheld = SERVICE_VARIABLES + TRACKER_VARIABLES
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(withheld)}
    defaults = _ALLOCATORS | _THREADS | _KERNELS
    return defaults | inherited | _FIXED | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
