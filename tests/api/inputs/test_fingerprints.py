"""A function's fingerprint follows what it does, and its stored copy does the same in another process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import runner
from runner.api.inputs.fingerprints import Fingerprint
from runner.api.inputs.staging import stored_entries
from runner.core.user_code import code_digests, load_object
from tests.api.inputs.notebook import cell
from tests.support.tiny import make_tokenizer

SOURCE = """
import dataclasses, enum, functools, math, re
from os import environ
from random import choice
GOOD = {"waa", "wab", "wac", "wad"}
TABLE = {word: len(word) for word in GOOD}
PATTERN = re.compile("w[ab]")

class Mode(enum.Enum):
    SOFT = 1

@dataclasses.dataclass
class Scale:
    factor: float = 2.0
    mode: Mode = Mode.SOFT
    @property
    def twice(self):
        return self.factor * 2
    def __call__(self, value):
        return value * self.twice * self.mode.value

@functools.cache
def steps(n):
    return 0 if n < 1 else steps(n - 1) + 1

def helper(text, bonus=0.25):
    try:
        return sum(word in GOOD or word in {"x", "y", "z"} for word in text.split()) + bonus + TABLE.get(text, 0)
    except KeyError:
        return math.floor(0.5)

def make(offset, scale):
    def reward(completions, **kwargs):
        extra = choice([1]) + len(environ.get("UNSET_VARIABLE", "")) + steps(3) + dict(low=1, high=2)["low"]
        return [scale(helper(text)) + offset + extra + len(PATTERN.findall(text)) for text in completions]
    return reward

