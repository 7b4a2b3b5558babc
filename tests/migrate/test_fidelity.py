"""A converted config trains the tokens that Axolotl trains, and its file is safe to print and to share."""

import re

import pytest
import yaml

import runner
from runner.config.storage import to_yaml
from runner.core.row import shared_length
from runner.data.prepare import prepare
from runner.rendering.tokenizer import load_tokenizer, stored_tokenizer
from runner.specs.from_config import data_spec, tokenizer_spec
from tests.migrate.test_convert import BASE, GRPO, converted
from tests.support.commands import command
from tests.support.tiny import column, write_jsonl

__all__ = ["converted"]

TAGGED = "waa <result> wab </result> [NOTE] <|mark|> "
LOOP = "{% for message in messages %}{{ message.content }} {{ eos_token }}{% endfor %}"
LORA = {"adapter": "lora", "lora_dropout": 0.1, "lora_target_linear": True}


def data(kind):
    return {"datasets": [{"path": "org/rows", "type": kind}]}


@pytest.mark.parametrize(
    "keys",
    [
        data({"system_prompt": TAGGED}),
        data({"format": TAGGED + "{instruction} ", "no_input_format": TAGGED + "{instruction} "}),
        data({"prompt_format": TAGGED + "{prompt} "}) | {"rl": "dpo"},
        {"chat_template": "jinja", "chat_template_jinja": TAGGED + LOOP},
    ],
    ids=["system prompt", "format", "preference format", "template"],
)
def test_only_the_listed_tokens_are_added(tiny, converted, keys):
    config, lost = converted(base_model=str(tiny.model()), tokens=["<listed>"], **keys)
    tokenizer = load_tokenizer(tokenizer_spec(config.model))
    assert tokenizer.get_vocab().keys() - stored_tokenizer(tokenizer_spec(config.model)).get_vocab().keys() == {
        "<listed>"
    }
    assert TAGGED in tokenizer.apply_chat_template([{"role": "user", "content": "wac"}], tokenize=False) and not lost


@pytest.mark.full
@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        *(({"rl": name, **data("chatml.intel")}, False) for name in ("dpo", "ipo", "kto", "orpo", "simpo")),
        ({"reward_model": True, **data("bradley_terry.chat_template")}, False),
        ({}, True),
        (data("completion"), True),
        (GRPO | {"gpus": 2}, True),
    ],
)
def test_dropout_is_kept_where_axolotls_trainer_keeps_it(tiny, converted, keys, kept):
    config, lost = converted(base_model=str(tiny.model(attention_dropout=0.1)), **LORA, **keys)
    assert (config.adapter.dropout, config.model.keep_dropout, lost) == (0.1 * kept, kept, [])


def test_those_are_the_trainers_that_turn_dropout_off():
    from trl import DPOConfig, GRPOConfig, KTOConfig, RewardConfig

    assert DPOConfig.disable_dropout and KTOConfig.disable_dropout and RewardConfig.disable_dropout
    assert not GRPOConfig.disable_dropout


def trained_ids(group, side=0):
    completion = group.completions[side]
    mask = completion.trained or [True] * len(completion.ids)
    return [token for token, is_trained in zip(completion.ids, mask, strict=True) if is_trained]


@pytest.fixture
def prepared(tiny, tmp_path, converted):
    def rows_of(rows, kind="chat_template", template="qwen3", **keys):
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        keys |= {"datasets": [{"path": str(path), "type": kind}], "tokens": ["<think>", "</think>"]}
        config, lost = converted(base_model=str(tiny.model()), chat_template=template, **keys)
        assert not lost
        tokenizer, config.cache_dir = load_tokenizer(tokenizer_spec(config.model)), str(tmp_path)
        return tokenizer, list(prepare(data_spec(config), tokenizer).rows())

    return rows_of


QUESTION = {"role": "user", "content": "waa"}


@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "wad wae"}], ids=["plain", "reasoned"])
def test_an_answer_is_trained_from_where_it_differs_from_a_placeholder(prepared, reasoning):
    """That is how Axolotl finds a turn, and it adds the token that ends the turn."""
    answer = {"role": "assistant", "content": "wab wac", **reasoning}
    tokenizer, (group,) = prepared([{"messages": [QUESTION, answer]}])
    real, placeholder = (
        tokenizer.apply_chat_template([QUESTION, turn], return_dict=False)
        for turn in (answer, {"role": "assistant", "content": "waf"})
    )
    start = shared_length(real, placeholder)
    assert trained_ids(group) == real[start : real.index(tokenizer.convert_tokens_to_ids("<|im_end|>"), start) + 1]
    assert group.prompt.ids + group.completions[0].ids == real[: group.tokens]


@pytest.mark.parametrize("keys", [{}, {"train_on_inputs": True}], ids=["answers", "all"])
def test_no_empty_thought_is_trained_in_a_longer_chat(prepared, keys):
    answers = [{"role": "assistant", "content": word} for word in ("wab", "wac")]
    tokenizer, (group,) = prepared([{"messages": [QUESTION, answers[0], QUESTION, answers[1]]}], **keys)
    trained = tokenizer.decode(trained_ids(group))
    assert "think" not in trained and "wab" in trained and "wac" in trained


