"""Reads what a Jinja template writes between the parts of a conversation.

The template renders conversations whose contents are marks. The text between two marks is a
*joint*, such as all that stands between a user's message and the assistant's.
"""

from core.data.dialect import Dialect, Tools
from core.data.example import Message

SYSTEM: Message = {"role": "system", "content": "QQsystem"}
FIRST: Message = {"role": "user", "content": "QQfirst"}
REPLY: Message = {"role": "assistant", "content": "QQreply"}
SECOND: Message = {"role": "user", "content": "QQsecond"}


class CannotFollow(Exception):
    """The Jinja template does not write the marks in order."""


class JointReader:
    """`bos` is the text at the start of a prompt that Ollama adds by itself."""

    def __init__(self, dialect: Dialect, bos: str) -> None:
        self._dialect, self._bos = dialect, bos

    def render(self, messages: list[Message], tools: Tools) -> str:
        return self._dialect.probe(messages, tools).removeprefix(self._bos)

    def around(self, marks: list[str], messages: list[Message], tools: Tools) -> list[str]:
        """Returns the text before, between and after the marks."""
        rest, joints = self.render(messages, tools), []
        for mark in marks:
            joint, found, rest = rest.partition(mark)
            if not found:
                raise CannotFollow
            joints.append(joint)
        return [*joints, rest]

    def between(self, messages: list[Message], tools: Tools | None = None) -> list[str]:
        """Returns the text before, between and after the messages' contents."""
        return self.around([message["content"] for message in messages], messages, tools or [])
