import pytest

from core.algorithms import ALGORITHMS
from core.algorithms.base import Algorithm
from core.algorithms.dpo import dpo_loss


def test_an_algorithm_must_give_its_own_held_out_measure():
    class Unmeasured(Algorithm):
        loss = staticmethod(dpo_loss)

    with pytest.raises(TypeError, match="abstract method.*measure"):
        Unmeasured(settings=None, job=None)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithms_loss_is_in_the_file_of_its_name(name):
    assert ALGORITHMS[name].loss.__module__ == f"core.algorithms.{name}"
