"""Which columns a row's layout reads."""

import pytest

from runner.core.errors import Refusal
from tests.data.tiny import (
    assistant,
    jsonl,
    load,
    user,
)


@pytest.mark.parametrize(
    ("row", "role"),
    [
        ({"prompt": "p", "chosen": " a", "rejected": " b"}, "label"),
        ({"prompt": "p", "completion": " a"}, "margin"),
        ({"messages": [user("q"), assistant("a")]}, "input"),
        ({"text": "some text"}, "system"),
    ],
)
def test_a_mapped_column_that_would_not_be_read_is_refused(tmp_path, row, role):
    with pytest.raises(Refusal, match=rf"no use for data\.columns\.{role}"):
        load(jsonl(tmp_path / "data.jsonl", [{**row, "extra": "1"}]), "completions", columns={role: "extra"})
