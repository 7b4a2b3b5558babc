import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from runner.rendering.tokenizing.sequences import CutPoints
from tests.data import tiny

START, END = "<|im_start|>", "<|im_end|>"
WORDS = [START, END, START, "<|im_", "start|>", "|>", " ", "\n", "  ", "the", " the", "user", "x", "Paris.", "<"]


def built(added=(), *, prepend=None, prefix_space=False, normalizer=None, cls=PreTrainedTokenizerFast, **settings):
    backend = Tokenizer(models.BPE(unk_token="?"))
    backend.pre_tokenizer = (
        pre_tokenizers.Metaspace(prepend_scheme=prepend, split=False)
        if prepend
        else pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    )
    if normalizer:
        backend.normalizer = normalizer
    trainer = trainers.BpeTrainer(special_tokens=["?"], show_progress=False)
    backend.train_from_iterator([*tiny.CORPUS, *WORDS * 4], trainer)
    tokens = {START: token(START), END: token(END), **{each.content: each for each in added}}
    backend.add_tokens(list(tokens.values()))
    return cls(tokenizer_object=backend, chat_template=tiny.CHATML, eos_token=END, **settings)


def token(text, **flags):
    return AddedToken(text, **{"special": True, "normalized": False, **flags})


class Prefixing(PreTrainedTokenizerFast):
    def __call__(self, texts, **settings):
        return super().__call__(f"x{texts}" if isinstance(texts, str) else [f"x{text}" for text in texts], **settings)


@pytest.mark.parametrize(
    ("settings", "is_cut"),
    [
        ({}, True),
        ({"prefix_space": True}, True),
        ({"prepend": "first"}, True),
        ({"prepend": "always"}, True),
        ({"normalizer": normalizers.Strip()}, True),
        ({"normalizer": normalizers.Prepend("x")}, True),
        ({"added": [token(END, rstrip=True)]}, True),
        ({"added": [token(START, rstrip=True)]}, True),
        ({"added": [token(f"{START}user", special=False)]}, False),
        ({"added": [token("x<|im_")]}, False),
        ({"added": [token(f" {START}x")]}, False),
        ({"added": [token(START, lstrip=True)]}, False),
        ({"added": [token(START, normalized=True)]}, False),
        ({"added": [token("the", single_word=True)]}, False),
        ({"split_special_tokens": True}, False),
        ({"cls": Prefixing}, False),
    ],
)
def test_a_cut_changes_no_token(settings, is_cut):
    tokenizer, rng, cut_texts = built(**settings), random.Random(0), 0
    cuts = CutPoints(tokenizer, [START])
    for _ in range(300):
        context, more = ("".join(rng.choices(WORDS, k=count)) for count in (8, 4))
        text = context[: rng.choice([None, -3, -14])] + more
        if cut := cuts.last_shared(context, text):
            cut_texts += 1
            for whole in (context, text):
                head, tail, ids = tokenizer([text[:cut], whole[cut:], whole], add_special_tokens=False)["input_ids"]
                assert head + tail == ids, whole
    assert cut_texts > 100 if is_cut else cut_texts == 0


def test_the_prompt_of_a_pair_is_tokenized_once(tmp_path):
    seen = []

    class Counting(PreTrainedTokenizerFast):
        def __call__(self, texts, **settings):
            seen.extend([texts] if isinstance(texts, str) else texts)
            return super().__call__(texts, **settings)

    tokenizer = built(cls=Counting)
    prompt, answers = [tiny.user("What is the capital?")], [[tiny.assistant("Paris.")], [tiny.assistant("hello")]]
    path = tiny.jsonl(tmp_path / "pairs.jsonl", [{"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}])
    (group,) = tiny.rows(path, "pairs", tokenizer)
    assert sum("the capital" in text for text in seen) == 1
    for completion, answer in zip(group.completions, answers, strict=True):
        whole = tokenizer.apply_chat_template(prompt + answer, return_dict=False)
        assert [*group.prompt.ids, *completion.ids] == whole


def test_a_text_that_is_not_cut_gains_no_token(tmp_path):
    tokenizer = built(cls=Prefixing)
    path = tiny.jsonl(tmp_path / "rows.jsonl", [{"prompt": "What is the capital?", "completion": " Paris."}])
    (group,) = tiny.rows(path, "completions", tokenizer)
    whole = tokenizer(["What is the capital? Paris."], add_special_tokens=False)["input_ids"][0]
    assert [*group.prompt.ids, *group.completions[0].ids] == [*whole, tokenizer.eos_token_id]
