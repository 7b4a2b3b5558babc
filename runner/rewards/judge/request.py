"""The fields of the judge's requests, which follow what its server takes and what its model needs."""

import re
from collections.abc import Callable
from typing import Any

from runner.rewards.judge.endpoint import CUT_OFF, Reply

REPLY_TOKENS = 512
REASONING_TOKENS = 8192  # a reasoning model's thought counts against the limit too
_LIMITS = ("max_tokens", "max_completion_tokens")
# A server that finds a text too long names the limit's field as well.
_ABOUT_LENGTH = re.compile(r"context|too (?:large|long)|exceed|reduce the length", re.IGNORECASE)
_ABOUT_A_FIELD = re.compile(r"unsupported|not supported|parameter", re.IGNORECASE)


class JudgeRequest:
    """Asks for a short, deterministic reply, and gives up only the fields that the server rejects.

    OpenAI's reasoning models take neither `max_tokens` nor a `temperature`. No list of model names could keep up with
    them, and a gateway renames them anyway.
    """

    def __init__(self, model: str, given: dict[str, Any]) -> None:
        """`given` are the user's fields, where None removes one."""
        self._given, self._has_own_limit = given, any(name in given for name in _LIMITS)
        defaults = {"model": model, "temperature": 0} | ({} if self._has_own_limit else {"max_tokens": REPLY_TOKENS})
        self.first_fields = {name: value for name, value in (defaults | given).items() if value is not None}
        self._rejected: frozenset[str] = frozenset()  # the fields that the server is known not to take

    def send(self, question: str, post: Callable[[dict[str, Any]], Reply]) -> Reply:
        """Return the reply to one question, asking again as often as a rejected field or a long thought needs."""
        messages = {"messages": [{"role": "user", "content": question}]}
        left_out = self._rejected
        while True:
            fields = self._fields(left_out)
            reply = post(fields | messages)
            if not (rejected := self._rejected_fields(fields, reply)):
                break
            left_out |= rejected
        # An error may only have quoted the request. The fields were its cause if the server takes it without them.
        if not reply.is_rejection:
            self._rejected |= left_out
        is_short = not self._has_own_limit and "max_tokens" in fields
        if reply.fault == CUT_OFF and reply.has_thought and is_short:
            longer = post(fields | {"max_tokens": REASONING_TOKENS} | messages)
            return reply if longer.is_rejection else longer  # the server's context may be too short for it
        return reply

    def _fields(self, rejected: frozenset[str]) -> dict[str, Any]:
        fields = dict(self.first_fields)
        if "temperature" in rejected:
            del fields["temperature"]
        if "max_tokens" in rejected:
            limit = fields.pop("max_tokens")
            fields.setdefault("max_completion_tokens", limit if self._has_own_limit else REASONING_TOKENS)
        return fields

    def _rejected_fields(self, fields: dict[str, Any], reply: Reply) -> set[str]:
        """A temperature that the user has set is not dropped, so that its rejection is seen."""
        if not reply.is_rejection or _ABOUT_LENGTH.search(reply.text):
            return set()
        optional = ["max_tokens"] if "temperature" in self._given else ["max_tokens", "temperature"]
        sent = {name for name in optional if name in fields}
        if any(name in reply.text.lower() for name in ("max_tokens", "temperature")):
            return {name for name in sent if name in reply.text.lower()}
        return sent if _ABOUT_A_FIELD.search(reply.text) else set()  # a gateway may not pass on which it was
