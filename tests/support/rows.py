"""Building rows of data, and reading them as a job would."""

from hypothesis import HealthCheck, settings

from core.data.example import Example, Row
from core.data.shapes import to_examples
from core.spec.data import DataSpec

seeded = settings(
    derandomize=True,
    database=None,
    max_examples=100,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def turn(role):
    return lambda content, **more: {"role": role, "content": content, **more}


system, user, assistant, tool = map(turn, ["system", "user", "assistant", "tool"])
CHAT = [user("Hi"), assistant("Hello")]
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {}}}}


def convert(*rows, notes=None, **options):
    numbered = [Row(line, fields) for line, fields in enumerate(rows, 1)]
    note = print if notes is None else notes.append
    return list(to_examples(numbered, DataSpec(train="file", **options), note))


def one(row, **options):
    [example] = convert(row, **options)
    assert isinstance(example, Example), example
    return example


GOOD, BAD = assistant("Hello"), assistant("Help yourself")
