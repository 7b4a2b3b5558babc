from copy import deepcopy

import pytest

from runner.config.sections.model import ModelConfig
from runner.core.errors import Refusal
from runner.rendering.renderer import Renderer
from runner.rendering.tokenizer import load_tokenizer
from runner.specs.from_config import tokenizer_spec
from tests.data.tiny import CHATML, CONTROL, assistant, jsonl, load, rows, tokenizer, trained_runs, trl_template, user

# A real template's control tokens, the one that ends an assistant's turn first.
TEMPLATES = {
    "smollm2": ("<|im_end|>", "<|im_start|>"),
    "qwen2_5": ("<|im_end|>", "<|im_start|>"),
    "qwen3": ("<|im_end|>", "<|im_start|>", "<think>", "</think>"),
    "qwen3_thinking_2507": ("<|im_end|>", "<|im_start|>", "<think>", "</think>"),
    "llama3_1": ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    "gemma3": ("<end_of_turn>", "<start_of_turn>"),
    "phi3": ("<|end|>", "<|user|>", "<|assistant|>", "<|system|>"),
    "mistral": ("</s>", "[INST]", "[/INST]"),
}
CHAT_PAIRS = [
    {"prompt": [user("What is the capital?")], "chosen": [assistant("Paris.")], "rejected": [assistant("Rome, no?")]},
    {
        "prompt": [user("hello"), assistant("Hi é"), user(" The question \n")],
        "chosen": [assistant("\n\nThe answer ")],
        "rejected": [assistant("The capital")],
    },
]
TEXT_PAIRS = [
    {"prompt": "The capital of France is", "chosen": " Paris.", "rejected": " Rome."},
    {"prompt": "The capital of France is ", "chosen": "Paris.", "rejected": "7"},
    {"prompt": "The cap", "chosen": "ital</s>", "rejected": " is"},
]


def real(name):
    return tokenizer(trl_template(name), "<s> $A", TEMPLATES[name])


def by_trl(records, tok, folder):
    from datasets import Dataset
    from transformers import GPT2Config, GPT2LMHeadModel
    from trl import DPOConfig, DPOTrainer

    model, reference = (
        GPT2LMHeadModel(GPT2Config(vocab_size=len(tok), n_embd=4, n_layer=1, n_head=1)) for _ in range(2)
    )
    arguments = DPOConfig(str(folder), use_cpu=True, bf16=False, report_to=[])
    trainer = DPOTrainer(model, reference, arguments, train_dataset=Dataset.from_list(records), processing_class=tok)
    return [(row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]) for row in trainer.train_dataset]


@pytest.mark.parametrize(
    ("records", "template"),
    [
        *((CHAT_PAIRS, name) for name in TEMPLATES),
        (TEXT_PAIRS, "smollm2"),
        ([{"chosen": "The capital is Paris.", "rejected": "The capital is Rome."}], "smollm2"),
    ],
)
def test_equals_trl_dpo(tmp_path, records, template):
    tok = real(template)
    ours = rows(jsonl(tmp_path / "data.jsonl", records), "pairs", tok)
    # The trainer gives the tokenizer a pad token.
    assert [(g.prompt.ids, *(c.ids for c in g.completions)) for g in ours] == by_trl(records, deepcopy(tok), tmp_path)


