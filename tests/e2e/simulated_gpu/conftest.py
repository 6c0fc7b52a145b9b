import pytest
import torch

from tests.support.simulated_cuda.cards import Card
from tests.support.simulated_cuda.rig import CardRig


@pytest.fixture(scope="module", autouse=True)
def no_real_card():
    if torch.cuda.is_available():
        pytest.skip("a real card would mix with the simulated ones: set CUDA_VISIBLE_DEVICES=")


@pytest.fixture
def rig(tmp_path, model_root):
    return CardRig(tmp_path, [model_root]).use(Card())
