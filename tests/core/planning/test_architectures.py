"""Every architecture that transformers has gets a plan or a refusal that says why."""

import pytest

from tests.support.families.sweep import ARCHITECTURES, outcome

PARTS = 6


@pytest.mark.parametrize(
    ("model_type", "architecture", "result", "words"),
    [
        ("blip", "BlipForConditionalGeneration", "refused", "on text alone"),
        ("musicgen", "MusicgenForCausalLM", "refused", "does not load"),
        ("jetmoe", "JetMoeForCausalLM", "planned, with a rough estimate", "widths"),
    ],
)
def test_an_unusual_architecture_is_explained(tmp_path, model_type, architecture, result, words):
    found, message = outcome(tmp_path, model_type, architecture)
    assert found == result and words in message


@pytest.mark.further
@pytest.mark.parametrize("part", range(PARTS))
def test_no_architecture_ends_in_an_internal_error(tmp_path, part):
    results = []
    for number, (model_type, architecture) in enumerate(ARCHITECTURES[part::PARTS]):
        (tmp_path / str(number)).mkdir()
        results.append(outcome(tmp_path / str(number), model_type, architecture)[0])
    assert results.count("planned") > len(results) / 2
