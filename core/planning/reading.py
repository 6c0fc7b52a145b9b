"""Reads a job's data in the form that its algorithm declares."""

from collections.abc import Callable
from dataclasses import replace

from core.algorithms.base import EXAMPLES_AT_ONCE
from core.data.classes import TextEncoder
from core.data.filling import FillingEncoder
from core.data.preferences import ConversationEncoder, LabelEncoder, PairEncoder
from core.data.prepare import DataPass, PreparedData
from core.data.prompts import PromptEncoder, WithoutPrefills
from core.data.tally import Sharing
from core.data.tokens import Encoder, RowEncoder, tokenize
from core.data.usage import UsageTracker
from core.models.probe import PROBE_TOKENS
from core.planning.draft import Draft
from core.planning.episodes import read_for_episodes
from core.planning.grading import GraderTrials
from core.spec.data_summary import DataSummary
from core.spec.reinforcement import Online
from core.spec.vocabulary import Vocabulary

_Read = Callable[[RowEncoder], PreparedData]


def read_data(draft: Draft, vocabulary: Vocabulary, reply_length: int | None) -> PreparedData:
    """Tokenises and checks every row. Only masked diffusion has a `reply_length`."""
    spec, tokenizer = draft.spec, draft.tokenizer
    objective, data, training = spec.objective, spec.data, spec.training
    if data is None:
        return PreparedData(DataSummary(), PROBE_TOKENS, PROBE_TOKENS, has_conversations=False)
    if not spec.trains:  # It has no steps, so a pass takes as many rows as memory allows.
        training = training.model_copy(update={"batch_size": EXAMPLES_AT_ONCE})
    replies = Encoder(tokenizer, vocabulary, training.max_length, draft.images)
    graders = [*spec.evaluation.graders, *(spec.sampling.graders if spec.sampling else [])]
    usage = UsageTracker(objective.data_kind if objective else "prompts", replies.chat, graders)
    usage.has_environment = spec.environment is not None

    def read_with(encoder: RowEncoder) -> PreparedData:
        task, note = draft.task, draft.note
        return DataPass(data, training, tokenizer, encoder, usage, task, note, draft.images).run()

    if objective is None:
        name, longest = spec.algorithm.name, training.max_length
        return read_with(PromptEncoder(tokenizer, replies, name, longest, lambda _: None))
    if objective.masking:
        filling = FillingEncoder(tokenizer, vocabulary, training.max_length, reply_length)
        return _read_for_masking(draft, filling, read_with)
    if objective.sampling:
        sized = replace(draft, spec=spec.model_copy(update={"training": training}))
        return _read_prompts(sized, objective.sampling, vocabulary, replies, read_with)
    if room := objective.sampled_tokens:
        longest = training.max_length - room
        prompts = PromptEncoder(tokenizer, replies, objective.name, longest, lambda _: None)
        return _with_completions(read_with(WithoutPrefills(prompts)), room, training.batch_size)
    if objective.data_kind == "classes":
        return read_with(TextEncoder(tokenizer, replies, training.max_length))
    encoders: dict[str, RowEncoder] = {
        "replies": replies,
        "pairs": PairEncoder(replies, objective.name),
        "conversation_pairs": PairEncoder(ConversationEncoder(tokenizer, replies), objective.name),
        "labelled": LabelEncoder(replies, objective.name),
    }
    return read_with(encoders[objective.data_kind])


def _read_for_masking(draft: Draft, filling: FillingEncoder, read_with: _Read) -> PreparedData:
    """Reads the completions of masked diffusion, each filled up to one length."""
    read = read_with(filling)
    if filling.longer_replies > filling.replies / 10:
        draft.note(
            f"{filling.longer_replies} of {filling.replies} replies are longer than "
            f"algorithm.reply_length ({filling.reply_length}). They train whole, but the "
            "sampler writes no more than that unless it is told to."
        )
    return replace(read, reply_length=filling.reply_length, maskable_share=filling.maskable_share)


def _read_prompts(
    draft: Draft, algorithm: Online, vocabulary: Vocabulary, replies: Encoder, read_with: _Read
) -> PreparedData:
    """Reads the prompts of RL, tries the graders on them, and leaves room for the completions."""
    training, tokenizer = draft.spec.training, draft.tokenizer
    trials, room = GraderTrials(algorithm.graders, draft.task), algorithm.tokens_after_prompt
    with trials.grader_set:
        prompts = PromptEncoder(
            tokenizer, replies, algorithm.name, training.max_length - room, trials.check
        )
        if algorithm.played_in:
            read = read_for_episodes(draft, vocabulary, WithoutPrefills(prompts), read_with)
        else:
            read = read_with(WithoutPrefills(prompts))
        read.summary.grader_preview = trials.preview(
            lambda text: len(tokenize(tokenizer, [text])[0]), draft.note
        )
        trials.warn(draft.spec, tokenizer, draft.note)
    completions = training.batch_size * algorithm.group_size // algorithm.minibatches
    return _with_completions(read, room, completions)


def _with_completions(read: PreparedData, room: int, completions: int) -> PreparedData:
    """Returns the prompts' sizes once a batch has this many completions of `room` tokens."""
    assert read.sharing
    longest, distinct = read.longest_sequence + room, read.sharing.batch + room * completions
    return replace(
        read,
        sharing=Sharing(read.longest_sequence, longest, distinct),
        longest_sequence=longest,
        padded_batch_tokens=longest * completions,
    )
