"""Chat completions."""

from tunery.types.base import Result


class Message(Result):
    role: str
    content: str | None
    reasoning_content: str | None = None


class Choice(Result):
    index: int
    message: Message
    finish_reason: str


class Usage(Result):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ChatCompletion(Result):
    id: str
    model: str
    choices: list[Choice]
    usage: Usage

    @property
    def text(self) -> str:
        return self.choices[0].message.content or ""


class ChatPiece(Result):
    """A part of a streamed completion. The last has a `finish_reason`."""

    index: int
    text: str
    reasoning: str = ""
    finish_reason: str | None
