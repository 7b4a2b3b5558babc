"""Spelling and near-duplicates, on texts whose relation is known."""

import random
import string

import numpy as np
import pytest

from runner.data.similarity import minhash
from runner.data.similarity.comparison import is_near_duplicate
from runner.data.similarity.minhash import near_duplicate_clusters
from runner.data.similarity.spelling import normalize, normalize_loosely, text_hash
from tests.data.tiny import prose

PASSAGE = prose(0, 120)


def labels(texts, tolerance="wording"):
    normalized = [normalize(text) for text in texts]
    hashes = np.array([text_hash(text) for text in normalized], np.int64)
    return near_duplicate_clusters(hashes, normalized.__getitem__, tolerance).labels.tolist()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("What is 2+3?", " what is  2 + 3 "),
        ("I can\u2019t \u201clog in\u201d\u2026", 'i cant "log in"'),
        ("Caf\u00e9 Stra\u00dfe", "CAFE\u0301 STRASSE"),
        ("\uff21\uff22\uff23 \uff11\uff12", "abc 12"),
        ("pass\u200bword", "password"),
        ("5 \u2212 2", "5-2"),
        ("**Name a colour.** Be *brief*!", "name a colour, be brief"),
        ("今天\uff0c天气怎么样\uff1f", "今天 天气怎么样"),
    ],
)
def test_spellings_of_one_text_are_equal(first, second):
    assert normalize(first) == normalize(second)


def test_other_texts_stay_apart():
    texts = ["2+3", "2-3", "23", "2 3", "2.3", "2*3", "2\u00b3", "-23", "(2+3)*4", "2+(3*4)", "a=b", "a!=b", "?", "!"]
    texts += ["\U0001f44d", "\U0001f44e", "काम", "कम", "C", "C++", "C#", "कुम", "か", "が"]
    texts += ["2*x*y", "2xy", "f(*a, *b)", "f(a, b)", "f(a*, b)", "1,23", "123"]
    assert len(set(map(normalize, texts))) == len(set(map(normalize_loosely, texts))) == len(texts)


def test_a_replaced_word_is_a_rewording_unless_many_words_take_its_place():
    others = [prose(seed, 10) for seed in range(100)]
    colours = ["red", "blue", "green", "yellow", "brown"]
    texts = [f"Which flowers with {colour} petals grow well in a shady garden?" for colour in colours]
    assert len(set(labels(texts[:3] + others))) == 101
    assert len(set(labels(texts + others))) == 105
    assert len(set(labels([texts[0].replace("red", word) for word in ("five", "no", "red")] + others))) == 103


@pytest.mark.parametrize(
    ("first", "second", "is_near"),
    [
        ("How do I reset my password?", "How do I reset my pasword?", True),
        ("How do I reset my password?", "how do I reset my pass word?", True),
        ("How do I reset my password?", "Hi, how do I reset my password, please?", True),
        (f"{PASSAGE} quickly {PASSAGE[:90]}", f"{PASSAGE} rapidly {PASSAGE[:90]}", True),
        ("请告诉我中华人民共和国的首都在哪里", "请告诉我中华人民共和国的首都在哪里呢", True),
        (f"One big {prose(1, 10)} said {prose(2, 10)}", f"One large {prose(1, 10)} told {prose(2, 10)}", True),
        ("What is the capital of Iran?", "What is the capital of Iraq?", False),
        ("Is Paris larger than Rome?", "Is Rome larger than Paris?", False),
        ("Which of these animals is a mammal?", "Which of these animals is not a mammal?", False),
        (f"{PASSAGE} What is 17 + 4?", f"{PASSAGE} What is 17 - 4?", False),
        (f"{PASSAGE} He has three left.", f"{PASSAGE} He has seven left.", False),
        (f"{PASSAGE} Who built the bridge?", f"{PASSAGE} When was the bridge opened?", False),
    ],
)
def test_near_duplicate_questions(first, second, is_near):
    assert is_near_duplicate(normalize(first), normalize(second), "wording") == is_near
    assert len(set(labels([first, second]))) == 2 - is_near


def test_tolerances_widen():
    edits = [f"{PASSAGE} tiem", f"{PASSAGE} place", f"{PASSAGE} time. Printed on 3 May 2021", prose(1, 120)]
    for count, tolerance in enumerate(["wording", "documents"], start=2):
        found = [is_near_duplicate(normalize(f"{PASSAGE} time"), normalize(edit), tolerance) for edit in edits]
        assert found == [True] * count + [False] * (4 - count)


def test_copies_are_found_under_a_long_template_that_joins_nothing():
    questions = [prose(seed, 20) for seed in range(1, 101)]
    texts = [f"{PASSAGE} {question} {PASSAGE[:80]}" for question in questions]
    texts += [f"{PASSAGE} {question} indeed {PASSAGE[:80]}" for question in questions]
    found = labels(texts)
    assert len(set(found[:100])) == 100
    assert found[:100] == found[100:]


def test_thousands_of_alike_texts_take_a_bounded_number_of_comparisons(monkeypatch):
    compared = []
    monkeypatch.setattr(minhash, "_MIN_COMPARISONS", 100)
    monkeypatch.setattr(minhash, "is_near_duplicate", lambda *given: compared.append(1) or is_near_duplicate(*given))
    rng = random.Random(0)
    texts = [f"{PASSAGE[:200]} Define {''.join(rng.choices(string.ascii_lowercase, k=9))}." for _ in range(2000)]
    assert len(set(labels(texts))) == 2000
    assert 0 < len(compared) <= 2 * len(texts)


def test_many_copies_of_a_document_form_one_cluster():
    copies = [f"{PASSAGE} Visitor {number}." for number in range(300)]
    found = labels([*copies, prose(1, 120)], "documents")
    assert len(set(found[:-1])) == 1
    assert found[-1] != found[0]
