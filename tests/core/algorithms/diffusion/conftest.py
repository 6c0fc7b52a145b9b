import functools

import pytest

from tests.support.diffusion_checkpoints import CONFIGS, make_published
from tests.support.tiny import FAMILIES, make_encoder


@pytest.fixture(scope="session")
def base(model_root, tiny):
    """The folder of a tiny model: a causal one, a published diffusion layout or an encoder."""

    @functools.cache
    def folder(family):
        if family in FAMILIES:
            return tiny(family)
        if family in CONFIGS:
            return make_published(model_root / f"masked-{family}", family)
        return make_encoder(model_root / f"masked-{family}", family, mask=True)

    return folder
