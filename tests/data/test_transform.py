"""`data.transform` and dotted paths, which lead any layout to a known one."""

import json
from dataclasses import replace

import pytest

from runner.check.paths import resolve_paths
from runner.config.credentials import redacted
from runner.config.sections.data import SourceConfig
from runner.core.errors import Refusal
from runner.data import transform
from runner.data.prepare import held_out, prepare
from runner.data.records import Tally
from runner.data.sources import Source
from runner.specs.data import SourceSpec
from runner.specs.from_config import data_spec
from tests.data.tiny import config, jsonl, load, rows, saved, texts, tokenizer, trained_runs
from tests.docs.reading import REPOSITORY, code_blocks

ROW = '{"prompt": f"Q{row[\'n\']}", "completion": f" A{k}"}'


def function(folder, body, name="change.py"):
    """Write a transform with this body, after a line of its own that all its calls share."""
    lines = ["seen = []", "def change(row):", *(f"    {line}" for line in body.splitlines())]
    return f"{saved(folder / name, chr(10).join(lines))}:change"


def counts(folder, *numbers, name="rows.jsonl"):
    return jsonl(folder / name, [{"n": number} for number in numbers])


def prompts(file, entry, **settings):
    return [prompt for prompt, _ in texts(file, transform=entry, **settings)]


@pytest.mark.parametrize(
    "body",
    [
        f"return [{ROW} for k in range(row['n'])]",
        f"for k in range(row['n']):\n    yield {ROW}",
        "made = {'prompt': f\"Q{row['n']}\"}\nfor k in range(row['n']):\n"
        "    made['completion'] = f' A{k}'\n    yield made",
    ],
    ids=["list", "generator", "one object"],
)
def test_a_row_becomes_none_one_or_several(tmp_path, body):
    file, entry = counts(tmp_path, 1, 0, 2), function(tmp_path, body)
    assert texts(file, transform=entry) == [("Q1", " A0</s>"), ("Q2", " A0</s>"), ("Q2", " A1</s>")]
    assert f"data.transform left out 1 row ({file}, line 2)." in load(file, "completions", transform=entry).notes
    source = Source(SourceSpec(path=str(file), transform=entry), None)
    assert [line for (_, line), _ in source.examples(False, Tally())] == [1, 3, 3]


def test_slices_count_the_rows_of_the_file(tmp_path):
    file, entry = counts(tmp_path, 1, 0, 2, 3), function(tmp_path, f"return [{ROW} for k in range(row['n'])]")
    assert prompts(file, entry, max_rows=3) == ["Q1", "Q2", "Q2"]
    assert prompts(file, entry, split="train[50%:]", max_rows=1) == ["Q2", "Q2"]


def test_it_runs_in_order_from_a_fresh_state_however_many_workers_tokenize(tmp_path, capsys):
    body = f"print('seen')\nseen.append(row)\nk = len(seen)\nreturn {ROW}"
    found = texts(counts(tmp_path, *range(3000)), transform=function(tmp_path, body))
    assert found == [(f"Q{n}", f" A{n + 1}</s>") for n in range(3000)]
    assert capsys.readouterr().out == ""


