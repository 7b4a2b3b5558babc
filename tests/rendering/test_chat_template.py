"""A chosen template gets its control tokens, and names the tokens at which the assistant stops."""

import pytest

from runner.config.sections.model import ModelConfig
from runner.core.errors import Refusal
from runner.rendering.renderer import Renderer
from runner.rendering.tokenizer import load_tokenizer
from runner.specs.from_config import tokenizer_spec
from tests.data.tiny import CHATML, assistant, jsonl, rows, tokenizer, trained_runs, user


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tokenizer(None, "<s> $A", ()).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return str(folder)


def added(tok):
    return set(tok.get_added_vocab()) - {"<s>", "</s>"}


@pytest.mark.parametrize(
    ("template", "tokens"),
    [
        ("chatml", "<|im_start|> <|im_end|>"),
        ("plain", ""),
        ("trl:llama3", "<|start_header_id|> <|end_header_id|> <|eot_id|>"),
        ("trl:gemma", "<start_of_turn> <end_of_turn>"),
        ("trl:qwen3", "<|im_start|> <|im_end|>"),  # and none of the XML in its prose
        ("{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}", "[INST] [/INST]"),
    ],
)
def test_a_template_gets_the_control_tokens_that_the_vocabulary_lacks(base, template, tokens):
    assert added(load_tokenizer(tokenizer_spec(ModelConfig(path=base, chat_template=template)))) == set(tokens.split())


def test_every_answer_under_a_foreign_template_ends_in_its_stop(base, tmp_path):
    tok = load_tokenizer(tokenizer_spec(ModelConfig(path=base, chat_template="trl:llama3")))
    chat = [user("Name a colour."), assistant("Red."), user("Another."), assistant("Blue.")]
    (group,) = rows(jsonl(tmp_path / "data.jsonl", [{"messages": chat}]), "completions", tok)
    assert trained_runs(group, tok) == ["Red.<|eot_id|>", "Blue.<|eot_id|>"]
    assert group.completions[0].ids.count(Renderer(tok).stop_ids()[1]) == 3


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        ("trl:qwen2_5", ["<|im_end|>"]),
        ("trl:gptoss", ["<|return|>", "<|call|>"]),
        ("trl:glm4moe", ["<|user|>", "<|observation|>"]),
        ("trl:gemma4", ["<turn|>", "<|tool_response>"]),
        ("trl:idefics3", ["<end_of_utterance>"]),  # which prints lists of parts only
        ("trl:olmo3_instruct", ["<|im_end|>"]),  # which ends all but the last turn
        ("trl:inkling", ["<|content_model_end_sampling|>"]),  # and not the token that closes reasoning too
    ],
)
def test_the_stops_are_the_ends_of_answers_and_of_tool_calls(base, template, stops):
    tok = load_tokenizer(tokenizer_spec(ModelConfig(path=base, chat_template=template)))
    assert tok.convert_ids_to_tokens(Renderer(tok).stop_ids()) == ["</s>", *stops]


def test_another_models_template_brings_its_tokens_as_that_model_has_them(base, tmp_path):
    tokenizer(CHATML, control=("<|im_start|>", "<|im_end|>", "<|unused|>")).save_pretrained(tmp_path)
    owner = load_tokenizer(tokenizer_spec(ModelConfig(path=str(tmp_path), new_tokens=["@@turn"])))
    owner.chat_template = CHATML.replace("<|im_start|>", "@@turn<|im_start|>")
    owner.save_pretrained(tmp_path)
    tok = load_tokenizer(tokenizer_spec(ModelConfig(path=base, chat_template=str(tmp_path))))
    assert added(tok) == {"<|im_start|>", "<|im_end|>", "@@turn"}
    assert tok.decode(tok.encode("@@turn<|im_start|>"), skip_special_tokens=True) == "@@turn"


def test_a_model_that_learned_its_tags_in_pieces_keeps_them_so(base, tmp_path):
    without = load_tokenizer(tokenizer_spec(ModelConfig(path=base, chat_template="chatml", auto_tokens=False)))
    chat = without.apply_chat_template([user("q"), assistant("a")], tokenize=False)
    assert chat == "<s><|im_start|>user\nq</s>\n<|im_start|>assistant\na</s>\n" and not added(without)
    without.save_pretrained(tmp_path)
    again = load_tokenizer(tokenizer_spec(ModelConfig(path=str(tmp_path), chat_template="chatml")))
    assert again.chat_template == without.chat_template and not added(again)


def test_an_unknown_template_of_trl_is_refused(base):
    with pytest.raises(Refusal, match=r"Did you mean trl:llama3\b"):
        load_tokenizer(tokenizer_spec(ModelConfig(path=base, chat_template="trl:lama3")))
