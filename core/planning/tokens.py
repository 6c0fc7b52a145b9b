"""Plans a job's vocabulary: its chat template, its stop tokens and any tokens that it adds."""

from core.data.vocabulary import fit_vocabulary
from core.errors import unsupported
from core.models.config import own_stop_ids
from core.models.loading import embedding_rows, grow_embedding
from core.planning.diffusion import DiffusionPlanner
from core.planning.draft import Draft
from core.protocol.tasks import PendingParent
from core.spec.vocabulary import Vocabulary


def plan_vocabulary(draft: Draft, masks: DiffusionPlanner | None) -> Vocabulary:
    """Adds the job's tokens to the tokenizer, and grows the skeleton's embedding to hold them."""
    spec, start, model, parent = draft.spec, draft.start, draft.model, draft.task.parent
    stops = own_stop_ids([source for source in (start.adapter, start.base) if source], model.config)
    if isinstance(parent, PendingParent):
        stops = parent.plan.vocabulary.stop_ids
    family = masks.family if masks else None
    vocabulary = fit_vocabulary(
        draft.tokenizer, spec, embedding_rows(model), stops, draft.note, start.head, family
    )
    if start.adapter_use == "train" or not spec.trains:
        _keep_embedding_frozen(vocabulary, draft)
    grow_embedding(model, vocabulary.embedding_rows)
    if masks:
        masks.check(vocabulary)
    return vocabulary


def _keep_embedding_frozen(vocabulary: Vocabulary, draft: Draft) -> None:
    """Refuses new tokens in a job that cannot train rows of the embedding."""
    spec = draft.spec
    setting = "added_tokens" if spec.added_tokens else "special_tokens"
    if vocabulary.added_tokens and not spec.makes_model:
        raise unsupported(
            "chat_template" if spec.chat_template else setting,
            f"The model lacks the token {vocabulary.added_tokens[0]}, and an evaluation trains "
            "none. Use the model's own template and tokens.",
        )
    if vocabulary.added_tokens:
        raise unsupported(
            setting,
            f"The adapter in `model` cannot learn new tokens ({vocabulary.added_tokens[0]}). "
            'Merge it as it is ("algorithm": "merge"), and start from that job.',
        )
    if vocabulary.trained_token_ids and spec.trains:
        draft.note(
            f"The base does not stop on {vocabulary.terminator}, and the adapter does not "
            "train that token's embedding, so the model may be slow to learn to stop."
        )
    vocabulary.trained_token_ids = []