def test_nor_in_a_pair(prepared):
    row = {"messages": [QUESTION], "chosen": "wab", "rejected": "wac"}
    tokenizer, (group,) = prepared([row], "chat_template.default", rl="simpo")
    assert [tokenizer.decode(trained_ids(group, side)) for side in (0, 1)] == ["wab <|im_end|>", "wac <|im_end|>"]


def test_an_empty_thought_that_the_data_spells_is_trained(prepared):
    answer = {"role": "assistant", "content": "<think>\n\n</think>\n\nwab"}
    tokenizer, (group,) = prepared([{"messages": [QUESTION, answer]}], template="chatml")
    assert tokenizer.decode(trained_ids(group)) == "<think> </think> wab <|im_end|>"


def test_a_listed_tag_that_the_prompt_speaks_of_is_one_token_in_the_answer(tiny, tmp_path, converted):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"instruction": "waa", "output": "<result> wab </result>"}])
    datasets = [{"path": str(path), "type": {"system_prompt": TAGGED}}]
    config, _ = converted(base_model=str(tiny.model()), datasets=datasets, tokens=["<result>", "</result>"])
    tokenizer, config.cache_dir = load_tokenizer(tokenizer_spec(config.model)), str(tmp_path)
    (group,) = prepare(data_spec(config), tokenizer).rows()
    assert tokenizer.decode(trained_ids(group), skip_special_tokens=True) == "<result> wab </result>"


SECRET = "s3cr3tV4lu3xyz"
SIGNED = f"https://me:{SECRET}/more@files.example.org/rows.jsonl?X-Signature={SECRET}"


def printed(tmp_path, capsys, keys):
    (source := tmp_path / "axolotl.yml").write_text(yaml.safe_dump(BASE | keys))
    return command(capsys, "convert", source)


@pytest.mark.parametrize(
    "keys",
    [
        {"datasets": [{"path": "org/set", "type": "alpaca", "data_files": [SIGNED, SIGNED + "2"]}]},
        {"test_datasets": [{"path": SIGNED, "type": "chat_template"}]},
        {"resume_from_checkpoint": f"https://me:{SECRET}{'x' * 60}@files.example.org/step-1"},
        {"hf_token": SECRET, "some_service": SECRET, "storage_options": {"key": SECRET}, SIGNED: True},
        {"plugins": [SIGNED]},
        {"chat_template_kwargs": {"api_key": SECRET}},
        data({"system_prompt": f"Look at {SIGNED} with api_key={SECRET}. "}),
        {"lora_r": {"token": SECRET}},
        {"special_tokens": [{"key": SECRET}]},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_no_credential_is_printed(tmp_path, capsys, keys):
    _, out, error = printed(tmp_path, capsys, keys)
    assert SECRET[:6] not in out + error and error


def test_the_file_says_what_to_put_back_and_is_refused_until_then(tmp_path, capsys):
    status, out, error = printed(tmp_path, capsys, {"datasets": [{"path": SIGNED, "type": "alpaca"}]})
    assert status == 0 and all("data.path: A credential was left out" in text for text in (out, error))
    assert yaml.safe_load(out)["data"]["path"] == "https://REDACTED@files.example.org/rows.jsonl?REDACTED"
    (file := tmp_path / "mine.yaml").write_text(out)
    status, _, error = command(capsys, "plan", file)
    assert status == 2 and "data.path has REDACTED" in error


def test_a_run_of_the_last_release_is_printed_without_its_credentials(tiny, tmp_path):
    stored = yaml.safe_load(to_yaml(tiny.config()))
    stored["data"]["path"], stored["rollout"]["server_args"] = SIGNED, ["--api-key", SECRET]
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    result = runner.convert(file)
    assert SECRET not in repr(result)
    assert [note.partition(":")[0] for note in result.notes] == ["data.path", "rollout.server_args.1"]


def test_a_prompt_keeps_its_links_and_its_words(converted):
    prompt = "Cite https://example.org/find?q=cats, and write token=word or password: none. "
    config, lost = converted(**data({"system_prompt": prompt}))
    assert config.data.system == prompt and not lost


def test_control_characters_are_spelled_out_and_values_keep_them(tmp_path, capsys):
    odd = "a\x1b[2J\x9b\r\x85\u2028\u202eb"
    keys = {f"{odd}\nc": 1, f"wandb_{odd}": 1, "plugins": [odd], "optimizer": odd, "output_dir": odd}
    _, out, error = printed(tmp_path, capsys, keys)
    assert not re.search(r"[^\n -~]", out + error)
    assert yaml.safe_load(out)["output_dir"] == odd


@pytest.mark.full
@pytest.mark.parametrize("method", ["sft", "simpo"])
def test_both_engines_mask_the_empty_thought(tiny, method):
    template = ["model.chat_template='trl:qwen3'", "model.new_tokens=['<think>','</think>']", "adapter=none"]

    def first_loss(*overrides):
        return column(tiny.train(f"rl_method={method}", "train.max_steps=1", *template, *overrides), "loss")[0]

    masked = first_loss("data.mask_answer_prefix=true")
    assert first_loss("data.mask_answer_prefix=true", "engine=trl") == pytest.approx(masked, rel=1e-5)
    assert first_loss() != pytest.approx(masked, rel=1e-4)
