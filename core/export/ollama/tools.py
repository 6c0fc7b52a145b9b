"""The pieces of a Go template that write tools' definitions, calls and results.

It follows templates that define tools in JSON, and gpt-oss's Harmony format.
"""

import json
from dataclasses import dataclass
from itertools import chain

from core.data.dialect import FUNCTION, probe_calls, probe_tool
from core.data.example import Message
from core.data.replies.markers import shared_start
from core.export.ollama.go_syntax import either, for_each, plain, write
from core.export.ollama.joints import FIRST, REPLY, SECOND, SYSTEM, CannotFollow, JointReader

_TOOLS = [probe_tool(), probe_tool("QQother")]
_ARGUMENTS = {"QQkey1": "QQvalue1", "QQkey2": "QQvalue2"}
_NAMESPACE = ("namespace functions {\n\n", "} // namespace functions")


@dataclass(frozen=True)
class ToolParts:
    opening: str  # all that comes before the first user message, if the request has tools
    before_calls: str
    calls: str
    result_to_calls: str
    calls_to_result: str
    result: str
    result_to_result: str
    result_to_reply: str
    result_to_end: str
    beside_calls: str = ""  # the content of a message that has calls
    has_xml_calls: bool = False  # as Qwen3.5 writes them


def tool_parts(reader: JointReader) -> ToolParts | None:
    """Returns the pieces, or None if the template writes tools in another way."""
    try:
        is_harmony = _NAMESPACE[0] in reader.render([FIRST], _TOOLS)
        return _harmony(reader) if is_harmony else _with_json_definitions(reader)
    except CannotFollow:
        return None


def _exchange(count: int) -> list[Message]:
    """Returns a question, this many calls, and their results."""
    calls = probe_calls(*[_ARGUMENTS] * count)
    results: list[Message] = [
        {"role": "tool", "content": f"QQresult{n}", "name": FUNCTION, "tool_call_id": call["id"]}
        for n, call in enumerate(calls["tool_calls"])
    ]
    return [FIRST, calls, *results]


def _with_json_definitions(reader: JointReader) -> ToolParts:
    messages = _exchange(2)
    text = reader.render(messages, _TOOLS)
    is_json = json.dumps(_ARGUMENTS) in text
    call = [FUNCTION, *([json.dumps(_ARGUMENTS)] if is_json else chain(*_ARGUMENTS.items()))]
    marks = ["QQfirst", *call, *call, "QQresult0", "QQresult1"]
    joints = reader.around(marks, messages, _TOOLS)[1:]
    # Ollama reads back no other calls, and has no call's id to write.
    if not (is_json or "<function=" in text) or "QQ" in "".join(joints):
        raise CannotFollow
    to_call, *in_call, to_result, between_results, to_end = joints
    arguments = "{{ json .Function.Arguments }}"
    if not is_json:
        pair = either("$more", write(in_call[2])) + "{{ $more = true }}"
        pair += "{{ $key }}" + write(in_call[1]) + "{{ $value }}"
        arguments = "{{ $more := false }}" + for_each("$key, $value := .Function.Arguments", pair)
    one_call = either("$n", write(in_call[len(call) - 1])) + "{{ .Function.Name }}"
    one_call += write(in_call[0]) + arguments

    # A turn's header is what a call shares with a plain reply. Ollama finds the calls in a
    # completion by the plain text that follows the header in the template.
    header = shared_start(to_call, reader.between([FIRST, REPLY], _TOOLS)[1])
    marker = to_call.removeprefix(header)
    first, second = map(json.dumps, _TOOLS)
    separator = reader.around([first, second], [FIRST], _TOOLS)[1]
    definitions = for_each("$n, $_ := .Tools", either("$n", write(separator)) + "{{ json . }}")
    return ToolParts(
        opening=_opening(reader, (first, second), definitions),
        before_calls=write(header),
        calls=plain(marker) + for_each("$n, $_ := .ToolCalls", one_call),
        calls_to_result=write(to_result),
        result_to_calls=write(_to_next_call(reader, messages, "QQresult1").removesuffix(marker)),
        result="{{ .Content }}",
        result_to_result=write(between_results),
        result_to_reply=write(_after_result(reader, messages, "QQresult1")),
        result_to_end=write(to_end),
        beside_calls="{{ .Content }}",
        has_xml_calls=not is_json,
    )


def _harmony(reader: JointReader) -> ToolParts:
    """Harmony defines tools in TypeScript, makes one call at a time, and quotes its result."""
    messages, result = _exchange(1), json.dumps("QQresult0")
    marks = ["QQfirst", FUNCTION, json.dumps(_ARGUMENTS), FUNCTION, result]
    _, to_call, to_arguments, to_name, to_result, to_end = reader.around(marks, messages, _TOOLS)
    call = "{{ $called = .Function.Name }}{{ $called }}" + write(to_arguments)
    call += "{{ json .Function.Arguments }}"

    mark = '{{ $mark := "?" }}'
    mark += for_each("$required", either("eq . $name", '{{ $mark = "" }}'))
    comment = either(".Description", write("// ") + "{{ .Description }}" + write("\n"))
    kind = for_each("$n, $_ := .Enum", either("$n", write(" | ")) + "{{ json . }}")
    kind = either(".Enum", kind, "{{ toTypeScriptType . }}")
    field = comment + mark + "{{ $name }}{{ $mark }}" + write(": ") + kind + write(",\n")
    fields = "{{ $required := .Required }}" + for_each("$name, $_ := .Properties", field)
    parameters = either(".Properties", write("(_: {\n") + fields + write("})"), write("()"))
    definition = "{{ with .Function }}" + comment + write("type ") + "{{ .Name }}" + write(" = ")
    definition += "{{ with .Parameters }}" + parameters + "{{ end }}{{ end }}"
    definitions = for_each(".Tools", definition + write(" => any;\n\n"))
    return ToolParts(
        opening=_opening(reader, _NAMESPACE, definitions.join(map(write, _NAMESPACE))),
        before_calls=write(to_call),
        result_to_calls=write(_to_next_call(reader, messages, result)),
        calls="{{ with index .ToolCalls 0 }}" + call + "{{ end }}",
        calls_to_result=write(to_name) + "{{ $called }}" + write(to_result),
        result="{{ json .Content }}",
        result_to_result=write("\n"),
        result_to_reply=write(_after_result(reader, messages, result)),
        result_to_end=write(to_end),
    )


def _after_result(reader: JointReader, messages: list[Message], result: str) -> str:
    return reader.around([result, "QQreply"], [*messages, REPLY, SECOND], _TOOLS)[1]


def _to_next_call(reader: JointReader, messages: list[Message], result: str) -> str:
    return reader.around([result, FUNCTION], [*messages, *messages[1:]], _TOOLS)[1]


def _opening(reader: JointReader, ends: tuple[str, str], definitions: str) -> str:
    """Returns the prompt's start, with `definitions` in place of the text from end to end."""

    def opening(messages: list[Message]) -> str:
        before, _, after, _ = reader.around([*ends, "QQfirst"], messages, _TOOLS)
        sides = ("{{ $system }}".join(map(write, s.split("QQsystem"))) for s in (before, after))
        return definitions.join(sides)

    return either("$system", opening([SYSTEM, FIRST]), opening([FIRST]))
