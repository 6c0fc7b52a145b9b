"""With this folder on PYTHONPATH, each process of the service finds the simulated cards."""

from tests.support.simulated_cuda.service import start

start()
