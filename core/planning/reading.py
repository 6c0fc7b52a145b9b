"""Reading a job's data in the form that its algorithm needs."""

from collections.abc import Callable
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from core.data.filling import FillingEncoder
from core.data.preferences import ConversationEncoder, LabelEncoder, PairEncoder
from core.data.prepare import DataPass, PreparedData
from core.data.prompts import PromptEncoder, WithoutPrefills
from core.data.tally import Sharing
from core.data.tokens import Encoder, RowEncoder, tokenize
from core.data.usage import Usage
from core.evaluation.scoring import EXAMPLES_AT_ONCE
from core.models.probe import PROBE_TOKENS
from core.planning.grading import GraderTrials
from core.protocol.tasks import PlanTask
from core.spec.data_summary import DataSummary
from core.spec.diffusion import Diffusion
from core.spec.job import JobSpec
from core.spec.reinforcement import Online
from core.spec.vocabulary import Vocabulary


def read_data(
    spec: JobSpec,
    tokenizer: PreTrainedTokenizerBase,
    vocabulary: Vocabulary,
    task: PlanTask,
    note: Callable[[str], None],
    reply_length: int | None = None,
) -> PreparedData:
    algorithm, data, training = spec.objective, spec.data, spec.training
    if data is None:
        return PreparedData(DataSummary(), PROBE_TOKENS, PROBE_TOKENS, has_conversations=False)
    if spec.evaluates:  # with no step to fit, a pass takes as many rows as memory allows
        training = training.model_copy(update={"batch_size": EXAMPLES_AT_ONCE})
    replies = Encoder(tokenizer, vocabulary, training.max_length)
    graders = [
        *spec.evaluation.graders,
        *(algorithm.graders if isinstance(algorithm, Online) else []),
    ]
    usage = Usage(algorithm.data_kind if algorithm else "prompts", replies.chat, graders)

    def read_with(encoder: RowEncoder) -> PreparedData:
        return DataPass(data, training, tokenizer, encoder, usage, task, note).run()

    if isinstance(algorithm, Diffusion):
        filling = FillingEncoder(tokenizer, vocabulary, training.max_length, reply_length)
        read = read_with(filling)
        if filling.longer_replies > filling.replies / 10:
            note(
                f"{filling.longer_replies} of {filling.replies} replies are longer than "
                f"algorithm.reply_length ({filling.reply_length}). They train whole, but the "
                "sampler writes no more than that unless it is told to."
            )
        return replace(
            read, reply_length=filling.reply_length, maskable_share=filling.maskable_share
        )

    if algorithm is None:
        alone = PromptEncoder(tokenizer, replies, "evaluate", training.max_length, lambda _: None)
        return read_with(alone)
    if not isinstance(algorithm, Online):
        encoders: dict[str, RowEncoder] = {
            "replies": replies,
            "pairs": PairEncoder(replies, algorithm.name),
            "conversation_pairs": PairEncoder(
                ConversationEncoder(tokenizer, replies), algorithm.name
            ),
            "labelled": LabelEncoder(replies, algorithm.name),
        }
        return read_with(encoders[algorithm.data_kind])

    spec = spec.model_copy(update={"training": training})
    return _read_prompts(spec, algorithm, tokenizer, replies, read_with, task, note)


def _read_prompts(
    spec: JobSpec,
    algorithm: Online,
    tokenizer: PreTrainedTokenizerBase,
    replies: Encoder,
    read_with: Callable[[RowEncoder], PreparedData],
    task: PlanTask,
    note: Callable[[str], None],
) -> PreparedData:
    """Reads the prompts of RL, tries the graders on them, and leaves room for the answers."""
    training = spec.training
    trials, room = GraderTrials(algorithm.graders, task), algorithm.max_new_tokens
    with trials.panel:
        prompts = PromptEncoder(
            tokenizer, replies, algorithm.name, training.max_length - room, trials.check
        )
        read = read_with(WithoutPrefills(prompts))
        read.summary.grader_preview = trials.preview(
            lambda text: len(tokenize(tokenizer, [text])[0]), note
        )
        trials.warn(spec, tokenizer, note)
    longest, answers = read.longest_sequence + room, training.batch_size * algorithm.group_size
    assert read.sharing
    distinct = read.sharing.batch + room * answers // algorithm.minibatches
    return replace(
        read,
        sharing=Sharing(read.longest_sequence, longest, distinct),
        longest_sequence=longest,
        padded_batch_tokens=longest * answers // algorithm.minibatches,
    )
