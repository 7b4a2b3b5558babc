"""Short stand-ins for the start of a long chat.

Finding a turn in a template's output takes a rendering of the chat up to that turn. Doing so for every turn takes
time that grows with the square of the chat's length. Templates lay a turn out by its neighbours and by the user's
latest request, so an excerpt with those shows the same. Callers check that against a rendering of the whole chat.
"""

from bisect import bisect_left, bisect_right

from runner.core.errors import RowError
from runner.data.layouts.turns import Turn, is_assistant

# Up to this turn, a chat is always rendered from its start.
SHORT_CHAT = 32
# For the rare template that cannot do with excerpts, such as one that numbers its answers.
MAX_TURNS_WITHOUT_EXCERPTS = 400
_NEIGHBOURS = 3


class Excerpts:
    """An excerpt holds the opening system turn, the latest request before `start`, and the turns from `start` on."""

    def __init__(self, turns: list[Turn]) -> None:
        self._opening = [0] if turns[0]["role"] == "system" else []
        self._requests = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        self._answers = [index for index, turn in enumerate(turns) if is_assistant(turn)]

    def start_near(self, index: int) -> int:
        """Return the start of an excerpt that has a few turns before this one, or 0 for the whole chat.

        It is an assistant's turn, so that the roles alternate and each tool result follows its call.
        """
        earlier = bisect_right(self._answers, index - _NEIGHBOURS)
        return self._answers[earlier - 1] if earlier else 0

    def request_before(self, index: int) -> int:
        """Return the index of the latest user's turn before this turn, or 0 if there is none."""
        earlier = bisect_left(self._requests, index)
        return self._requests[earlier - 1] if earlier else 0

    def indices(self, start: int, stop: int) -> list[int]:
        """Return the turns of the excerpt that goes from `start` to just before `stop`."""
        if not start:
            return list(range(stop))
        request = [self.request_before(start)] if self._requests and self._requests[0] < start else []
        return [*self._opening, *request, *range(start, stop)]


def check_length_without_excerpts(turns: list[Turn]) -> None:
    """Raise RowError if the chat is too long to be rendered from its start for every turn."""
    if len(turns) > MAX_TURNS_WITHOUT_EXCERPTS:
        raise RowError(
            f"the chat has {len(turns):,} turns. The chat template lays a turn out by turns far before it, "
            f"and the limit is then {MAX_TURNS_WITHOUT_EXCERPTS}. Split it into shorter chats"
        )
