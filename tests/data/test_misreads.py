"""Ordinary files that are easily taken for something else."""

import json
from datetime import datetime

import pytest

from runner.errors import Refusal
from tests.data.tiny import CHATML, assistant, jsonl, load, rows, tokenizer, trained_runs, trl_template, user


def texts(path, kind="completions", tok=None, **settings):
    decode = (tok or tokenizer()).decode
    groups = rows(path, kind, tok, **settings)
    return [(decode(group.prompt_ids), *(decode(each.ids) for each in group.completions)) for group in groups]


def saved(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(tmp_path, monkeypatch):
    tok = tokenizer("{{ strftime_now('%d %b %Y') }}" + CHATML)
    path, fingerprints = jsonl(tmp_path / "data.jsonl", [{"question": "q", "answer": "a"}]), set()
    for day in (1, 2):
        clock = type("Clock", (), {"now": staticmethod(lambda day=day: datetime(2030, 1, day))})
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        data = load(path, "completions", tok, cache_dir=tmp_path / str(day))
        fingerprints.add(data.fingerprint)
        assert tok.decode(next(data.rows()).prompt_ids).startswith("26 Jul 2024<|im_start|>")
    assert len(fingerprints) == 1


def test_a_tsv_that_quotes_nothing_keeps_its_quotes(tmp_path):
    pairs = [('"Hi" means?', " hello"), ("Say it:", '"Hi"'), ('"Open', " quote")]
    path = saved(tmp_path / "data.tsv", "prompt\tcompletion\n" + "".join(f"{p}\t{c}\n" for p, c in pairs))
    assert [p + c for p, c in texts(path)] == [f"{p}{c}</s>" for p, c in pairs]


@pytest.mark.parametrize("name", ["data.tsv", "data.csv"])
def test_a_table_of_one_column_has_no_delimiter(tmp_path, name):
    path = saved(tmp_path / name, 'text\nOne, two; three\n"Four, ""five"""\n')
    assert texts(path) == [("", "One, two; three</s>"), ("", 'Four, "five"</s>')]


@pytest.mark.parametrize("answer", ['{"from": "Paris", "to": "Rome"}', '{"role": "admin"}', '{"value": 3'])
def test_an_answer_in_json_is_not_a_chat_turn(tmp_path, answer):
    path = saved(tmp_path / "data.csv", 'question,answer\nq,"{}"\n'.format(answer.replace('"', '""')))
    assert trained_runs(rows(path, "completions")[0]) == [f"{answer}<|im_end|>\n"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("text", ["café", "5 € – ½ £ ±3° © ®™", "“Été” à Noël…", "Größe: 5 m²"])
def test_a_short_file_is_not_taken_for_another_encoding(tmp_path, encoding, text):
    for padding in ("", "."):
        path = saved(tmp_path / "data.txt", f"{text}{padding}\n", encoding)
        assert texts(path) == [("", f"{text}{padding}</s>")]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("column", [list, lambda cells: dict(enumerate(cells))])
def test_json_saved_by_column(tmp_path, indent, column):
    content = json.dumps({"prompt": column(["q", "r"]), "completion": column([" a", " b"])}, indent=indent)
    assert texts(saved(tmp_path / "data.json", content)) == [("q", " a</s>"), ("r", " b</s>")]


def test_nan_is_an_empty_cell(tmp_path):
    empty = dict.fromkeys(("input", "system", "history", "tools"), float("nan"))
    path = jsonl(tmp_path / "data.jsonl", [{"instruction": "q", "output": "a", **empty}])
    assert texts(path) == [("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "a<|im_end|>\n")]


def test_answers_that_are_dialogues_keep_their_prompt(tmp_path):
    row = {"prompt": "Write a scene.\n", "chosen": "Human: x\nAssistant: a", "rejected": "Human: x\nAssistant: b"}
    ((prompt, chosen, _),) = texts(jsonl(tmp_path / "data.jsonl", [row]), "pairs")
    assert (prompt, chosen) == (row["prompt"], row["chosen"] + "</s>")


@pytest.mark.parametrize("is_repeated", [False, True])
def test_answers_that_go_on_from_the_prompt_keep_it(tmp_path, is_repeated):
    earlier = [user("one"), assistant("two")]
    start = [*earlier * is_repeated, user("three")]
    row = {"prompt": earlier, "chosen": [*start, assistant("a")], "rejected": [*start, assistant("b")]}
    ((prompt, _, _),) = texts(jsonl(tmp_path / "data.jsonl", [row]), "pairs")
    assert prompt == tokenizer().apply_chat_template(
        [*earlier, user("three")], tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize("kind", ["completions", "prompts"])
def test_chats_that_open_with_one_greeting_have_their_own_prompts(tmp_path, kind):
    opening = [{"role": "system", "content": "Rules"}, assistant("Welcome")]
    chats = [{"messages": [*opening, user(f"q{i}"), assistant("a")]} for i in range(10)]
    data = load(jsonl(tmp_path / "data.jsonl", chats), kind, eval_fraction=0.2)
    assert (data.train_rows, len(data.eval)) == (8, 2)


def test_a_corpus_has_no_splits_for_two_words_in_its_titles(tmp_path):
    (folder := tmp_path / "books").mkdir()
    for title in ("night-train", "the-test", "emma", "ulysses", "walden"):
        saved(folder / f"{title}.txt", title)
    assert len(rows(folder, "completions")) == 5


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


def test_tools_beside_plain_strings_are_not_dropped(tmp_path):
    path = jsonl(tmp_path / "data.jsonl", [{"prompt": "q", "completion": " a", "tools": [{"name": "lookup"}]}])
    with pytest.raises(Refusal, match=r"line 1.*data\.as_chat=true.*data\.columns\.tools=null"):
        load(path, "completions")
    assert texts(path, columns={"tools": None}) == [("q", " a</s>")]


def test_the_fixed_date_changes_nothing_else_in_a_real_template(tmp_path):
    tok, chat = tokenizer(trl_template("llama3_2"), "<s> $A", ("<|eot_id|>",)), [user("q"), assistant("a")]
    (parts,) = texts(jsonl(tmp_path / "data.jsonl", [{"messages": chat}]), tok=tok)
    assert "".join(parts) == tok.apply_chat_template(chat, tokenize=False, date_string="26 Jul 2024")


def test_rewards_find_a_column_whatever_its_case(tmp_path):
    (group,) = rows(saved(tmp_path / "data.csv", "Question,Gold Answer\nq,007\n"), "prompts")
    assert (group.extras["gold_answer"], group.extras["Gold Answer"]) == ("007", "007")


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_turns_saved_as_strings_are_turns(tmp_path, spell):
    row = {"prompt": spell([user("q")]), "completion": spell([assistant("a")])}
    asked = {"prompt": "Write a chat: ", "completion": row["prompt"]}
    chat, plain = texts(jsonl(tmp_path / "data.jsonl", [row, asked]))
    assert chat == ("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "a<|im_end|>\n")
    assert "".join(plain) == f"Write a chat: {row['prompt']}</s>"
