import pytest

from tests.support.llama_cpp import know_tiny_tokenizers, with_llama_cpp


@pytest.fixture
def gguf_rig(rig, monkeypatch):
    """A rig that has llama.cpp, whose converter takes the tiny models' tokenizers."""
    know_tiny_tokenizers(monkeypatch)
    return with_llama_cpp(rig)
