"""Cuts a conversation into the segments to tokenise, in time linear in the text that is kept.

Rendering the whole conversation once for each completion would be quadratic. So a late completion
is rendered in a window of a few messages, and the joined windows are checked against whole
renderings. Completions that start beyond `max_length` are only counted.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

from core.data.chat import ChatFormat, Turn, check_prompt
from core.data.dialect import Tools
from core.data.example import Message
from core.data.template import RowError

SHORT = 24  # up to this many messages, a whole rendering costs less than the windows do


@dataclass(frozen=True)
class Segment:
    lead: str  # the whole prompt, or what it adds to the previous segment
    reply: str  # ends with `stop`
    stop: str
    continues: bool  # whether the prompt starts with the previous prompt and its completion


@dataclass
class Segments:
    kept: list[Segment] = field(default_factory=list)
    cut_replies: list[str] = field(default_factory=list)


class _WindowsDiffer(Exception):
    """What the template writes depends on messages outside the window."""


def cut_into_segments(
    chat: ChatFormat,
    messages: list[Message],
    tools: Tools,
    trained: list[int],
    fits: Callable[[str], bool],
) -> Segments:
    """Returns a segment for each trained turn that fits.

    `trained` holds those turns' indices, and `fits` says whether a prompt leaves room for a
    completion.
    """
    conversation = _Conversation(chat, chat.checked(messages, tools), tools, trained, fits)
    try:
        return conversation.segments(uses_windows=True)
    except _WindowsDiffer:
        return conversation.segments(uses_windows=False)


class _Conversation:
    """Renders one conversation's segments.

    Here `place` is a position in the list of trained turns, and `index` a position in `messages`.
    """

    def __init__(
        self,
        chat: ChatFormat,
        messages: list[Message],
        tools: Tools,
        trained: list[int],
        fits: Callable[[str], bool],
    ) -> None:
        self._chat, self._messages, self._tools = chat, messages, tools
        self._trained, self._fits = trained, fits
        self._system = list(takewhile(lambda message: message["role"] == "system", messages))
        users = (index * (message["role"] == "user") for index, message in enumerate(messages))
        self._last_user = list(accumulate(users, max))

    def segments(self, *, uses_windows: bool) -> Segments:
        found, last = Segments(), len(self._trained) - 1
        texts: list[str] = []  # of the sequence so far
        place, is_compared = 0, True
        while place <= last:
            is_late = place > 0 and self._trained[place] >= SHORT
            segment = self._in_window(place) if is_late and uses_windows and texts else None
            if segment:
                texts += [segment.lead, segment.reply]
                is_compared = place == last or place.bit_count() == 1
                if is_compared:
                    self._compare(texts, place)
            else:
                if not is_compared:
                    self._compare(texts, place - 1)
                turn, is_compared = self._whole(place), True
                if is_late and place < last and not self._fits(turn.prompt):
                    skipped = range(place, self._next_that_may_fit(place))
                    found.cut_replies += map(self._cut_reply, skipped)
                    place, texts = skipped.stop, []
                    continue
                segment, texts = _after("".join(texts), turn), [turn.prompt, turn.reply]
            found.kept.append(segment)
            place += 1
        check_prompt("".join(texts), self._messages[: self._trained[-1]])
        return found

    def _whole(self, place: int) -> Turn:
        return self._chat.turn(self._messages[: self._trained[place] + 1], self._tools)

    def _compare(self, texts: list[str], place: int) -> None:
        turn = self._whole(place)
        if "".join(texts) != turn.prompt + turn.reply:
            raise _WindowsDiffer

    def _window(self, place: int, end: int) -> Turn | None:
        """Renders a window of the conversation, or returns None if the template refuses it.

        The window holds the system messages, the latest user turn before it, and the messages from
        the trained turn before `place` up to the index `end`.
        """
        start = self._trained[place - 1]
        question = self._messages[self._last_user[start]]
        try:
            window = [*self._system, question, *self._messages[start : end + 1]]
            return self._chat.turn(window, self._tools)
        except RowError:  # the whole rendering decides whether the row is at fault
            return None

    def _in_window(self, place: int) -> Segment | None:
        """Returns the turn's segment if, in its window, it continues the previous one."""
        previous, turn = (self._window(place, end) for end in self._trained[place - 1 : place + 1])
        if previous is None or turn is None:
            return None
        segment = _after(previous.prompt + previous.reply, turn)
        return segment if segment.continues else None

    def _cut_reply(self, place: int) -> str:
        return (self._window(place, self._trained[place]) or self._whole(place)).reply

    def _next_that_may_fit(self, place: int) -> int:
        """Returns the next trained turn worth rendering after one whose prompt is too long.

        Only a new user turn can make a prompt shorter, as templates then drop earlier reasoning.
        The last turn is always rendered, to measure the row's length.
        """
        last, index = len(self._trained) - 1, self._trained[place]
        if self._last_user[index] > self._trained[place - 1]:
            return last
        later = range(place + 1, last)
        return next((p for p in later if self._last_user[self._trained[p]] > index), last)


def _after(previous: str, turn: Turn) -> Segment:
    if previous and turn.prompt.startswith(previous):
        return Segment(turn.prompt[len(previous) :], turn.reply, turn.stop, continues=True)
    return Segment(turn.prompt, turn.reply, turn.stop, continues=False)
