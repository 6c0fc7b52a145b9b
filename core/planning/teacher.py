"""Plans a teacher: checks that it can teach the model, and works out its memory and its time."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from core.data.prepare import PreparedData
from core.data.shapes.faults import brief
from core.data.template import RowError, render
from core.engine.divergence import BYTES_PER_LOGIT, CHUNK_LOGITS
from core.engine.support import stock_path_notice, why_not_served
from core.errors import TuneryError, unsupported
from core.models import sources
from core.models.config import context_length, load_config, sdpa_is_exact, skeleton
from core.models.loading import embedding_rows
from core.models.lora import outline_adapter
from core.models.tokenizer import starting_tokenizer
from core.planning.adapter import settle_quantization
from core.planning.draft import Draft
from core.sizing.fitting import ENOUGH_DISTINCT_TOKENS
from core.sizing.shape import Shape
from core.spec.plan import FrozenModel, Plan, Start
from core.spec.weights import DTYPE_BYTES
from core.workspace.teacher import teachers_among

_PARAM = "algorithm.teacher"
_EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


def check_teacher(draft: Draft, frozen: list[FrozenModel]) -> None:
    """Refuses a teacher that cannot teach this model. The job's own tokens must be settled.

    The teacher takes the student's path, so this also turns off a fast path that it cannot take.
    """
    for start in teachers_among(frozen):
        try:
            _check(draft, start)
        except TuneryError as error:
            if error.param in (None, "model"):
                error.param, error.message = _PARAM, "In the teacher: " + error.message
            raise


def teacher_bytes(draft: Draft, frozen: list[FrozenModel], data: PreparedData) -> int:
    """Returns the memory that a teacher's pass and the divergence take, besides its weights."""
    spec, kind, longest = draft.spec, draft.device.kind, data.longest_sequence
    assert spec.dtype != "auto"
    for outline in map(_skeleton, teachers_among(frozen)):
        most = spec.training.micro_batch_tokens or ENOUGH_DISTINCT_TOKENS[kind]
        shape, tokens = Shape.of(outline), max(min(data.padded_batch_tokens, most), longest)
        # Its pass ends before the student's starts, and leaves only its last hidden states.
        in_layer = DTYPE_BYTES[spec.dtype] * (3 * shape.mlp + 8 * shape.hidden)
        scores = 0 if sdpa_is_exact(outline) else 12 * shape.heads * longest
        logits = min(CHUNK_LOGITS[kind], tokens * shape.outputs)
        return max(tokens * (in_layer + scores), BYTES_PER_LOGIT * logits)
    return 0


def teacher_passes(plan: Plan, shape: Shape) -> float:
    """Returns the cost of the teacher's forward pass, in forward passes of the student."""
    shapes = (
        Shape.of(_skeleton(start)) for start in teachers_among(plan.frozen_models("training"))
    )
    return sum(each.text_parameters for each in shapes) / shape.text_parameters


def _skeleton(start: Start) -> PreTrainedModel:
    return skeleton(start.base, load_config(start.base, start.config_overrides), "tokens")


def _check(draft: Draft, start: Start) -> None:
    spec = draft.spec
    assert spec.objective and spec.objective.teaching
    name = spec.objective.teaching.teacher
    if start.head != "tokens":
        raise unsupported(
            _PARAM, f"'{name}' does not predict next tokens. Choose a causal language model."
        )
    model, tokenizer = _skeleton(start), starting_tokenizer(start)
    _check_vocabulary(draft, name, tokenizer)
    if asked := spec.objective.teaching.quantization:
        if start.adapter_quantization and start.adapter_quantization.method != asked.method:
            problem = f"The teacher is held in {start.adapter_quantization.method}. Leave this out."
            raise unsupported("algorithm.quantization", problem)
        settled = settle_quantization(asked, start, model, draft.note)
        start.adapter_quantization = start.adapter_quantization or settled
    if spec.training.max_length > (context := context_length(model.config) or 2**40):
        raise unsupported(
            "training.max_length", f"The teacher's context is {context} tokens. Lower this."
        )
    if spec.trains and spec.training.fast_path:
        reason = why_not_served(model, spec.training.max_length)
        if spec.attention != "eager" and not sdpa_is_exact(model):
            reason = "it needs eager attention"
        if reason:
            draft.note(stock_path_notice(f"of its teacher, {reason}"))
            spec.training = spec.training.model_copy(update={"fast_path": False})
    if start.adapter:
        outline_adapter(model, sources.with_weights(start.adapter))
    needed = min(len(tokenizer), embedding_rows(draft.model))
    if (rows := model.config.get_text_config().vocab_size) < needed and not start.is_provisional:
        raise unsupported(
            _PARAM,
            f"'{name}' has embeddings for only {rows} of the {needed} tokens. Choose another.",
        )
    if tokenizer.chat_template and _exchange(tokenizer) != _exchange(draft.tokenizer):
        draft.note(
            "The teacher's own chat template differs from this job's. Both models read this job's, "
            "so the teacher may do worse than usual."
        )


def _check_vocabulary(draft: Draft, name: str, teacher: PreTrainedTokenizerBase) -> None:
    """Refuses a teacher for which any id means another token. Equal sizes prove nothing."""
    own, other = (
        {n: t for t, n in each.get_vocab().items()} for each in (draft.tokenizer, teacher)
    )
    differing = sorted(n for n in own.keys() | other.keys() if own.get(n) != other.get(n))
    if not differing:
        return
    first = differing[0]
    shown = [brief(each[first]) if first in each else "no token" for each in (own, other)]
    raise TuneryError(
        f"'{name}' has another vocabulary than this job's model, so their distributions cannot be "
        f"compared. {len(differing):,} ids differ: {first} is {shown[0]} in the model, and "
        f"{shown[1]} in the teacher. Choose a teacher of the model's family, and add no tokens "
        'that it lacks. Or have it answer the rows in a "predict" job, and use SFT on those.',
        code="vocabulary_mismatch",
        param=_PARAM,
    )


def _exchange(tokenizer: PreTrainedTokenizerBase) -> str | None:
    try:
        return render(tokenizer, _EXCHANGE, [], {}, prompt=False)
    except RowError:
        return None
