"""With this folder on PYTHONPATH, each process of the service finds the simulated GPUs."""

from tests.support.simulated_cuda.service import start

start()
