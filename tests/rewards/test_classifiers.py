"""Any sequence classifier scores as plain transformers does, or is refused before training."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, BertTokenizer

from runner.check.resolve import resolve
from runner.core.errors import Refusal
from runner.rewards.registry import RewardRegistry
from runner.specs.from_config import reward_spec
from tests.support.tiny import TEMPLATE, WORDS, make_tokenizer

ONLINE = ("rl_method=grpo", "rl_method.max_completion_length=4", "rl_method.num_generations=2", "train.max_steps=1")
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PROMPT = [{"role": "user", "content": "waa wab"}]
IN_TEMPLATE = "<user> waa wab <eos> <assistant> wca 7 <eos>"


def save_classifier(folder, kind="bert", template=None, tokenizer=None, **settings):
    tokenizer = tokenizer or make_tokenizer()
    tokenizer.chat_template = template
    defaults = {"vocab_size": 80, "pad_token_id": 0, "initializer_range": 0.5, "max_position_embeddings": 64}
    if "id2label" not in settings:
        defaults["num_labels"] = 1
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | defaults | settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def bert_tokenizer():
    return BertTokenizer({word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])})


def plain_logits(folder, *texts):
    inputs = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[0].tolist()


def score(tiny, entry, answer="wca 7", prompt=PROMPT):
    config = resolve(tiny.config(*ONLINE, f"rl_method.rewards=['{entry}']"), launching=True).config
    (reward,) = RewardRegistry().load(reward_spec(config), torch.device("cpu")).functions
    return reward(prompts=[prompt], completions=[[{"role": "assistant", "content": answer}]])[0]


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"kind": "deberta-v2", "template": TEMPLATE, "pooler_hidden_size": 16}, IN_TEMPLATE),
        ({"kind": "bert"}, "waa wab wca 7"),
        ({"kind": "llama", "template": TEMPLATE}, IN_TEMPLATE),
        ({"kind": "gpt2", "pad_token_id": None}, "waa wab wca 7 <eos>"),
    ],
)
def test_a_model_with_one_label_gives_its_logit_for_the_answer_alone(tiny, tmp_path, settings, text):
    folder = save_classifier(tmp_path, **settings)
    assert score(tiny, folder, "<think> wdd </think> wca 7") == pytest.approx(plain_logits(folder, text)[0], abs=1e-4)


def test_an_encoder_reads_a_pair_and_loses_the_prompts_start_first(tiny, tmp_path):
    folder = save_classifier(tmp_path, tokenizer=bert_tokenizer(), max_position_embeddings=9)
    prompt = [{"role": "user", "content": "wfa wfb wfc waa wab"}]
    expected = plain_logits(folder, "waa wab", "wca wcb wcc 7")[0]
    assert score(tiny, folder, "wca wcb wcc 7", prompt) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("kind", "kept"), [("roberta", "7 " * 11), ("gpt2", "waa " + "7 " * 10 + "<eos>")])
def test_a_short_context_is_kept_to(tiny, tmp_path, kind, kept):
    folder = save_classifier(tmp_path, kind, max_position_embeddings=12)
    assert score(tiny, folder, "7 " * 30) == pytest.approx(plain_logits(folder, kept)[0], abs=1e-4)
    too_long = tiny.config(*ONLINE, f"rl_method.rewards=['{folder}']", "rl_method.max_completion_length=40")
    with pytest.raises(Refusal, match=r"rl_method.max_completion_length=[56],"):
        resolve(too_long, launching=True)


@pytest.mark.parametrize(
    ("names", "suffix", "sign"),
    [(["LABEL_0", "LABEL_1"], "", 1), (["POSITIVE", "NEGATIVE"], "", -1), (["neutral", "toxic"], ":neutral", -1)],
)
def test_two_labels_give_the_log_odds_of_the_good_one(tiny, tmp_path, names, suffix, sign):
    folder = save_classifier(tmp_path, "llama", TEMPLATE, id2label=dict(enumerate(names)), pad_token_id=None)
    first, second = plain_logits(folder, IN_TEMPLATE)
    assert score(tiny, f"{folder}{suffix}") == pytest.approx(sign * (second - first), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id2label": {0: "neutral", 1: "toxic"}}, "labels neutral, toxic. Name the one"),
        ({"num_labels": 3}, "Name the one to reward"),
        ({"template": "{{ raise_exception('no system') if messages[0].role == 'system' }}waa"}, "turns system, user"),
    ],
)
def test_what_cannot_score_is_refused_as_the_run_is_resolved(tiny, tmp_path, settings, message):
    with pytest.raises(Refusal, match=message):
        resolve(tiny.config(*ONLINE, f"rl_method.rewards=['{save_classifier(tmp_path, **settings)}']"), launching=True)


@pytest.mark.parametrize(("kind", "head"), [("bert", "classifier"), ("llama", "score")])
def test_a_head_without_weights_is_refused(tiny, tmp_path, kind, head):
    file = save_classifier(tmp_path, kind) / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(file).items() if head not in name}, file)
    with pytest.raises(Refusal, match="Name a trained one"):
        score(tiny, tmp_path)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_hub_id_scores_as_its_folder(tiny, tmp_path, monkeypatch, kind):
    folder, repository = save_classifier(tmp_path / "own", kind), tmp_path / "hub" / f"models--owner--{kind}"
    shutil.copytree(folder, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert score(tiny, f"owner/{kind}") == pytest.approx(score(tiny, folder))
    absent = tiny.config(*ONLINE, "rl_method.rewards=[owner/absent]")
    with pytest.raises(Refusal, match="The reward owner/absent is not a folder"):
        resolve(absent, launching=True)
    assert any("was not checked" in warning for warning in resolve(absent, launching=False).warnings)


@pytest.mark.full
@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_a_run_is_rewarded_by_an_encoder(tiny, tmp_path, engine):
    folder = save_classifier(tmp_path, tokenizer=bert_tokenizer())
    run = tiny.train(*ONLINE, f"rl_method.rewards=['{folder}']", f"engine={engine}")
    group = json.loads(run.samples_file.read_text().splitlines()[0])
    question = " ".join(turn["content"] for turn in group["prompt"])
    for sample in group["completions"]:
        expected = plain_logits(folder, question, sample["text"])[0]
        assert sample["rewards"]["reward_model"] == pytest.approx(expected, abs=1e-4)
