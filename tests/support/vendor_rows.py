"""Rows of data in the formats of other vendors."""

import json

from tests.support.rows import WEATHER, assistant, system, tool, user

OSLO, SUNNY = {"city": "Oslo"}, '{"sky": "clear"}'
SCHEMA = WEATHER["parameters"]


def typed(kind, value):
    return {"type": kind, "value": value}


def call(city, **more):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"type": "function", "function": function, **more}


def parts(role, *given):
    return {"role": role, "parts": list(given)}


RESPONSES = {
    "instructions": "Be brief.",
    "input": "Hi",
    "tools": [{"type": "function", **WEATHER}],
    "output": [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Ask."}]},
        {
            "type": "function_call",
            "call_id": "c1",
            "name": "weather",
            "arguments": json.dumps(OSLO),
            "status": "completed",
        },
        {"type": "function_call_output", "call_id": "c1", "output": SUNNY},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Sun.", "annotations": []}],
        },
    ],
}
GEMINI = {
    "systemInstruction": parts("system", {"text": "Be brief."}),
    "tools": [
        {"functionDeclarations": [WEATHER | {"parameters": SCHEMA | {"type": "OBJECT"}}]},
    ],
    "contents": [
        parts("user", {"text": "Hi"}),
        parts(
            "model",
            {"text": "Ask.", "thought": True},
            {"functionCall": {"id": "c1", "name": "weather", "args": OSLO}},
        ),
        parts("user", {"function_response": {"id": "c1", "response": {"sky": "clear"}}}),
        parts("model", {"text": "Sun."}),
    ],
}
BEDROCK = {
    "system": [{"text": "Be brief."}],
    "toolConfig": {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]},
    "messages": [
        user([{"text": "Hi"}]),
        assistant(
            [
                {"reasoningContent": {"reasoningText": {"text": "Ask."}}},
                {"toolUse": {"toolUseId": "c1", "name": "weather", "input": OSLO}},
            ]
        ),
        user([{"toolResult": {"toolUseId": "c1", "content": [{"json": {"sky": "clear"}}]}}]),
        assistant([{"text": "Sun."}]),
    ],
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "tools": [{"name": "weather", "input_schema": SCHEMA}],
    "messages": [
        user("Hi"),
        assistant(
            [
                {"type": "thinking", "thinking": "Ask."},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": OSLO},
            ]
        ),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": SUNNY, "is_error": False}]),
        assistant("Sun."),
    ],
}
LLAMA_FACTORY = {
    "tools": json.dumps([WEATHER]),
    "messages": [
        system([typed("text", "Be brief.")], loss_weight=0.0),
        user([typed("text", "Hi")], loss_weight=0.0),
        assistant(
            [
                typed("reasoning", "Ask."),
                typed("tool_call", json.dumps({"id": "c1", "name": "weather", "arguments": OSLO})),
            ],
            loss_weight=1.0,
        ),
        tool([typed("text", SUNNY)], tool_call_id="c1", loss_weight=0.0),
        assistant([typed("text", "Sun.")], loss_weight=1.0),
    ],
}
