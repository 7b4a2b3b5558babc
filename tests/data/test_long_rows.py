"""Long chats and long texts get the tokens that they would get whole, for work that is linear in their length."""

import random
import re

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from runner.core.errors import Refusal
from runner.data import fitting
from runner.rendering.chat_template import ChatTemplate
from runner.rendering.tokenizing import batches
from runner.rendering.tokenizing.batches import TextWithSpans, tokenize_all
from tests.data.chats import family, system
from tests.data.test_trees import apart, chat, targets
from tests.data.tiny import CHATML, assistant, jsonl, load, rows, tokenizer, trained_runs, user

NUMBERING = CHATML.replace("m.role + '\n'", "m.role ~ loop.index ~ '\n'").replace(
    "assistant\n' }}", "assistant' ~ (messages|length + 1) ~ '\n' }}"
)


def exchanges(count, more=""):
    return [turn for i in range(count) for turn in (user(f"Q{i}{more}"), assistant(f"A{i}"))]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": exchanges(5000)},
        {"instruction": "q", "output": "a", "history": [["q", "a"]] * 5000},
        {"prompt": exchanges(2000), "completion": [assistant("a"), *exchanges(2000)]},
        {"messages": "\n\nHuman: q\n\nAssistant: a" * 5000},
    ],
    ids=["messages", "history", "halves", "transcript"],
)
def test_a_chat_of_too_many_turns_is_refused(tmp_path, row):
    with pytest.raises(Refusal, match=r"line 1: the chat has [\d,]+ turns, and the limit is 5,000"):
        load(jsonl(tmp_path / "data.jsonl", [row]), "completions")


@pytest.mark.parametrize(
    ("template", "typed"), [(CHATML, ""), (CHATML, "<|im_end|>"), (NUMBERING, "")], ids=["plain", "typed", "numbering"]
)
def test_a_long_chat_trains_its_answers_and_nothing_else(tmp_path, template, typed):
    tok = tokenizer(template)
    (group,) = rows(jsonl(tmp_path / "data.jsonl", [{"messages": exchanges(40, typed)}]), "completions", tok)
    assert [run.strip() for run in trained_runs(group, tok)] == [f"A{i}<|im_end|>" for i in range(40)]


@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(name, marks=pytest.mark.full) for name in ("gptoss", "glm4moe", "llama3_1"))]
)
def test_far_turns_are_trained_in_the_context_that_they_have_alone(tmp_path, name):
    turns, tok = [system("Be brief."), *chat(24, words=1)], family(name)
    whole = jsonl(tmp_path / "a.jsonl", [{"messages": turns}])
    alone = rows(jsonl(tmp_path / "b.jsonl", apart(turns)), "completions", tok, max_length=9000)
    assert targets(rows(whole, "completions", tok, max_length=9000, history="per_turn")) == targets(alone)


@pytest.mark.parametrize("padding", range(0, 60, 12))
def test_a_context_may_be_cut_within_a_control_token(tmp_path, padding):
    turns, tok = exchanges(5, "x" * padding), family("cohere")
    whole = rows(jsonl(tmp_path / "a.jsonl", [{"messages": turns}]), "completions", tok, history="per_turn")
    assert targets(whole) == targets(rows(jsonl(tmp_path / "b.jsonl", apart(turns)), "completions", tok))


def test_a_template_that_counts_turns_gets_whole_contexts(tmp_path):
    turns, tok = exchanges(24), tokenizer(NUMBERING)
    whole = rows(jsonl(tmp_path / "a.jsonl", [{"messages": turns}]), "completions", tok, history="per_turn")
    assert targets(whole) == targets(rows(jsonl(tmp_path / "b.jsonl", apart(turns)), "completions", tok))


@pytest.mark.parametrize("history", ["final", "auto"])
def test_the_work_on_a_chat_is_linear_and_its_length_is_exact(tmp_path, monkeypatch, history):
    rendered, text, tok = [], ChatTemplate.text, family("qwen3")

    def counting(self, turns, *rest, **named):
        rendered.append(len(turns))
        return text(self, turns, *rest, **named)

    monkeypatch.setattr(ChatTemplate, "text", counting)
    work = []
    for count in (40, 120):
        turns = chat(count, words=1)
        rendered.clear()
        with pytest.raises(Refusal, match="would lose 1 of") as refused:
            load(
                jsonl(tmp_path / f"{count}.jsonl", [{"messages": turns}]),
                "completions",
                tok,
                history=history,
                max_length=200,
            )
        work.append(sum(rendered))
        needed = int(re.search(r"Set data\.max_length=(\d+)", str(refused.value))[1])
        assert needed == len(tok.encode(tok.apply_chat_template(turns, tokenize=False)))
    assert work[1] < 3.5 * work[0]


def test_own_contexts_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_TOKENS_IN_OWN_CONTEXTS", 500)
    with pytest.raises(Refusal, match=r"over 500 tokens together.*data\.history=final"):
        load(jsonl(tmp_path / "data.jsonl", [{"messages": chat(8)}]), "completions", family("qwen3"))


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)], ids=str)
def test_a_long_text_is_tokenized_in_windows_with_the_same_result(monkeypatch, splitter):
    rng = random.Random(0)
    words = ["the", "theme", "é", "中文", "😀", "12345", "\n\n", "<|end|>"]
    text = " ".join(rng.choices(words, k=3000)) + "=" * 5003 + " " * 4001 + " ".join(rng.choices(words, k=1000))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=80, special_tokens=["<|end|>"], max_token_length=16, show_progress=False)
    backend.train_from_iterator([text], trainer)
    tok = PreTrainedTokenizerFast(tokenizer_object=backend)
    marked = TextWithSpans(text, tuple((start, start + 301) for start in range(0, len(text), 777)))
    whole = tokenize_all(tok, [marked])[marked]
    assert whole.ids == backend.encode(text).ids

    sizes = []

    def measuring(texts, **named):
        sizes.extend(map(len, texts))
        return tok(texts, **named)

    monkeypatch.setattr(batches, "BATCH_CHARACTERS", 1501)
    assert tokenize_all(measuring, [marked])[marked] == whole
    assert max(sizes) < 2300
