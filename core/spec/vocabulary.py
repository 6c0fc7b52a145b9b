"""The tokens that a spec may set, and the part of a plan that says which ones a job uses."""

from pydantic import Field

from core.spec.base import Record, SpecSection
from core.spec.weights import Name


class SpecialTokens(SpecSection):
    """Overrides of the tokenizer's special tokens. A token that it lacks is added and trained."""

    bos: Name | None = None
    """The token that starts a sequence."""
    eos: Name | None = None
    """The token that ends a sequence."""
    pad: Name | None = None
    """The padding token."""
    additional: list[Name] = Field([], max_length=10_000)
    """More special tokens, which are never split. Most servers remove special tokens from a
    completion, so list tokens that must be visible in `added_tokens` instead."""


class Vocabulary(Record):
    """The template, the stop tokens and any added tokens."""

    template: str
    """Where the chat template comes from: `model`, `custom`, or a shipped template's name."""
    terminator: str
    """The end-of-turn token, which ends a completion."""
    stop_ids: list[int]
    """The ids on which the export stops generating."""
    added_tokens: list[str]
    """Tokens added to the tokenizer."""
    trained_token_ids: list[int]
    """The rows of the embedding that train with the adapter, because the base never learnt them."""
    embedding_rows: int
    """The embedding's size, with the added tokens."""
    awaits_weights: bool = False
    """Whether the plan could not look for untrained rows of the embedding, because the weights were
    not downloaded yet. A job is planned again once it has them."""