reward = functools.partial(make(10, Scale()), unused=7)
"""


def parts(source, number=1):
    return Fingerprint(cell(source, number)["reward"]).parts


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ offset", "- offset"),
        ("make(10", "make(11"),
        ("bonus=0.25", "bonus=0.5"),
        ('"wad"}', '"wae"}'),
        ('"z"}', '"q"}'),
        ("w[ab]", "w[ac]"),
        ("Scale())", "Scale(3.0))"),
        ("factor * 2", "factor * 3"),
        ("SOFT = 1", "SOFT = 2"),
        ("- 1) + 1", "- 1) + 2"),
        ("low=1, high=2", "high=1, low=2"),
        ("math.floor", "math.ceil"),
        ("except KeyError", "except ValueError"),
        ("unused=7", "unused=8"),
    ],
)
def test_an_edit_changes_the_fingerprint(old, new):
    assert old in SOURCE
    assert parts(SOURCE.replace(old, new)) != parts(SOURCE)


def test_layout_comments_and_cells_do_not():
    relaid = SOURCE.replace("    try:\n", '    """Count."""\n    # A comment.\n\n    try:\n') + "\nunrelated = 1"
    assert parts(relaid, 40) == parts(SOURCE)
    # Python compiles math.floor(x) in another way if math is imported in the same cell.
    assert parts(SOURCE.replace("math, re", "re\nmath = __import__('math')")) == parts(SOURCE)


def test_tensors_and_arrays_count_by_value():
    source = "import numpy, torch\nA = numpy.arange(3); T = torch.ones(2).bfloat16()\nreward = lambda: (A, T)"
    kept = cell(source)["reward"]  # so that the second tensor has another address
    assert Fingerprint(kept).parts == parts(source)
    assert parts(source) not in (parts(source.replace("ones", "zeros")), parts(source.replace("(3)", "(1, 4)")))


def test_a_pydantic_model_counts_by_its_fields():
    source = "import pydantic\nclass Answer(pydantic.BaseModel):\n    n: int = 1\nreward = lambda: Answer()"
    kept = cell(source)["reward"]
    assert Fingerprint(kept).parts == parts(source) != parts(source.replace("= 1", "= 2"))


def test_another_process_gets_the_same_fingerprint_and_the_same_values(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "not-to-be-stored")
    reward = cell(SOURCE)["reward"]
    script = (
        "import json, sys\n"
        "from runner.api.inputs.fingerprints import Fingerprint\n"
        "from runner.core.user_code import load_object\n"
        "values = load_object(sys.argv[1], 'it')(completions=['waa x', 'wab'])\n"
        f"{SOURCE}\n"
        "print(json.dumps([values, Fingerprint(reward).parts]))"
    )
    with stored_entries([reward], "reward") as (entry,):
        file = Path(entry.rpartition(":")[0])
        assert file.stat().st_mode & 0o777 == 0o600
        assert b"not-to-be-stored" not in file.read_bytes()
        for seed in "12":
            environment = os.environ | {"PYTHONHASHSEED": seed}
            output = subprocess.check_output([sys.executable, "-c", script, entry], env=environment)
            assert json.loads(output) == [reward(completions=["waa x", "wab"]), Fingerprint(reward).parts]


def test_a_function_that_changes_its_own_variables_is_still_the_same():
    variables = cell(
        "import threading\n"
        "calls = 0; seen = {}; client = None; weight = 1\n"
        "def reward(completions):\n"
        "    global calls, client, made\n"
        "    calls += 1; seen[calls] = 1; made = 1\n"
        "    client = client or threading.Lock()\n"
        "    return [weight]"
    )

    def digests():
        with stored_entries([variables["reward"]], "reward") as (entry,):
            load_object(entry, "it")([])
            return code_digests(entry)

    first = digests()
    assert digests() == digests() == first and variables["calls"] == 3
    variables.update(weight=2, client=None)
    assert [label for label, value in digests().items() if first[label] != value] == ["weight in reward"]


def test_a_new_object_that_equals_a_changed_one_is_stored_as_it_is():
    variables = cell(
        "class Level:\n    def __init__(self, level): self.level = level\n    def __call__(self): self.level += 1"
    )

    def stored_level(reward):
        with stored_entries([reward], "reward") as (entry,):
            reward()
            return load_object(entry, "it", is_fresh=True).level

    used = variables["Level"](1)
    assert stored_level(used) == 1
    assert stored_level(variables["Level"](2)) == 2
    assert stored_level(used) == 1


def test_using_a_tokenizer_does_not_change_it_and_adding_a_token_does():
    variables = cell("def reward(text): return tokenizer(text)")
    tokenizer = variables["tokenizer"] = make_tokenizer()
    before = Fingerprint(variables["reward"]).parts
    tokenizer(["waa wab wac", "waa"], padding=True, truncation=True, max_length=2)
    assert Fingerprint(variables["reward"]).parts == before
    tokenizer.add_tokens(["new"])
    assert Fingerprint(variables["reward"]).parts != before


def test_loading_a_copy_leaves_the_callers_class_alone():
    variables = cell("LIMIT = 1\nclass Reward:\n    def __call__(self):\n        return LIMIT")
    reward = variables["Reward"]()
    with stored_entries([reward], "reward") as (entry,):
        copy = load_object(entry, "it", is_fresh=True)
    variables["LIMIT"] = 2
    assert (reward(), copy()) == (2, 1)


def test_the_files_of_the_users_modules_count(tmp_path, monkeypatch):
    (tmp_path / "own_package").mkdir()
    files = [tmp_path / name for name in ("own_package/part.py", "own_late.py")]
    for file in files:
        file.write_text("def score(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    source = "import own_package.part\ndef reward():\n    import own_late\n    return own_package.part.score()"
    with stored_entries([cell(source)["reward"]], "reward") as (entry,):
        assert set(map(str, files)) <= code_digests(entry).keys()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import threading\nlock = threading.Lock()\ndef reward(): return lock", "reward cannot be pickled.*uses lock"),
        ("class reward: pass", "Pass an instance"),
        ("reward = 3", "neither a function nor a name"),
    ],
)
def test_what_cannot_be_stored_is_refused(source, message):
    with pytest.raises(runner.Refusal, match=message), stored_entries([cell(source)["reward"]], "reward"):
        pass
