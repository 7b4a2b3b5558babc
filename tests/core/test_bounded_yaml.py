"""The limits on YAML. A document past one would take minutes if it were expanded, so no test needs a clock."""

import pytest
import yaml

from runner.core.bounded_yaml import MAX_BYTES, MAX_DEPTH, MAX_VALUES, parse_yaml, read_yaml
from runner.core.errors import Refusal


def doubling(line: str, first: str, count: int = 28) -> str:
    """Return a document in which each value names the one before it twice."""
    return "\n".join(
        [f"v0: &v0 {first}", *(f"v{n + 1}: &v{n + 1} " + line.replace("@", f"*v{n}") for n in range(count))]
    )


PAST_A_LIMIT = {
    "aliases": (doubling("[@, @]", "[x]"), "aliases stand for more than 50,000 values"),
    "merge keys": (doubling("{<<: [@, @]}", "{k: x}"), "aliases stand for more than 50,000 values"),
    "long text": (doubling("[@, @]", "x" * 100_000, 8), "more than 4 MiB of text"),
    "brackets": ("a: " + "[" * 500, "line 1: lists and mappings are nested more than 32 deep"),
    "dashes": ("- " * 100_000 + "x", "nested more than 32 deep"),
    "nesting by aliases": (doubling("[@]", "[x]", 40), "line 32: lists and mappings are nested"),
    "a cycle": ("a: &a [*a]", r"the alias \*a has no anchor, or stands inside it"),
    "values": ("[" + "x," * MAX_VALUES + "]", "more than 200,000 values"),
    "size": ("#" * MAX_BYTES + "\n", "4 MiB at most"),
    "base 60": ("a: 1" + ":1" * 1000, "more than 1,000 digits"),
    "a wrong tag": ("a: !!bool 3", "Cannot read"),
    "a wrong date": ("a: 2024-13-45", "Cannot read"),
    "syntax": ("a: b\nc: [d", "line 2"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_by_name(case, tmp_path):
    text, message = PAST_A_LIMIT[case]
    (file := tmp_path / "big.yaml").write_text(text)
    with pytest.raises(Refusal, match=message) as refusal:
        read_yaml(file)
    assert str(file) in str(refusal.value)


def test_ordinary_anchors_and_merge_keys_read_as_in_pyyaml():
    entries = "".join(f"- {{<<: *shared, path: part-{n}.jsonl, weight: *w}}\n" for n in range(500))
    text = f"w: &w 0.5\nshared: &shared {{type: chat, roles: {{user: [human]}}}}\ndatasets:\n{entries}"
    assert parse_yaml(text, "text") == yaml.safe_load(text)


def test_the_deepest_nesting_that_is_allowed_is_read():
    text = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    assert parse_yaml(text, "text") == yaml.safe_load(text)
    with pytest.raises(Refusal, match="nested"):
        parse_yaml(f"[{text}]", "text")
