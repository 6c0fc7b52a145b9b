"""GPUs simulated on a CPU, so that the CUDA branches run in any test environment.

The arithmetic is the CPU's. What is simulated is where each tensor lives, how much memory each GPU
holds, and what torch, NVML and the GPU-only kernels return. docs/guides/gpu.md lists what it
misses.

`install` changes torch for good, so it is for a process of its own: see `process.py` for tests of
the core, and `startup/` for the whole service.
"""


def install(cards):
    """Gives this process the listed simulated GPUs, as cuda:0 and up."""
    from tests.support.simulated_cuda import graphs, kernels, runtime, tensors

    tensors.install(cards)
    runtime.install()
    kernels.install()
    graphs.install()