def test_what_an_imported_module_remembers_costs_no_row(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    saved(tmp_path / "remembered.py", "seen = set()")
    body = f"if row['n'] in seen: return\n    seen.add(k := row['n'])\n    return {ROW}"
    file = saved(tmp_path / "once.py", f"from remembered import seen\ndef change(row):\n    {body}")
    assert prompts(counts(tmp_path, *range(50), 7), f"{file}:change") == [f"Q{n}" for n in range(50)]


def test_a_function_of_the_running_script_is_refused(tmp_path):
    with pytest.raises(Refusal, match="Move it to a file"):
        prompts(counts(tmp_path, 1), "__main__:change")


def test_reading_goes_on_from_any_chunk(tmp_path):
    entry = function(tmp_path, f"return [{ROW} for k in range(row['n'] % 4)]")
    source = Source(SourceSpec(path=str(counts(tmp_path, *range(900))), transform=entry, streaming=True), None)
    first, *later = source.chunks(False, Tally())
    assert later and [chunk.records for chunk in source.chunks(False, Tally(), skip=first.end)] == [
        chunk.records for chunk in later
    ]


def test_the_cache_follows_the_code_and_what_it_imports(tmp_path, monkeypatch):
    file = counts(tmp_path, 1)
    monkeypatch.syspath_prepend(tmp_path)
    for word in ("one", "two"):
        assert prompts(file, function(tmp_path, f"return {{'prompt': '{word}', 'completion': 'A'}}")) == [word]

    source = Source(SourceSpec(path=str(file), transform=function(tmp_path, "import beside")), None)
    saved(tmp_path / "beside.py", "WORD = 1")
    before = source.identity([])
    saved(tmp_path / "beside.py", "WORD = 2")
    assert source.identity([]) != before


def test_each_source_of_a_mix_and_the_evaluation_source_have_their_own(tmp_path):
    def entry(word):
        return function(tmp_path, f"return {{'prompt': '{word}', 'completion': 'A {word}'}}", f"{word}.py")

    file = str(counts(tmp_path, 1))
    mix = [SourceConfig(path=file, transform=entry(word)) for word in ("one", "two")]
    spec = data_spec(config(file, "completions", mix=mix, eval_path=file, transform=entry("held")))
    groups = prepare(spec, tokenizer()).rows()
    assert [tokenizer().decode(group.prompt.ids) for group in groups] == ["one", "two", "held"]
    assert [tokenizer().decode(group.prompt.ids) for group in held_out(spec, tokenizer())] == ["held"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("import json\nreturn json.loads('x')", r"raised JSONDecodeError: .* \(change.py, line 6\)"),
        ("raise SystemExit", r"raised SystemExit: \(change.py, line 5\)"),
        ("return 'text'", "a row is 'text'. Return a dict"),
        ("return {'prompt': {1}}", "a value is of type set"),
        ("row['self'] = row\nreturn row", "nested more than 64"),
        ("return {'prompt': 'x' * 9_000_000}", "larger than 8 MiB"),
        ("return iter(lambda: {'prompt': 'x'}, None)", "more than 50 rows"),
        ("return {'prompt': 'Q', 'completion': None}", "'completion' is missing"),
    ],
)
def test_a_fault_names_the_rows_line(tmp_path, monkeypatch, body, cause):
    monkeypatch.setattr(transform, "MAX_ROWS", 50)
    entry = function(tmp_path, f"if row['n']:\n    return {{'prompt': 'Q', 'completion': 'A'}}\n{body}")
    file = counts(tmp_path, 1, 1, 0)
    with pytest.raises(Refusal, match=f"rows.jsonl, line 3: .*{cause}"):
        rows(file, "completions", transform=entry)
    assert len(rows(file, "completions", transform=entry, skip_bad_rows=True)) == 2


@pytest.mark.parametrize("streaming", [False, True])
def test_a_transform_that_leaves_nothing_is_refused(tmp_path, streaming):
    with pytest.raises(Refusal, match=r"data\.transform left out 2 rows"):
        rows(counts(tmp_path, 1, 2), "completions", transform=function(tmp_path, "pass"), streaming=streaming)


def test_what_cannot_take_a_row_is_refused(tmp_path):
    code = saved(tmp_path / "code.py", "def two(a, b): ...\nNUMBER = 1")
    for name, cause in {"two": "cannot be called", "NUMBER": "cannot be called", "twoo": "has no twoo"}.items():
        with pytest.raises(Refusal, match=cause):
            rows(counts(tmp_path, 1), "completions", transform=f"{code}:{name}")


@pytest.mark.parametrize("streaming", [False, True])
def test_an_untrusted_transform_is_not_even_imported(tmp_path, streaming):
    code = saved(tmp_path / "code.py", f"open({str(tmp_path / 'ran')!r}, 'w')\ndef change(row): ...")
    spec = data_spec(config(counts(tmp_path, 1), "completions", transform=f"{code}:change", streaming=streaming))
    with pytest.raises(Refusal, match="--trust-code"):
        prepare(spec.with_trust(False), tokenizer())
    assert not (tmp_path / "ran").exists()


def test_a_stored_config_holds_absolute_paths_and_a_mix_entrys_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry = function(tmp_path.resolve(), "pass")
    run = config("rows.jsonl", "completions", transform="change.py:change")
    run.data = replace(run.data, mix=[SourceConfig(path="rows.jsonl", transform="change.py:change")])
    data = resolve_paths(run).data
    assert data.transform == data.mix[0].transform == entry

    stored = {"data": {"mix": [{"system": "https://example.com/?page=2"}]}}
    assert redacted(stored) == stored


def test_the_first_row_is_no_wrapper_if_others_like_it_follow(tmp_path):
    file = jsonl(tmp_path / "rows.jsonl", [{"n": n, "replies": [{"text": "A"}]} for n in (1, 2)])
    assert prompts(file, function(tmp_path, f"k = 0\nreturn {ROW}")) == ["Q1", "Q2"]


# Dotted paths.

NESTED = {"input": {"Turns": [{"text": "Q"}]}, "label": {"by": "ann"}, "out": {"a.b": [" no", " A"]}, "x.y": " dotted"}


