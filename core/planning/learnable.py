"""Makes sure that the tokens in a job's loss can be learnt, and that decoding will keep them."""

from collections.abc import Callable, Collection

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from core.data.prepare import PreparedData
from core.models import sources
from core.models.loading import is_tied
from core.models.lora import adapter_settings
from core.models.parameter_map import ParameterMap
from core.models.weight_files import Stored, WeightFiles
from core.planning.untrained_rows import untrained_rows
from core.spec.job import JobSpec
from core.spec.objective import scores_sequences
from core.spec.plan import Start
from core.spec.vocabulary import Vocabulary

Note = Callable[[str], None]
_SHOWN_TOKENS = 10


def settle_trained_tokens(
    vocabulary: Vocabulary,
    spec: JobSpec,
    start: Start,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    data: PreparedData,
    note: Note,
) -> None:
    """Chooses the rows of the embedding and the head that train along with the adapter.

    It runs after the data has been read. `model` is the skeleton, with no adapter yet.
    """
    if not data.has_conversations:  # the template's markers are not in documents
        vocabulary.trained_token_ids = tokenizer.convert_tokens_to_ids(vocabulary.added_tokens)
    if not spec.trains or scores_sequences(start.head):
        return
    if data.has_conversations:
        _warn_of_special_tokens(vocabulary, spec, tokenizer, data.ids_in_loss, note)
        _add_markers_in_loss(vocabulary, tokenizer, data.ids_in_loss)
    frozen = data.ids_in_loss - set(vocabulary.trained_token_ids)
    if spec.lora is None or not frozen:
        return
    untrained = _look_at_rows(vocabulary, start, model, tokenizer, frozen, note)
    if start.adapter and start.adapter_use == "train":
        if (untrained := untrained - _rows_of_adapter(start)) and not spec.lora.modules_to_save:
            note(
                "The base never learnt these tokens of the completions, and the adapter in `model` "
                f"does not train their embeddings: {_shown(tokenizer, untrained)}. Merge it as it "
                'is ("algorithm": "merge"), and start from that job.'
            )
    elif untrained:
        vocabulary.trained_token_ids = sorted({*vocabulary.trained_token_ids, *untrained})
        note(
            "The base never learnt these tokens of the completions, so their embeddings train "
            f"beside the adapter: {_shown(tokenizer, untrained)}"
        )


def _add_markers_in_loss(
    vocabulary: Vocabulary, tokenizer: PreTrainedTokenizerBase, ids: frozenset[int]
) -> None:
    """Trains the template's other markers too, if its end-of-turn token needs training.

    A model that never learnt that token has not learnt the markers of thinking and tool calls
    either. Their rows may still hold random initial values, which look like trained ones.
    """
    trained, template = set(vocabulary.trained_token_ids), str(tokenizer.chat_template)
    if vocabulary.stop_ids[0] in trained:
        markers = {
            id
            for id, token in tokenizer.added_tokens_decoder.items()
            if id in ids and token.content.strip() and token.content in template
        }
        vocabulary.trained_token_ids = sorted(trained | (markers - set(vocabulary.stop_ids)))


def _look_at_rows(
    vocabulary: Vocabulary,
    start: Start,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    ids: frozenset[int],
    note: Note,
) -> set[int]:
    """Returns those of `ids` that the base never learnt, or warns that it cannot tell."""
    added = set(tokenizer.added_tokens_decoder)
    doubtful = (ids & added) - set(vocabulary.stop_ids)
    if not sources.has_weights(start.base):
        vocabulary.awaits_weights = True
        if doubtful:
            note(
                "The weights are not downloaded yet, so this plan cannot tell whether the model "
                f"has learnt {_shown(tokenizer, doubtful)}. A job looks once it has the weights, "
                "and trains the embeddings of any that the model has not."
            )
        return set()
    matrices = _stored_matrices(start, model)
    if matrices is None:
        if doubtful:
            note(
                "The model's embedding is not a plain matrix in a safetensors file, so the plan "
                f"cannot tell whether it has learnt {_shown(tokenizer, doubtful)}. If it has not, "
                "list the embedding and the head in lora.modules_to_save."
            )
        return set()
    suspects = added | set(range(len(tokenizer), vocabulary.embedding_rows))  # the rest is padding
    found = untrained_rows(matrices[-1], ids, suspects)
    # A stop token is written and never continued, so only its row of the head counts.
    for embedding in matrices[:-1]:
        found |= untrained_rows(embedding, ids - set(vocabulary.stop_ids), suspects)
    return found


def _stored_matrices(start: Start, model: PreTrainedModel) -> list[Stored] | None:
    """Returns the embedding, and then the head if that is a matrix of its own."""
    if any(path.suffix != ".safetensors" for path in sources.weight_files(start.base)):
        return None
    files = WeightFiles(start.base)
    groups = ParameterMap(files, model).by_parameter
    layers = [model.get_input_embeddings()]
    if not is_tied(model):
        layers.append(model.get_output_embeddings())
    matrices = []
    for layer in layers:
        weight = getattr(layer, "weight", None)
        names = [n for n, p in model.named_parameters(remove_duplicate=False) if p is weight]
        group = next((groups[name] for name in names if name in groups), None)
        if group is None or group.converter:
            return None
        stored, *scales = files.pieces[next(iter(group.tensors))]
        if scales or len(stored.shape) != 2 or not stored.dtype.is_floating_point:
            return None
        matrices.append(stored)
    return matrices


def _rows_of_adapter(start: Start) -> set[int]:
    """Returns the rows of the embedding that the starting adapter trains."""
    assert start.adapter
    settings = adapter_settings(sources.small_files(start.adapter))
    rows = settings.get("trainable_token_indices") or []
    return {row for ids in (rows.values() if isinstance(rows, dict) else [rows]) for row in ids}


def _warn_of_special_tokens(
    vocabulary: Vocabulary,
    spec: JobSpec,
    tokenizer: PreTrainedTokenizerBase,
    ids: frozenset[int],
    note: Note,
) -> None:
    """Warns of special tokens in completions, which servers would drop when they decode.

    The template's own markers get no warning, since servers that parse them keep them.
    """
    template, named = str(tokenizer.chat_template), spec.special_tokens.additional
    dropped = [
        id
        for id, token in tokenizer.added_tokens_decoder.items()
        if token.special and id in ids and id not in vocabulary.stop_ids
        if token.content in named or token.content not in template
    ]
    if dropped:
        note(
            f"The completions hold special tokens: {_shown(tokenizer, dropped)}. `pipeline()` and "
            "most servers leave those out of an answer. To keep them, list them in `added_tokens`, "
            "and not in special_tokens.additional."
        )


def _shown(tokenizer: PreTrainedTokenizerBase, ids: Collection[int]) -> str:
    tokens = " ".join(tokenizer.convert_ids_to_tokens(sorted(ids)[:_SHOWN_TOKENS]))
    more = len(ids) - _SHOWN_TOKENS
    return f"{tokens} and {more} more" if more > 0 else tokens
