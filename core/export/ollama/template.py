"""Makes a Go template for Ollama from a job's Jinja template.

The Go template writes each message's content, and before it the joint from the message before.
"""

from contextlib import suppress

from core.data.replies.thinking import Thinking
from core.export.ollama.go_syntax import either, literal, plain, write
from core.export.ollama.joints import FIRST, REPLY, SECOND, SYSTEM, CannotFollow, JointReader
from core.export.ollama.tools import ToolParts

_AFTER_RESULT = 'eq $last "tool"'


class GoTemplate:
    def __init__(self, reader: JointReader) -> None:
        self._reader = reader
        self._opening, self.ending = reader.between([FIRST])
        _, self._to_reply, self._to_user, _ = reader.between([FIRST, REPLY, SECOND])
        self._around_system: list[str] = []
        with suppress(CannotFollow):
            self._around_system = reader.between([SYSTEM, FIRST])[:2]

    @property
    def takes_system(self) -> bool:
        return bool(self._around_system)

    def is_exact(self) -> bool:
        """Whether the joints add up to the Jinja template's text for a longer conversation."""
        opening = "QQsystem".join(self._around_system) if self.takes_system else self._opening
        exchange = f"QQfirst{self._to_reply}QQreply{self._to_user}"
        messages = [SYSTEM] * self.takes_system + [FIRST, REPLY] * 2 + [SECOND]
        return self._reader.render(messages, []) == f"{opening}{exchange * 2}QQsecond{self.ending}"

    def text(
        self, system: str | None, tools: ToolParts | None, thinking: Thinking | None, off: str
    ) -> str:
        """Returns the template. `system` is for requests that have no system prompt, and `off`
        ends the prompt of a request that turns thinking off."""
        default = f"or .System {literal(system)}" if system else ".System"
        opening, ending = write(self._opening), write(self.ending)
        if self.takes_system:
            opening = either(
                "$system", "{{ $system }}".join(map(write, self._around_system)), opening
            )
        if off != self.ending:
            ending = either("and .IsThinkSet (not .Think)", write(off), ending)
        reply, result = write(self._to_reply) + "{{ .Content }}", ""
        if tools:
            opening = either(".Tools", tools.opening, opening)
            ending = either(_AFTER_RESULT, tools.result_to_end, ending)
            reply = self._reply_with_calls(tools)
            result = either(_AFTER_RESULT, tools.result_to_result, tools.calls_to_result)
            result += tools.result
        lines = [
            "{{ $system := " + default + ' }}{{ $last := "" }}{{ $called := "" }}',
            opening,
            '{{ range .Messages }}{{ if ne .Role "system" }}' + _thinking_tags(thinking),
            '{{ if eq .Role "user" }}' + either("$last", write(self._to_user)) + "{{ .Content }}",
            '{{ else if eq .Role "assistant" }}' + reply,
            "{{ else }}" + result,
            "{{ end }}{{ $last = .Role }}{{ end }}{{ end }}",
            ending,
        ]
        return "\n".join("{{-" + line.removeprefix("{{") for line in lines if line)

    def _reply_with_calls(self, tools: ToolParts) -> str:
        # Ollama looks for the calls' marker in the first `if` that names .ToolCalls.
        calling = either(_AFTER_RESULT, tools.result_to_calls, tools.before_calls)
        answering = either(_AFTER_RESULT, tools.result_to_reply, write(self._to_reply))
        turn = either("$has_calls", calling + tools.beside_calls, answering + "{{ .Content }}")
        return "{{ $has_calls := .ToolCalls }}" + turn + either(".ToolCalls", tools.calls)


def _thinking_tags(thinking: Thinking | None) -> str:
    """Returns text that is never written, from which Ollama learns the markers of reasoning."""
    if thinking is None:
        return ""
    opening, closing = (plain(marker.strip()) for marker in (thinking.opening, thinking.closing))
    return either("false", opening + "{{ .Thinking }}" + closing)