@pytest.mark.parametrize("as_json", [False, True])
def test_paths_lead_through_objects_lists_and_json(tmp_path, as_json):
    row = NESTED
    if as_json:
        row = {name: json.dumps(cell) if isinstance(cell, dict) else cell for name, cell in NESTED.items()}
    file = jsonl(tmp_path / "rows.jsonl", [row | {"x": {"y": " nested"}}])
    for path, answer in {"out.a.b.-1": " A", "x.y": " dotted"}.items():
        columns = {"question": "input.turns.0.text", "completion": path, "group": "label.by"}
        assert texts(file, columns=columns, as_chat=False) == [("Q", f"{answer}</s>")]


def test_a_path_that_leads_nowhere_is_refused_with_what_is_there(tmp_path):
    file = jsonl(tmp_path / "rows.jsonl", [NESTED])
    with pytest.raises(Refusal, match=r"'input.turns.0' has the keys 'text'\. Did you mean text"):
        rows(file, "prompts", columns={"prompt": "input.turns.0.txt"})

    file = jsonl(tmp_path / "rows.jsonl", [{"a": {"b": "Q"}}, {"a": {}}])
    with pytest.raises(Refusal, match=r"line 2: the column 'a\.b' is missing"):
        rows(file, "prompts", columns={"prompt": "a.b"})


# The recipes of docs/data.md.


def recipe(folder, name):
    page = (REPOSITORY / "docs/data.md").read_text(encoding="utf-8")
    (code,) = (code for code in code_blocks(page, "python") if code.startswith(f"# {name}\n"))
    return saved(folder / name, code)


def words(found):
    return [[text.rpartition("user\n")[2].partition("<")[0] for text in group] for group in found]


def test_the_recipe_for_a_tree_of_replies(tmp_path):
    def message(role, text, *replies, **more):
        return {"role": role, "text": text, "replies": list(replies), **more}

    asked_on = message("prompter", "Why?", message("assistant", "So.", rank=1), message("assistant", "Thus.", rank=0))
    answers = [message("assistant", "Ash.", rank=1), message("assistant", "Elm.", asked_on, rank=0)]
    root = message("prompter", "Tree?", *answers, message("assistant", "Spam.", rank=None, deleted=True))
    code = recipe(tmp_path, "replies.py")
    entry = f"{code}:ranked_replies"
    for row in ({"message_tree_id": "t", "prompt": root}, root):
        file = jsonl(tmp_path / "trees.jsonl", [row])
        assert words(texts(file, "pairs", transform=entry)) == [["Tree?", "Elm.", "Ash."], ["Why?", "Thus.", "So."]]
        assert words(texts(file, transform=entry)) == [["Tree?", "Elm."], ["Why?", "Thus."]]
        (chat,) = rows(file, "completions", transform=f"{code}:best_thread")
        assert [run.partition("<")[0] for run in trained_runs(chat)] == ["Elm.", "Thus."]


def test_the_recipe_for_one_message_a_row(tmp_path):
    thread = [("Tree?", None, None), ("Ash.", "Tree?", 1), ("Elm.", "Tree?", 0), ("Why?", "Elm.", None)]
    thread += [("So.", "Why?", 1), ("Thus.", "Why?", 0)]
    messages = []
    for text, parent, rank in thread:
        role = "prompter" if rank is None else "assistant"
        messages.append({"message_id": text, "parent_id": parent, "role": role, "text": text, "rank": rank})
    file = jsonl(tmp_path / "messages.jsonl", messages)
    settings = {"transform": f"{recipe(tmp_path, 'flat.py')}:ranked_reply", "columns": {"group": "parent"}}
    assert words(texts(file, "pairs", **settings)) == [["Tree?", "Elm.", "Ash."], ["Why?", "Thus.", "So."]]
    assert words(texts(file, **settings)) == [["Tree?", "Elm."], ["Why?", "Thus."]]


def test_the_recipe_for_an_annotation_tools_export(tmp_path):
    def task(prompt, *sides):
        annotations = [{"result": [{"type": "pairwise", "value": {"selected": side}}]} for side in sides]
        skipped = {"was_cancelled": True, "result": [{"type": "pairwise", "value": {"selected": "left"}}]}
        return {"data": {"prompt": prompt, "answer1": "One", "answer2": "Two"}, "annotations": [*annotations, skipped]}

    tasks = [task("A", "left"), task("B", "right", "left", "right"), task("C", "left", "right"), task("D")]
    file = saved(tmp_path / "export.json", json.dumps(tasks, indent=2))
    found = texts(file, "pairs", transform=f"{recipe(tmp_path, 'votes.py')}:majority")
    assert words(found) == [["A", "One", "Two"], ["B", "Two", "One"]]
