"""A converted config of LLaMA-Factory trains on the text that LLaMA-Factory trains on.

In the expected texts, the trained tokens stand between « and ».
"""

from itertools import groupby
from pathlib import Path

import pytest
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from runner.core.errors import Refusal
from runner.data.prepare import prepare
from runner.data.records import Tally
from runner.data.sources import Source
from runner.rendering.tokenizer import load_tokenizer
from runner.specs.from_config import data_spec, data_spec_from_keys, tokenizer_spec

ALPACA = {
    "rows": [{"instruction": "Add.", "input": "1 2", "output": "3", "past": [["Hi", "Yo"]], "role": "Be kind."}],
    "columns": {"prompt": "instruction", "query": "input", "response": "output", "history": "past", "system": "role"},
}
PLAIN = {"rows": [{"instruction": "Hi", "input": "", "output": "Yo", "system": "Unread.", "label": False, "score": 0}]}
TAGS = {"role_tag": "who", "content_tag": "says", "user_tag": "guest", "assistant_tag": "host"}


def im(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def answer(text):
    return f"<|im_start|>assistant\n«{text}<|im_end|>\n»"


def earlier_answer(text):
    """The newline after an answer that is not the last is context here. LLaMA-Factory trains that too."""
    return f"<|im_start|>assistant\n«{text}<|im_end|>»\n"


def turns(*pairs, keys=("from", "value")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


@pytest.fixture(scope="module")
def bytes_model(tmp_path_factory):
    """The folder of a model whose tokenizer has a token for each byte, so that any text decodes as it was."""
    folder = tmp_path_factory.mktemp("bytes")
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    AutoConfig.for_model("llama").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def texts(llamafactory, bytes_model):
    """A function from a data set and a config's keys to the text of each sequence that is trained."""

    def texts_of(dataset, template="chatml", **keys):
        config, result = llamafactory({"rows": dataset}, model_name_or_path=bytes_model, template=template, **keys)
        assert not result.lost
        tokenizer = load_tokenizer(tokenizer_spec(config.model))
        found = []
        for group in prepare(data_spec(config), tokenizer).rows():
            for completion in group.completions:
                text = tokenizer.decode(group.prompt.ids)
                tokens = zip(completion.trained or [True] * len(completion.ids), completion.ids, strict=True)
                for is_trained, run in groupby(tokens, key=lambda token: token[0]):
                    piece = tokenizer.decode([token for _, token in run])
                    text += f"«{piece}»" if is_trained else piece
                found.append(text)
        return found

    return texts_of


HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
BY_TEMPLATE = {
    "default": "System: Be kind.</s>\nHuman: Hi</s>\nAssistant:«Yo</s>»\nHuman: Add.\n1 2</s>\nAssistant:«3</s>\n»",
    "llama2": "<s>[INST] <<SYS>>\nBe kind.\n<</SYS>>\n\nHi [/INST]«Yo</s>»<s>[INST] Add.\n1 2 [/INST]«3</s>»",
    "llama3": "<s>{0}Be kind.<|eot_id|>{1}Hi<|eot_id|>{2}«Yo<|eot_id|>»{1}Add.\n1 2<|eot_id|>{2}«3<|eot_id|>»".format(
        *map(HEADER.format, ("system", "user", "assistant"))
    ),
    "qwen3": f"{im('system', 'Be kind.')}{im('user', 'Hi')}{earlier_answer(EMPTY_THOUGHT + 'Yo')}"
    + im("user", "Add.\n1 2")
    + answer(EMPTY_THOUGHT + "3"),
}


@pytest.mark.parametrize("template", BY_TEMPLATE)
def test_an_alpaca_row_joins_its_input_by_one_newline_and_trains_its_history(texts, template):
    assert texts(ALPACA, template) == [BY_TEMPLATE[template]]


def test_mask_history_trains_the_last_answer_only(texts):
    context = im("system", "Be kind.") + im("user", "Hi") + im("assistant", "Yo") + im("user", "Add.\n1 2")
    assert texts(ALPACA, mask_history=True) == [context + answer("3")]


def test_only_the_named_columns_are_read_and_the_template_gives_the_system_text(texts):
    system = im("system", "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.")
    assert texts(PLAIN, "qwen") == [system + im("user", "Hi") + answer("Yo")]
    # An entry that names any column has no default for the others, so this one has no input.
    narrow = {"rows": ALPACA["rows"], "columns": {"prompt": "instruction", "response": "output"}}
    assert texts(narrow, default_system="Mine.") == [im("system", "Mine.") + im("user", "Add.") + answer("3")]


def test_without_thinking_a_thought_is_emptied_and_not_trained(texts):
    dataset = {"rows": [{"instruction": "Hi", "output": "<think>\nHm.\n</think>\n\nYo"}]}
    expected = f"{im('user', 'Hi')}<|im_start|>assistant\n{EMPTY_THOUGHT}«Yo<|im_end|>\n»"
    assert texts(dataset, "qwen3", enable_thinking=False) == [expected]


def test_turns_are_read_by_their_tags_and_a_broken_chat_is_dropped(texts):
    chats = [[("guest", "Hi"), ("host", "Yo")], [("guest", "Hi"), ("guest", "Well?"), ("host", "Yo")]]
    rows = [{"talk": turns(*chat, keys=("who", "says"))} for chat in chats]
    dataset = {"rows": rows, "formatting": "sharegpt", "columns": {"messages": "talk"}, "tags": TAGS}
    assert texts(dataset) == [im("user", "Hi") + answer("Yo")]


CALL = '{"name": "add", "arguments": {"a": 1}}'
EPISODE = turns(("human", "Add."), ("function_call", CALL), ("observation", "2"), ("gpt", "Two."))
RESULT = im("user", "<tool_response>\n2\n</tool_response>")


def test_a_call_is_trained_and_its_result_is_not(texts):
    row = {"conversations": EPISODE, "tools": '[{"name": "add", "parameters": {}}]'}
    columns = {"messages": "conversations", "tools": "tools"}
    (text,) = texts({"rows": [row], "formatting": "sharegpt", "columns": columns}, "qwen")
    assert '<tools>\n{"type": "function", "function": {"name": "add", "parameters": {}}}\n</tools>' in text
    assert text.endswith(earlier_answer(f"<tool_call>\n{CALL}\n</tool_call>") + RESULT + answer("Two."))


def test_a_label_judges_the_last_turn_only(texts):
    rows = [{"conversations": EPISODE, "ok": True}, {"conversations": EPISODE[:1] + EPISODE[3:], "ok": False}]
    dataset = {"rows": rows, "formatting": "sharegpt", "columns": {"messages": "conversations", "kto_tag": "ok"}}
    assert [text[text.index("«") :] for text in texts(dataset, "qwen", stage="kto")] == ["«Two.<|im_end|>\n»"] * 2


def test_a_pair_follows_its_chat(texts):
    better, worse = turns(("gpt", "Yo"), ("gpt", "No"))
    rows = [{"conversations": turns(("system", "Be kind."), ("human", "Hi")), "a": better, "b": worse}]
    columns = {"messages": "conversations", "chosen": "a", "rejected": "b"}
    found = texts({"rows": rows, "formatting": "sharegpt", "ranking": True, "columns": columns}, stage="dpo")
    assert found == [im("system", "Be kind.") + im("user", "Hi") + answer(text) for text in ("Yo", "No")]


@pytest.mark.parametrize(("keys", "expected"), [({}, "aaabbcc"), ({"max_samples": 2}, "ab")])
def test_num_samples_repeats_a_small_data_set(texts, keys, expected):
    found = texts({"rows": [{"instruction": "Hi", "output": letter} for letter in "abc"], "num_samples": 7}, **keys)
    assert "".join(sorted(text.partition("«")[2][0] for text in found)) == expected


def test_an_image_is_found_from_the_dataset_dir_and_not_from_its_file(llamafactory):
    Path("data/sets").mkdir()
    Image.new("RGB", (8, 8)).save("data/cat.png")
    rows = [{"conversations": turns(("human", "<image>What?"), ("gpt", "A cat.")), "pics": ["cat.png"]}]
    columns = {"messages": "conversations", "images": "pics"}
    dataset = {"rows": rows, "file_name": "sets/a.json", "formatting": "sharegpt", "columns": columns}
    config, result = llamafactory({"rows": dataset}, template="qwen2_vl")
    ((_, example),) = Source(data_spec(config).sources[0], "completions").examples(True, Tally())
    assert [Path(image.path) for image in example.images] == [Path("data/cat.png").absolute()]
    assert (config.data.max_pixels, config.model.chat_template, result.lost) == (768 * 768, None, [])


def test_a_misspelled_key_of_dataset_info_is_refused():
    with pytest.raises(Refusal, match="Did you mean response"):
        Source(data_spec_from_keys({"dataset_info": {"respons": "a"}}).sources[0], None)