@pytest.mark.parametrize("adds", ["$A", "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("template", ["{{ bos_token }}" + CHATML, "{{ bos_token + bos_token }}" + CHATML])
@pytest.mark.parametrize("typed", ["", "<|im_end|>", "</s>\n"])
def test_chat_has_one_bos_and_one_terminator(tmp_path, adds, template, typed):
    tok = tokenizer(template, adds)
    path = jsonl(tmp_path / "data.jsonl", [{"messages": [user("q"), assistant("a" + typed)]}])
    (group,) = rows(path, "completions", tok)
    assert tok.decode(group.prompt.ids) == "<s><|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    assert trained_runs(group) == ["a<|im_end|>\n"]


@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(("prompt", "completion"), [("q", " a"), ("<s>q", " a</s>"), ("q", " a</s></s>\n")])
def test_text_has_one_bos_and_one_terminator(tmp_path, adds, prompt, completion):
    tok = tokenizer(adds=adds)
    (group,) = rows(jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": completion}]), "completions", tok)
    assert (tok.decode(group.prompt.ids), trained_runs(group)) == ("<s>q", [" a</s>"])
    (document,) = rows(jsonl(tmp_path / "b.jsonl", [{"text": prompt + completion}]), "text", tok)
    assert tok.decode(document.completions[0].ids) == "<s>q a</s>"


def test_a_template_without_a_terminator_gets_one(tmp_path):
    tok = tokenizer("{% for m in messages %}{{ m.content + '\n' }}{% endfor %}")
    (group,) = rows(jsonl(tmp_path / "data.jsonl", [{"question": "q", "answer": "a"}]), "completions", tok)
    assert trained_runs(group) == ["a\n</s>"]


def test_a_token_that_merges_across_the_prompts_end_is_trained(tmp_path):
    path, decode = jsonl(tmp_path / "data.jsonl", TEXT_PAIRS[1:2]), tokenizer().decode
    (pair,) = rows(path, "pairs")
    assert [decode(pair.prompt.ids), *(decode(c.ids) for c in pair.completions)] == [
        "The capital of France is",
        " Paris.</s>",
        " 7</s>",
    ]
    # Apart, only the side that merges takes the space from the prompt.
    assert [trained_runs(group) for group in rows(path, "labels")] == [[" Paris.</s>"], ["7</s>"]]


@pytest.mark.parametrize("control", [CONTROL, CONTROL[:2]])
@pytest.mark.parametrize("answer", ["Paris", "<b>Paris</b>", "<thin ice>", "a"])
def test_a_prompt_that_opens_thinking_costs_no_answer_token(tmp_path, control, answer):
    tok = tokenizer(CHATML.replace("assistant\n", "assistant\n<think>\n"), control=control)
    (group,) = rows(jsonl(tmp_path / "data.jsonl", [{"question": "q", "answer": answer}]), "completions", tok)
    assert tok.decode(group.prompt.ids).endswith("<|im_start|>assistant\n")
    assert trained_runs(group, tok) == [f"{answer}<|im_end|>\n"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_assistant_turn_is_trained_with_its_stop_token_and_nothing_else(tmp_path, name):
    tok, stop = real(name), TEMPLATES[name][0]
    # The user says the same words, so a search for the answer's text would find the wrong turn.
    chat = [{"role": "system", "content": "Rules"}, user("One"), assistant("One"), user("Two"), assistant("Two é")]
    chat += [user("Three"), assistant("Three")]
    (group,) = rows(jsonl(tmp_path / "data.jsonl", [{"messages": [*chat, user("Bye")]}]), "completions", tok)
    assert tok.decode(group.prompt.ids + group.completions[0].ids) == tok.apply_chat_template(chat, tokenize=False)
    first, second, last = (run.split("</think>")[-1].strip() for run in trained_runs(group, tok))
    assert (first, second) == (f"One{stop}", f"Two é{stop}")
    assert last.startswith(f"Three{stop}")
    assert Renderer(tok).stop_ids() == tok.convert_tokens_to_ids(list(dict.fromkeys(["</s>", stop])))


def test_tool_calls_are_trained_and_tool_results_are_not(tmp_path):
    tok = real("qwen3")
    call = {"id": "1", "type": "function", "function": {"name": "lookup", "arguments": '{"city": "Paris"}'}}
    chat = [user("Weather?"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "RAIN"}]
    chat += [assistant("<think>\nwet\n</think>\n\nRainy."), user("Sure?"), assistant("No.", weight=0)]
    chat += [user("Really?"), assistant("Yes.")]
    tools = '[{"type": "function", "function": {"name": "lookup"}}]'
    data = load(
        jsonl(tmp_path / "data.jsonl", [{"messages": chat, "tools": tools}]), "completions", tok, history="final"
    )
    (group,) = data.rows()
    assert '"name": "lookup"' in tok.decode(group.prompt.ids)
    assert "RAIN" in tok.decode(group.completions[0].ids)
    assert trained_runs(group, tok) == [
        '<tool_call>\n{"name": "lookup", "arguments": {"city": "Paris"}}\n</tool_call><|im_end|>',
        "Rainy.<|im_end|>",
        "<think>\n\n</think>\n\nYes.<|im_end|>\n",
    ]
    assert any("leaves out part of a turn" in note for note in data.notes)


def test_a_template_that_moves_the_system_prompt_trains_no_user_text(tmp_path):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    path = jsonl(tmp_path / "data.jsonl", [{"system": "Rules. ", "question": "Question", "answer": "Answer"}])
    assert trained_runs(rows(path, "completions", tokenizer(template))[0]) == ["Answer</s>"]


@pytest.fixture
def base_model(tmp_path):
    tokenizer(None, "<s> $A", ()).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def test_a_base_model_is_given_a_choice_of_template(tmp_path, base_model):
    path = jsonl(tmp_path / "data.jsonl", [{"question": "q", "answer": " a"}])
    tok = load_tokenizer(tokenizer_spec(ModelConfig(path=base_model)))
    with pytest.raises(Refusal, match=r"line 1.*model\.chat_template=chatml.*data\.as_chat=false"):
        load(path, "completions", tok)
    assert trained_runs(rows(path, "completions", tok, as_chat=False)[0]) == [" a</s>"]


@pytest.mark.parametrize(
    ("choice", "text"),
    [
        ("chatml", "<s><|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"),
        ("plain", "<s>User: q\n\nAssistant: a</s>"),
        ("own.jinja", "<s>q|a|</s>"),
        ("instruct", "<s><|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"),
    ],
)
def test_a_chosen_template_is_used_and_saved(tmp_path, monkeypatch, base_model, choice, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}|{% endfor %}")
    tokenizer().save_pretrained("instruct")
    load_tokenizer(tokenizer_spec(ModelConfig(path=base_model, chat_template=choice))).save_pretrained("saved")
    tok = load_tokenizer(tokenizer_spec(ModelConfig(path="saved")))
    (group,) = rows(jsonl(tmp_path / "data.jsonl", [{"question": "q", "answer": "a"}]), "completions", tok)
    assert tok.decode(group.prompt.ids + group.completions[0].ids) == text


def test_tokenizers_and_templates_that_cannot_work(tmp_path, base_model):
    (broken := tmp_path / "broken.jinja").write_text("{% for")
    for choice, message in (
        ("chatlm", "Did you mean chatml"),
        (str(broken), "fails on"),
        (base_model, "no chat template"),
    ):
        with pytest.raises(Refusal, match=message):
            load_tokenizer(tokenizer_spec(ModelConfig(path=base_model, chat_template=choice)))
    with pytest.raises(Refusal, match=r"model\.path"):
        load_tokenizer(tokenizer_spec(ModelConfig(path=str(tmp_path))))
