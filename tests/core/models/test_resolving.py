"""Resolving a model's name without a job."""

import pytest

from core.errors import TuneryError
from core.models.resolving import ModelQuery, resolve_model, resolve_reward_model
from core.protocol.tasks import Access


def test_a_folder_resolves_to_itself_with_its_own_head(tiny):
    folder = tiny("llama")
    model = resolve_model(ModelQuery(str(folder)), Access(model_roots=[folder]))
    assert (model.start.base.name, model.start.head) == (str(folder), "tokens")
    assert model.start.origin == model.start.tokenizer == model.start.base
    assert not model.is_adapter


@pytest.mark.parametrize(
    ("resolve", "settings", "code"),
    [
        (resolve_model, {"base_model": "other/model"}, "unsupported_setting"),
        (resolve_model, {"revision": "main"}, "invalid_value"),
        (resolve_reward_model, {}, "unsupported_model"),
    ],
)
def test_a_refusal_has_a_code(tiny, resolve, settings, code):
    folder = tiny("llama")
    with pytest.raises(TuneryError) as refusal:
        resolve(ModelQuery(str(folder), **settings), Access(model_roots=[folder]))
    assert refusal.value.code == code
