"""Picks short excerpts that stand in for the start of a long chat.

Finding a turn in a template's output takes a rendering of the chat up to that turn. Doing so for every turn takes
time that grows with the square of the chat's length. Templates lay a turn out by its neighbours and by the user's
latest request, so an excerpt with those shows the same. Callers check that against a rendering of the whole chat.
"""

from bisect import bisect_left, bisect_right

from runner.core.errors import RowError
from runner.rendering.messages import Message

# Up to this turn, a chat is always rendered from its start.
SHORT_CHAT = 32
# For the rare template that cannot do with excerpts, such as one that numbers its answers.
MAX_TURNS_WITHOUT_EXCERPTS = 400
_NEIGHBOURS = 3


class Excerpts:
    """Picks the turns of a shortened chat that renders like the end of the full one.

    An excerpt holds the opening system turn, the latest user turn before `start`, and the turns from `start` on.
    """

    def __init__(self, messages: list[Message]) -> None:
        self._opens_with_system = messages[0].role == "system"
        self._requests = [index for index, message in enumerate(messages) if message.role == "user"]
        self._answers = [index for index, message in enumerate(messages) if message.is_assistant]

    def start_near(self, index: int) -> int:
        """Return the turn at which an excerpt starts so as to have a few turns before `index`, or 0 for the full chat.

        It is an assistant's turn, so that the roles alternate and each tool result follows its call.
        """
        earlier = bisect_right(self._answers, index - _NEIGHBOURS)
        if not earlier:
            return 0
        return self._answers[earlier - 1]

    def last_user_turn_before(self, index: int) -> int:
        """Return the index of the latest user's turn before this turn, or 0 if there is none."""
        earlier = bisect_left(self._requests, index)
        if not earlier:
            return 0
        return self._requests[earlier - 1]

    def indices(self, start: int, stop: int) -> list[int]:
        """Return the indices of the turns in the excerpt that goes from `start` to just before `stop`."""
        indices = []
        if start and self._opens_with_system:
            indices.append(0)
        if self._requests and self._requests[0] < start:
            indices.append(self.last_user_turn_before(start))
        return [*indices, *range(start, stop)]


def check_length_without_excerpts(messages: list[Message]) -> None:
    """Raise RowError if the chat is too long to be rendered from its start for every turn."""
    if len(messages) > MAX_TURNS_WITHOUT_EXCERPTS:
        raise RowError(
            f"the chat has {len(messages):,} turns. The chat template lays a turn out by turns far before it, "
            f"and the limit is then {MAX_TURNS_WITHOUT_EXCERPTS}. Split it into shorter chats"
        )
