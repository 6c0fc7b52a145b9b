"""Plans a job's environment: finds its tools, tries it on a few rows, and previews an episode."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from typing import Self

from core.data.dialect import ASK, CALL, RESULT, Tools
from core.data.example import BadRow, Example, FunctionCall, Message, ToolCall
from core.data.prepare import PreparedData
from core.data.shapes.faults import ParseError
from core.data.shapes.tools import parse_tools
from core.data.tally import Tally
from core.data.template import RowError, bad_template
from core.data.tokens import Encoded, LeftOut, RowEncoder
from core.data.transcript import EpisodeFormat, Transcript
from core.episodes.calls import GRACE_SECONDS, blaming, opening_call
from core.episodes.connections import handler_name
from core.episodes.episode import check_leaves_room
from core.episodes.messages import opening_messages, replies_to
from core.episodes.plugin_process import PluginProcess
from core.errors import unsupported
from core.graders import Answer
from core.planning.draft import Draft
from core.protocol.calls import TrialCall, add_trial_calls
from core.spec.data_summary import PreviewRow
from core.spec.environment import EnvironmentPlan
from core.spec.vocabulary import Vocabulary

TRIED_ROWS = 3
_TOO_LONG = (
    "Its prompt, with the tools, leaves less than algorithm.environment.max_tokens within "
    "training.max_length. Raise that, or lower max_tokens."
)


def read_for_episodes(
    draft: Draft,
    vocabulary: Vocabulary,
    prompts: RowEncoder,
    read_with: Callable[[RowEncoder], PreparedData],
) -> PreparedData:
    """Reads the rows with the environment's tools in their prompts, and tries the environment."""
    with _EnvironmentTrials(draft, vocabulary) as trials:
        encoder = _EpisodePrompts(prompts, trials.plan.tools)
        read = read_with(encoder)
        read.summary.environment = trials.plan
        read.summary.preview = trials.preview(encoder.first_rows)
    return read


class _EpisodePrompts:
    """Encodes each row's prompt with the environment's tools, unless the row lists its own."""

    def __init__(self, encoder: RowEncoder, tools: Tools) -> None:
        self._encoder, self._tools = encoder, tools
        self.first_rows: list[Answer] = []

    def encode(self, examples: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        for row in self._encoder.encode(list(map(self._with_tools, examples))):
            if isinstance(row, Encoded) and row.examples:
                [[prompt]] = row.examples
                # The environment reads the columns, so equal prompts may be different tasks.
                prompt.task = json.dumps(prompt.about["columns"], default=str)
                if len(self.first_rows) < TRIED_ROWS:
                    self.first_rows.append(Answer(**prompt.about))
            elif isinstance(row, Encoded):
                row = replace(row, why_empty=_TOO_LONG)
            yield row

    def _with_tools(self, example: Example | BadRow) -> Example | BadRow:
        if isinstance(example, BadRow):
            return example
        if example.images:
            raise unsupported(
                "algorithm.environment",
                f"The row at line {example.line} has an image, and episodes take text alone. To "
                'leave an image column out, set "images": "" in data.columns.',
            )
        return replace(example, tools=example.tools or self._tools)


class _EnvironmentTrials:
    """Tries the environment on the first rows. A plug-in runs here, while the plan is made. An
    environment in the user's process runs there, after the plan and before the job queues."""

    def __init__(self, draft: Draft, vocabulary: Vocabulary) -> None:
        assert draft.spec.environment
        self._draft, self._environment, now = (
            draft,
            draft.spec.environment,
            datetime.now().astimezone(),
        )
        self._format = EpisodeFormat(draft.tokenizer, vocabulary, now)
        self._stack, self._plugin, tools = ExitStack(), None, self._environment.tools
        with blaming(self._environment, "cannot be used", "invalid_environment"):
            if self._environment.plugin:
                self._plugin = PluginProcess(self._environment, draft.task.access)
                self._stack.callback(self._plugin.close)
                tools = tools or self._plugin.tools
            self.plan = EnvironmentPlan(tools=_parsed(tools), planned_at=now)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def preview(self, rows: list[Answer]) -> list[PreviewRow]:
        """Returns the sequences of a made-up episode for each row, which it tries first."""
        spec, previews = self._draft.spec, []
        for row in rows:
            with blaming(self._environment, f"failed on line {row.line}", "invalid_environment"):
                planned = Transcript(self._format, row.messages, row.tools)
                transcript = Transcript(self._format, self._tried(row), row.tools)
                longest = len(planned.prompt) + spec.tokens_after_prompt
                check_leaves_room(transcript, min(longest, spec.training.max_length))
                self._play_made_up_turns(transcript, row.tools)
            previews += [
                PreviewRow(line=row.line or 0, spans=Tally(self._draft.tokenizer).spans(sequence))
                for sequence in transcript.sequences
            ]
        return previews

    def _tried(self, row: Answer) -> list[Message]:
        """Tries the environment on a row, and returns the prompt, as far as it is known here."""
        call = opening_call(self._draft.spec, row, seed=0)
        if self._plugin:
            return opening_messages(row.messages, self._plugin.submit("try", call).result())
        handler = handler_name(self._environment)
        trial = TrialCall(
            handler=handler,
            method="try",
            payload=call,
            line=row.line,
            timeout_seconds=call["seconds"] + GRACE_SECONDS,
        )
        add_trial_calls(self._draft.task.output, [trial])
        return row.messages

    def _play_made_up_turns(self, transcript: Transcript, tools: Tools) -> None:
        """Adds two turns, which also shows that the template can carry an episode."""
        text: Message = {"role": "assistant", "content": "(the model's completion)"}
        if not tools:
            transcript.add_example(text)
            transcript.add_replies([{"role": "user", "content": "(the environment's message)"}])
        elif not self._format.reply_format.calls:
            self._format.chat.checked([ASK, CALL, RESULT], tools)  # It may drop them altogether.
            raise bad_template("writes tool calls in a form that cannot be read back")
        else:
            function: FunctionCall = {"name": tools[0]["function"]["name"], "arguments": {}}
            call: ToolCall = {"type": "function", "id": "call00000", "function": function}
            turn = transcript.add_example({**text, "content": "", "tool_calls": [call]})
            if "tool_calls" not in turn.message:
                raise RowError(
                    f"A call to the tool {function['name']} cannot be read back. Rename it, with "
                    "letters, digits and underscores."
                )
            result = {"role": "tool", "content": "(the tool's result)"}
            transcript.add_replies(replies_to(turn.message, [result]))
        transcript.add_example(text)


def _parsed(tools: Tools) -> Tools:
    try:
        return parse_tools(tools)
    except ParseError as error:
        raise RowError(f"Its tools cannot be read: {error}") from None
