"""Works out from a chat template how its model writes a completion, by rendering probes."""

from dataclasses import replace

from core.data.chat import ChatFormat
from core.data.dialect import ASK, CALL, CONTENT, PLAIN_REPLY, RESULT, TOOLS, probe_calls
from core.data.example import Message
from core.data.replies.format import ReplyFormat
from core.data.replies.probing_calls import ARGUMENTS, call_formats
from core.data.template import RowError


def read_reply_format(chat: ChatFormat) -> ReplyFormat:
    """Returns the format that parses completions as `chat` renders them for training."""
    found = ReplyFormat(chat.thinking)

    def written(reply: Message, *earlier: Message) -> str:
        """Returns the text between the reasoning and the stop token, or "" if it is refused."""
        try:
            turn = chat.turn([ASK, *earlier, reply], TOOLS if "tool_calls" in reply else [])
        except RowError:
            return ""
        text = found.opening_in(turn.prompt) + turn.reply.removesuffix(turn.stop)
        return ReplyFormat(chat.thinking).split(text, None).content

    plain = written(PLAIN_REPLY)
    opening, _, closing = plain.partition(CONTENT)
    call = probe_calls(ARGUMENTS)
    # Some templates write an empty text, with its markers, before a call.
    one, two = (
        written(reply).removeprefix(opening) for reply in (call, probe_calls(ARGUMENTS, ARGUMENTS))
    )
    found = replace(found, calls=call_formats(one, two))
    # Others have further markers for a text that comes with a call.
    with_call = written({**call, "content": CONTENT})
    for call_format in found.calls:
        with_call = call_format.split(with_call, TOOLS)[0]
    before, holds_text, after = with_call.partition(CONTENT)
    others = [(before, after)] if holds_text and before.strip() else []
    openings, closings = zip((opening, closing), *others, strict=True)
    after_result = written(PLAIN_REPLY, CALL, RESULT) if found.calls else ""
    header = after_result.removesuffix(plain) if after_result.endswith(plain) else ""
    return replace(
        found,
        header=header if header.strip() else "",
        text_openings=tuple(filter(None, dict.fromkeys(openings))),
        text_closings=tuple(filter(None, dict.fromkeys(closings))),
    )
