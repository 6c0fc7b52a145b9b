"""Tokenising with the chat templates of real models."""

from tests.support.conversations import Tokens
from tests.support.real_templates import tokenizer_and_stops

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "code": {"type": "string", "description": "The postcode."},
    "days": {"type": "integer", "description": "How long."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
FUNCTION = {"name": "forecast", "description": "Tells the weather.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def tokens_for(name, **spec):
    tokenizer, stops = tokenizer_and_stops(name)
    return Tokens(tokenizer, stops=stops, **{"max_length": 20_000} | spec)
