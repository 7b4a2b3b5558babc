"""Scores, ranks, thumbs and winners are read as their files mean them, and feedback is never overlooked."""

import csv
import json
import re
import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.core.errors import Refusal
from runner.data.judged import judged_prompt_id
from runner.data.layouts.answer_lists import MAX_ANSWERS
from runner.data.records import Tally
from runner.data.sources import Source
from runner.specs.data import SourceSpec
from runner.specs.frozen import FrozenMap
from tests.data.chats import TOOLS, calling, result, system
from tests.data.tiny import assistant, jsonl, user

ASKED = user("Why?")
CHAT = [ASKED, assistant("So.")]
QA = {"prompt": "Why?", "completion": "So."}


def read_file(path, kind="completions", columns=None, tally=None, **settings):
    """Return the examples of a file."""
    spec = SourceSpec(path=str(path), columns=FrozenMap(columns or {}), **settings)
    return [example for _, example in Source(spec, kind).examples(True, tally or Tally())]


@pytest.fixture
def read(tmp_path):
    """Return a function that gives the examples of some rows."""
    return lambda rows, *args, **settings: read_file(jsonl(tmp_path / "data.jsonl", rows), *args, **settings)


def as_csv(path, rows, spell=json.dumps):
    """Save rows as a table, with lists and objects spelled out in their cells."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            nested = {name: spell(cell) for name, cell in row.items() if isinstance(cell, list | dict)}
            writer.writerow(row | nested)
    return path


def said(text):
    """Return a text, or the texts of some turns joined by bars."""
    if isinstance(text, str):
        return text
    return "|".join(turn.text for turn in text)


def best_first(example):
    """Return the texts of a scored example's answers, the best one first."""
    ranked = sorted(zip(example.scores, map(said, example.answers), strict=True), reverse=True)
    return [text for _, text in ranked]


def offers(read, rows, kind="completions"):
    """Return the settings of each alternative that the rows' refusal prints, as a shell and Hydra read them."""
    with pytest.raises(Refusal) as refusal:
        read(rows, kind)
    argument = r"""(?:'data\.\w+=[^']*'|"data\.\w+=[^"]*"|data\.columns\.\w+=[\w.-]*\w)"""
    found = []
    for line in re.findall(rf"{argument}(?: {argument})*", str(refusal.value)):
        settings = {"columns": {}}
        for parsed in OverridesParser.create().parse_overrides(shlex.split(line)):
            key, _, role = parsed.key_or_group.removeprefix("data.").partition(".")
            if role:
                settings["columns"][role] = parsed.value()
            elif key == "columns":
                settings[key] = parsed.value()
            else:
                settings[key] = tuple(parsed.value())
        found.append(settings)
    return found


def items(answer_key, judge_key, bad, good):
    """Return a list of a bad answer and a good one."""
    return [{answer_key: "No.", judge_key: bad}, {answer_key: "So.", judge_key: good}]


LISTS = [
    {"instruction": "Why?", "completions": items("response", "overall_score", 2, 8), "correct_answers": ["x", "y"]},
    {"prompt": "\n\nHuman: Why?\n\nAssistant: ", "answers": items("answer", "rank", 2, 1)},
    {"prompt": "Why?", "answers": items("text", "rank", 1, 0)},
    {"prompt": "Why?", "responses": items("Content", "Rating", "2", "4,5")},
    {"prompt": "Why?", "candidates": items("output", "label", "thumbs_down", "thumbs_up")},
    {"instruction": "Why?", "generations": ["No.", "So."], "ratings": [1, 5], "rationales": ["a", "b"]},
    {"question": "Why?", "answer": "gold", "responses": ["No.", "So."], "rewards": [-1.5, -0.5]},
    {"prompt": "Why?", "response": ["No.", "So."], "rank": [2, 1]},
    {"prompt": "Why?", "answers": {"text": ["No.", "So."], "score": [3, 70]}},
    {"prompt": "Why?", "responses": {"m1": {"text": "No.", "score": 1}, "m2": {"text": "So.", "score": 2}}},
    {"messages": [ASKED], "responses": [assistant("No.", score=0), assistant("So.", score=1)]},
    {"prompt": [ASKED], "completions": [[assistant("No.")], [assistant("So.")]], "labels": [False, True]},
    {"system": "", "rollouts": [{"messages": [ASKED, assistant("No.")], "reward": 0}, {"messages": CHAT, "reward": 1}]},
    {"messages": [ASKED, assistant("Old.")], "answers": items("completion", "score", 0, 1), "label": "x"},
    {**QA, "chosen": "a", "rejected": "b", "score": 3, "answers": items("completion", "score", 0, 1)},
    {"prompt": "Why?", "response_a": "No.", "response_b": "So.", "score_a": 1, "score_b": 2},
    {"prompt": "Why?", "answer1": "No.", "answer2": "So.", "answer1_rating": "1/5", "answer2_rating": "4/5"},
    {
        "prompt": "Why?",
        **{f"output_{n}": t for n, t in enumerate(["No.", "", "So."])},
        "rank_0": 2,
        "rank_1": 3,
        "rank_2": 1,
    },
]


@pytest.mark.parametrize("row", LISTS, ids=range(len(LISTS)))
def test_a_list_is_read_with_no_setting_in_any_format_and_has_one_key(tmp_path, read, row):
    (example,) = read([row], "pairs")
    assert (example.form, said(example.prompt), best_first(example)) == ("scored", "Why?", ["So.", "No."])
    (prompt_only,) = read([row], "prompts")
    assert (prompt_only.key, prompt_only.prompt) == (example.key, example.prompt)
    for spell in (json.dumps, repr):
        (from_table,) = read_file(as_csv(tmp_path / "data.csv", [row], spell), "pairs")
        assert (from_table.prompt, from_table.answers, from_table.scores) == (
            example.prompt,
            example.answers,
            example.scores,
        )


def test_roles_are_paths_inside_the_items(read):
    tries = [{"out": {"body": text}, "notes": {"Fluency": {"Rating": n}}} for text, n in (("No.", "1"), ("So.", "5"))]
    rows = [{"prompt": "Why?", "tries": tries}]
    columns = {"answers": "tries", "completion": "out.body", "score": "notes.fluency.rating"}
    assert best_first(read(rows, "pairs", columns)[0]) == ["So.", "No."]
    with pytest.raises(Refusal, match=r"no 'notes.style' in the items of 'tries'.*keys are 'out', 'notes'"):
        read(rows, "pairs", columns | {"score": "notes.style"})


def test_answers_without_a_score_or_a_text_are_left_out_and_counted(read):
    answers = [{"completion": "a", "score": None}, {"completion": "b", "score": "N/A"}, {"completion": " ", "score": 9}]
    kept = [{"completion": "c", "score": 1}, {"completion": "d", "score": 0, "cut_off": True}]
    tally = Tally()
    some, none = read([{"prompt": "p", "answers": answers + kept}, {"prompt": "q", "answers": answers}], tally=tally)
    assert (some.answers, some.scores, some.cut_off, some.drop_reason) == (["c", "d"], (1, 0), (False, True), None)
    assert "Left out the answers without a score in {rows}" in tally.events
    assert none.drop_reason == "no answer has both a text and a score"


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"responses": ["a", "b"], "scores": [1]}, "differ in number"),
        ({"responses": ["a"], "scores": ["great"]}, "the score 'great' is not a number"),
        ({"responses": ["a"], "scores": ["1,200"]}, "thousands or decimals"),
        ({"responses": "a", "scores": [1]}, "not a list"),
        ({"responses": '["\\ud83d"]', "scores": [1]}, "surrogate"),
        ({"responses": ["a"] * (MAX_ANSWERS + 1), "scores": [1] * (MAX_ANSWERS + 1)}, f"limit is {MAX_ANSWERS}"),
    ],
)
def test_a_malformed_list_is_refused_with_its_line_but_still_has_a_prompt(read, cells, cause):
    rows = [{"prompt": "p", "responses": ["a", "b"], "scores": [1, 2]}, {"prompt": "q", **cells}]
    with pytest.raises(Refusal, match=f"line 2: .*{cause}"):
        read(rows, "pairs")
    assert [example.prompt for example in read(rows, "prompts")] == ["p", "q"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "responses": items("text", "helpfulness", 1, 4), "good_natured": True},
        {"prompt": "Why?", "responses": [{"text": t, "score": n, "by": "m"} for t, n in (("No.", 1), ("So.", 2))]}
        | {"outputs": items("text", "score", 1, 2)},
        {"prompt": "Why?", "responses": items("wording", "score", 1, 4)},
        {"prompt": "Why?", "responses": ["No.", "So."], "ranking": [2, 1]},
        {"prompt": "Why?", "drafts": items("text", "score", 1, 4)},
        {"prompt": "Why?", "response_a": "No.", "response_b": "So.", "quality_a": 2, "quality_b": 3},
    ],
    ids=range(6),
)
def test_every_override_that_is_offered_for_a_list_works(read, row):
    found = offers(read, [row], "pairs")
    assert found
    for settings in found:
        assert best_first(read([row], "pairs", **settings)[0]) == ["So.", "No."]


@pytest.mark.parametrize(
    ("cells", "holds"),
    [
        ({"answers": ["a", "b"]}, "lists of answers without one clear score, rank or label"),
        ({"response_a": "a", "response_b": "b"}, "2 answers a row with no winner or score"),
        ({}, "prompts only"),
    ],
)
def test_a_refusal_says_what_the_file_holds_and_offers_no_flag_as_an_answer(read, cells, holds):
    rows = [{"prompt": "p", "good_natured": True, **cells}]
    with pytest.raises(Refusal, match=f"holds {holds}") as refusal:
        read(rows, "pairs")
    assert ":good_natured" not in str(refusal.value)
    assert read(rows, "prompts")[0].prompt == "p"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("feedback", ["Thumbs Up", "thumbs-down", None]),
        ("thumbs", ["up", "down", ""]),
        ("reaction", ["👍🏽", "👎", "none"]),
        ("rating", ["like", "dislike", "N/A"]),
        ("User Feedback", ["positive", "negative", "neutral"]),
        ("vote", ["1.00E+00", -1, None]),
        ("label", [True, False, None]),
    ],
)
def test_thumbs_are_found_by_name_and_values_and_a_row_without_one_is_dropped(read, name, values):
    examples = read([{"messages": CHAT, name: value} for value in values], "pairs")
    assert [(example.form, example.label) for example in examples] == [("labels", each) for each in (True, False, None)]
    assert [example.drop_reason for example in examples] == [None, None, "no label was given"]


def test_thumbs_that_start_far_down_an_export_are_found(read):
    rows = [{**QA, "feedback": value} for value in [None] * 200 + ["thumbs_up", "thumbs_down"]]
    assert [example.label for example in read(rows)] == [None] * 200 + [True, False]
    assert {example.form for example in read(rows[:200])} == {"completions"}


def test_a_label_column_with_a_longer_scale_stops_the_run_even_where_bad_rows_are_skipped(read):
    with pytest.raises(Refusal, match=r"line 2: the label 4 .*data\.columns\.score"):
        read([{**QA, "label": 1}, {**QA, "label": 4}], skip_bad_rows=True)


def test_a_label_that_holds_topics_yields_to_the_thumbs(read):
    rows = [{**QA, "label": "billing", "feedback": value} for value in ("up", "down")]
    assert [example.label for example in read(rows)] == [True, False]


def test_two_flags_that_are_both_false_are_no_thumb(read):
    rows = [{**QA, "thumbs_up": up, "thumbs_down": down} for up, down in ((1, 0), (0, 1), (0, 0))]
    assert [example.label for example in read(rows)] == [True, False, None]


def test_label_values_name_the_two_labels_and_find_their_column(read):
    rows = [{**QA, "verdict": value} for value in ("Ship it", "redo")]
    assert [example.label for example in read(rows, label_values=("ship it", "redo"))] == [True, False]
    with pytest.raises(Refusal, match=r"line 2: the label 'redo' is neither of data\.label_values"):
        read(rows, label_values=("ship it", "bad"))


@pytest.mark.parametrize(
    ("name", "values", "scores"),
    [("reward", [0.0, 1.0], [0, 1]), ("feedback", [-1, 0, 1], [-1, 0, 1]), ("rank", ["0", "2"], [0, -2])],
)
def test_a_row_with_one_number_is_one_scored_answer(read, name, values, scores):
    examples = read([{**QA, name: value} for value in values], "pairs")
    assert [example.scores for example in examples] == [(score,) for score in scores]


def is_judged_bad(good, bad):
    """True if two examples are labelled or scored, and the second is the worse one."""
    if good.form == "labels":
        return (good.label, bad.label) == (True, False)
    return good.form == "scored" and good.scores > bad.scores


OVERLOOKED = [
    ({"helpfulness": 4, "correctness": 3, "verbosity": 0}, {"helpfulness": 0, "correctness": 1, "verbosity": 4}),
    ({"reward": 2, "rating": 5}, {"reward": 1, "rating": 2}),
    ({"metadata": {"rating": 5}}, {"metadata": {"rating": 2}}),
    ({"metadata": '{"userRating": 5}'}, {"metadata": '{"userRating": 2}'}),
    ({"feedback": {"value": "up", "id": 1}}, {"feedback": {"value": "down", "id": 2}}),
    ({"reviews": [{"stars": 5}]}, {"reviews": [{"stars": 2}]}),
    ({"instruction_following_score": 5}, {"instruction_following_score": 2}),
    ({"answer_relevance_score": 5}, {"answer_relevance_score": 2}),
    ({"points": 9}, {"points": 2}),
    ({"human_eval": 5}, {"human_eval": 2}),
    ({"is_correct": True}, {"is_correct": False}),
    ({"is_chosen": "yes"}, {"is_chosen": "no"}),
    ({"status": "accepted"}, {"status": "rejected"}),
    ({"flagged": 0}, {"flagged": 1}),
    ({"event": "thumbs_up"}, {"event": "thumbs_down"}),
    ({"messages": [ASKED, assistant("So.", rating=5)]}, {"messages": [ASKED, assistant("So.", rating=2)]}),
]


@pytest.mark.parametrize(("good", "bad"), OVERLOOKED, ids=range(len(OVERLOOKED)))
def test_unused_feedback_stops_the_run_with_overrides_that_use_it_and_ignore_it(read, good, bad):
    rows = [{"messages": CHAT} | good, {"messages": CHAT} | bad]
    *uses, ignores = offers(read, rows)
    assert uses
    for settings in uses:
        assert is_judged_bad(*read(rows, **settings))
    assert {example.form for example in read(rows, **ignores)} == {"completions"}
    assert len(read(rows, "prompts")) == len(read(rows, reads_feedback=False)) == 2


@pytest.mark.parametrize("kind", ["pairs", "labels"])
def test_a_method_that_needs_feedback_is_not_offered_to_ignore_it(read, kind):
    rows = [{"messages": CHAT, "helpfulness": rating} for rating in (4, 0)]
    assert offers(read, rows, kind) == [{"columns": {"score": "helpfulness"}}]


@pytest.mark.parametrize("late", [{"rating": 2}, {"feedback": "thumbs_down"}, {"meta": {"score": 0.2}}])
def test_feedback_that_first_appears_far_down_stops_the_run_even_where_bad_rows_are_skipped(read, late):
    rows = [QA | {"meta": {"app": "web"}}] * 40 + [QA | late]
    with pytest.raises(Refusal, match="line 41: it has what looks like feedback"):
        read(rows, skip_bad_rows=True)
    uses, ignores = offers(read, rows)
    assert [bool(example.drop_reason) for example in read(rows, **uses)] == [True] * 40 + [False]
    assert not any(example.drop_reason for example in read(rows, **ignores))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, assistant("No.", feedback="down"), ASKED, assistant("So.")]},
        {**QA, "ratings": [1, 4, 2]},
        {"text": "User: Why? Bot: No.", "feedback": "thumbs_down"},
    ],
)
def test_feedback_that_no_key_can_read_points_to_a_transform(read, row):
    with pytest.raises(Refusal, match=r"looks like feedback.*data\.transform"):
        read([row])
    (ignores,) = offers(read, [row])
    assert read([row], **ignores)[0].drop_reason is None


@pytest.mark.parametrize(
    ("row", "form"),
    [
        ({"prompt": "p", "chosen": "a", "rejected": "b", "score_chosen": 8, "score_rejected": 2}, "pairs"),
        ({"prompt": "p", "chosen": "a", "rejected": "b", "generations": ["a", "b"], "rating": [9, 1]}, "pairs"),
        ({**QA, "label": True, "rating": 4.5}, "labels"),
        ({"text": "A page.", "score": 3.2, "language_score": 0.9, "rating": 1, "label": 0}, "text"),
        ({**QA, "id": 0, "difficulty": 3, "difficulty_score": 0.1, "level": 1, "feedback_id": 7}, "completions"),
        ({**QA, "sentiment": "negative", "result": "no", "correct_answer": "no", "is_correct": True}, "completions"),
        ({**QA, "ctxs": [{"text": "t", "score": 81.5}], "input_quality": "poor"}, "completions"),
        ({**QA, "reward_model": {"style": "rule", "ground_truth": "0"}, "rating": None}, "completions"),
        ({**QA, "feedback": "The second step is not explained well.", "answers": ["So."]}, "completions"),
        ({"messages": [ASKED, calling("Oslo"), result({"rating": 1}), assistant("So.")]}, "completions"),
    ],
    ids=range(10),
)
def test_common_clean_rows_raise_no_alarm(read, row, form):
    assert read([row])[0].form == form


def test_scored_candidates_beside_an_answer_are_read_only_when_asked(read):
    rows = [{**QA, "candidates": items("text", "score", 1, 2)}]
    uses, ignores = offers(read, rows)
    assert best_first(read(rows, **uses)[0]) == ["So.", "No."]
    assert read(rows, **ignores)[0].answers == ["So."]


FOLLOW_UP = [ASKED, assistant("A."), user("And?")]


@pytest.mark.parametrize(
    ("chat", "cells", "prompt", "answer"),
    [
        ([*FOLLOW_UP, assistant("B.")], {"feedback": "up"}, "Why?|A.|And?", "B."),
        ([*FOLLOW_UP, assistant("B.")], {"rating": 3}, "Why?|A.|And?", "B."),
        ([*FOLLOW_UP, assistant("B.")], {"reward": 1}, "Why?", "A.|And?|B."),
        ([*FOLLOW_UP, assistant("B.")], {"label": 0, "tools": TOOLS}, "Why?", "A.|And?|B."),
        ([*FOLLOW_UP, calling("Oslo"), result("1"), assistant("B.")], {"label": 0}, "Why?", "A.|And?||1|B."),
        ([assistant("Hi."), ASKED, calling("Oslo"), result("1"), assistant("B.")], {"label": 1}, "Hi.|Why?", "|1|B."),
        ([ASKED, calling("Oslo", weight=0), result("1"), assistant("B.")], {"label": 1}, "Why?||1", "B."),
        ([ASKED, assistant("A.", weight=1), user("And?"), assistant("B.")], {"label": 1}, "Why?", "A.|And?|B."),
    ],
    ids=range(8),
)
def test_a_thumb_judges_the_last_answer_and_an_agent_is_judged_by_all_it_did(read, chat, cells, prompt, answer):
    rows = [{"messages": chat, **cells}]
    (example,) = read(rows, "labels")
    assert (said(example.prompt), said(example.answers[0])) == (prompt, answer)
    (prompt_only,) = read(rows, "prompts")
    assert (prompt_only.key, prompt_only.conversation) == (example.key, example.conversation)


@pytest.mark.parametrize(
    ("written", "scores"),
    [
        (["1.200", "35"], None),
        (["1.200", 35], None),
        (["1,200", "4.5"], None),
        (["1.200", "4,5"], None),
        (["3.125", "4", "2.5"], [3.125, 4, 2.5]),
        (["3,125", "4", "0,125"], [3.125, 4, 0.125]),
        (["3.125", "4.000"], [3.125, 4]),
        (["1.2000", "35"], [1.2, 35]),
        ([1.201, 35], [1.201, 35]),
        (["3.125", *["4"] * 600, "2.5"], [3.125, *[4] * 600, 2.5]),
    ],
)
def test_a_score_that_may_be_thousands_is_read_only_if_its_file_shows_decimals(read, written, scores):
    rows = [{**QA, "score": score} for score in written]
    if scores is None:
        with pytest.raises(Refusal, match=r"line 1: .*thousands or decimals.* as 1200 if"):
            read(rows, skip_bad_rows=True)
    else:
        assert [example.scores[0] for example in read(rows)] == scores


@pytest.mark.parametrize(("good", "bad"), [("5 - Excellent", "1 (very poor)"), ("★★★★★", "★☆☆☆☆")])
def test_a_surveys_steps_and_stars_are_scores(read, good, bad):
    assert [example.scores for example in read([{**QA, "rating": good}, {**QA, "rating": bad}])] == [(5,), (1,)]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("is_safe", True, False),
        ("hallucination_score", 0.1, 0.9),
        ("downvoted", 0, 3),
        ("toxic", False, True),
        ("accuracy", 1.0, 0.5),
        ("eval", "pass", "fail"),
        ("button", "like", "dislike"),
    ],
)
def test_a_column_of_faults_is_offered_in_the_right_direction(read, name, good, bad):
    rows = [{**QA, name: good}, {**QA, name: bad}]
    use, ignore = offers(read, rows)
    assert is_judged_bad(*read(rows, **use))
    assert [example.form for example in read(rows, **ignore)] == ["completions"] * 2


def test_a_rating_in_several_words_stops_the_run_and_moderation_scores_do_not(read):
    with pytest.raises(Refusal, match="looks like feedback"):
        read([{**QA, "rating": "Not at all helpful"}])
    moderation = {"flagged": False, "category_scores": {"violence": 0.01}}
    assert read([{**QA, "openai_moderation": [moderation]}])[0].form == "completions"
    with pytest.raises(Refusal, match="looks like feedback"):
        read([{**QA, "openai_moderation": [moderation | {"flagged": True}]}])


@pytest.mark.parametrize(
    "row",
    [
        {"question": {"dataset": "qa", "full_text": "Why?"}, "answer_0": "No.", "answer_1": "So."}
        | {"score_0": -1, "score_1": 1},
        {"ask": "Why?", "ref_A": "No.", "ref_B": "So.", "root_id_A": "x", "root_id_B": "y", "score_A": 2, "score_B": 9},
    ],
)
def test_the_offer_for_two_scored_answers_under_other_names_works(read, row):
    (settings,) = offers(read, [row], "pairs")
    (example,) = read([row], "pairs", **settings)
    assert (said(example.prompt), best_first(example)) == ("Why?", ["So.", "No."])


def test_a_list_of_two_beside_an_index_is_offered_as_a_winner(read):
    rows = [{"prompt": "p", "summaries": [{"text": "one"}, {"text": "two"}], "choice": index} for index in (1, 0)]
    (settings,) = offers(read, rows, "pairs")
    assert winners(read(rows, "pairs", **settings)) == ["two", "one"]


def test_a_nested_log_is_offered_with_its_score_and_as_a_chat(read):
    rows = [
        {"inputs": {"question": "Why?"}, "outputs": {"answer": text}, "feedback_stats": {"user": {"n": 1, "avg": mean}}}
        for text, mean in (("So.", 0.9), ("No.", 0.2))
    ]
    (settings,) = offers(read, rows, "pairs")
    good, bad = read(rows, "pairs", **settings)
    assert is_judged_bad(good, bad) and isinstance(good.prompt, list)


def test_an_answer_in_an_object_is_offered_by_its_path(read):
    rows = [{"prompt": "Why?", "response": {"text": "So.", "model": "m"}}]
    (settings,) = offers(read, rows)
    assert read(rows, **settings)[0].answers == ["So."]
    assert read(rows, "prompts")[0].prompt == "Why?"


def test_items_with_an_unknown_key_are_refused_by_name_whatever_the_method(read):
    rows = [{"prompt": "Why?", "answers": items("foo", "score", 0, 1)}]
    (settings,) = offers(read, rows, None)
    assert best_first(*read(rows, None, **settings)) == ["So.", "No."]


def test_two_lettered_answers_are_not_called_prompts_only(read):
    with pytest.raises(Refusal, match="holds 2 answers a row"):
        read([{"question": "Why?", "response_j": "So.", "response_k": "No."}], "pairs")


def test_a_trace_under_another_name_is_offered_as_messages(read):
    rows = [{"episode": CHAT, "reward": reward} for reward in (1, 0)]
    (settings,) = offers(read, rows, "pairs")
    assert is_judged_bad(*read(rows, "pairs", **settings))


def test_a_stored_run_keeps_its_label_on_the_last_answer_of_a_trace(read):
    rows = [{"messages": [ASKED, calling("Oslo"), result("1"), assistant("B.")], "label": True}]
    assert said(read(rows, "labels", reads_feedback=False)[0].answers[0]) == "B."


def winners(examples):
    """Return the text of each pair's better answer, or None for a tie."""
    return [None if example.is_tie else said(example.answers[0]) for example in examples]


@pytest.mark.parametrize(
    ("name", "prompt"), [("overall_preference", {"context": [ASKED]}), ("preference_strength", {"prompt": "Why?"})]
)
def test_helpsteer_strengths_are_read_with_a_remark_on_their_direction(tmp_path, read, name, prompt):
    rows = [{**prompt, "response1": "one", "response2": "two", name: number} for number in (1, -2, 0, 3)]
    tally = Tally()
    assert winners(read(rows, "pairs", tally=tally)) == ["two", "one", None, "two"]
    assert any(f"below 0 in {name} means that response1 is better" in remark for remark in tally.remarks)
    assert winners(read_file(as_csv(tmp_path / "data.csv", rows), "pairs")) == ["two", "one", None, "two"]
    assert winners(read(rows, "pairs", winner_values=("positive", "negative"))) == ["one", "two", None, "one"]
    assert [example.margin for example in read(rows, "pairs", {"margin": name})] == [1, 2, 0, 3]
    with pytest.raises(Refusal, match="a 1 could favour either answer"):
        read(rows[:1], "pairs")


def test_another_signed_column_is_offered_with_its_direction(read):
    rows = [{"prompt": "p", "response1": "one", "response2": "two", "strength": number} for number in (-2, 1)]
    (settings,) = offers(read, rows, "pairs")
    assert winners(read(rows, "pairs", **settings)) == ["one", "two"]


@pytest.mark.parametrize(
    "answers",
    [
        {"prompt": '["Why?", "And?"]', "response_a": '["a1", "a2"]', "response_b": '["b1", "b2"]'},
        {
            f"conversation_{side}": [ASKED, assistant(f"{side}1"), user("And?"), assistant(f"{side}2")]
            for side in ("a", "b")
        },
    ],
)
def test_arena_rows_have_a_one_hot_winner_and_differ_from_the_first_answer_on(tmp_path, read, answers):
    flags = ("winner_model_a", "winner_model_b", "winner_tie")
    rows = [{"model_a": "x", "model_b": "y", **answers, **{flag: int(flag == won) for flag in flags}} for won in flags]
    for examples in (read(rows, "pairs"), read_file(as_csv(tmp_path / "data.csv", rows), "pairs")):
        assert winners(examples) == ["a1|And?|a2", "b1|And?|b2", None]
        assert examples[0].prompt == read(rows, "prompts")[0].prompt
        assert said(examples[0].prompt) == "Why?"


def test_chosen_messages_and_rejected_messages_are_a_pair(read):
    (example,) = read([{"chosen_messages": CHAT, "rejected_messages": [ASKED, assistant("No.")]}], "pairs")
    assert [said(text) for text in (example.prompt, *example.answers)] == ["Why?", "So.", "No."]


@pytest.mark.parametrize(
    "row",
    [
        {"text": "Why?", "role": "prompter", "replies": []},
        {"thread": 1, "role": "User", "content": "Why?"},
        {"prompt": {"text": "Why?", "role": "prompter", "replies": []}},
    ],
)
def test_single_messages_and_trees_of_replies_point_to_a_transform(read, row):
    with pytest.raises(Refusal, match=r"holds (one message a row|trees of replies).*data\.transform"):
        read([row])


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({**QA, "score": 1}, {"label_values": ("a", "b")}),
        ({**QA, "label": 1}, {"threshold": 1.0}),
        ({**QA, "rank": 1}, {"threshold": 1.0}),
        ({"text": "A page."}, {"system": "Be brief."}),
    ],
)
def test_a_setting_without_effect_is_refused(read, row, settings):
    with pytest.raises(Refusal, match=f"{next(iter(settings))} has no effect"):
        read([row], **settings)


def test_an_evaluation_source_needs_no_use_for_the_training_sources_threshold(read):
    assert read([QA], threshold=1.0, label_values=("a", "b"), is_evaluation=True)[0].answers == ["So."]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"messages": CHAT}, "Default.|Why?"),
        ({"messages": [system(""), *CHAT]}, "Default.|Why?"),
        ({"messages": [system("Own."), *CHAT]}, "Own.|Why?"),
        ({**QA, "system": "Own."}, "Own.|Why?"),
        (QA, "Default.|Why?"),
    ],
)
def test_the_default_system_text_is_for_rows_that_have_none(read, row, prompt):
    assert said(read([row], system="Default.")[0].prompt) == prompt


def test_the_default_system_text_opens_plain_text_and_hides_no_empty_prompt(read):
    assert read([QA], system="Default.", as_chat=False)[0].prompt == "Default.\n\nWhy?"
    for as_chat in (True, False):
        with pytest.raises(Refusal, match="the prompt is empty"):
            read([QA | {"prompt": ""}], system="Default.", as_chat=as_chat)


@pytest.mark.parametrize(("row", "kind"), [(QA, "completions"), (QA, "prompts"), ({"text": "A page."}, "text")])
def test_the_group_is_read_in_any_layout_once_it_is_assigned(read, row, kind):
    rows = [{**row, "group": value} for value in (7, 7.0, "7", None)]
    assert [example.group for example in read(rows, kind, {"group": "group"})] == ["7", "7", "7", None]
    assert read(rows, kind)[0].group is None


def test_the_column_of_the_group_may_play_another_role(read):
    (example,) = read([QA], columns={"group": "prompt"})
    assert example.group == example.prompt == "Why?"


def test_two_keys_that_could_hold_an_items_answer_are_refused_with_both_choices(read):
    items = [{"text": "2 and 2 make 4.", "answer": "4", "score": 1}, {"text": "It is 5.", "answer": "5", "score": 0}]
    rows = [{"prompt": "Sum?", "generations": items}]
    found = [best_first(*read(rows, "pairs", **settings))[0] for settings in offers(read, rows, "pairs")]
    assert found == ["4", "2 and 2 make 4."]


def test_feedback_on_a_turn_stops_the_run_where_the_chat_is_saved_as_text(read):
    with pytest.raises(Refusal, match="looks like feedback"):
        read([{"messages": json.dumps([ASKED, assistant("So.", feedback="thumbs_down")])}])
    table = json.dumps([{"team": "Oslo", "score": 2, "year": 2020}])
    assert [example.answers for example in read([{"prompt": "Results?", "completion": table}])] == [[table]]


def test_listed_chats_go_on_from_the_prompt(read):
    answers = [{"messages": [user("My name?"), assistant(name)], "score": n} for n, name in enumerate(["Al", "Bo"])]
    (example,) = read([{"prompt": [user("I am Bo."), assistant("Hi.")], "answers": answers}], "pairs")
    assert said(example.prompt) == "I am Bo.|Hi.|My name?" and best_first(example) == ["Bo", "Al"]


@pytest.mark.parametrize(("early", "late"), [(0, -1), (-1, 0)])
def test_a_third_step_of_a_scale_stops_the_run_wherever_it_comes(read, early, late):
    rows = [QA | {"feedback": value} for value in [1, early] * 20 + [late]]
    (settings,) = offers(read, rows, "labels")
    assert [example.scores for example in read(rows, "labels", **settings)[-2:]] == [(early,), (late,)]


@pytest.mark.parametrize("unusable", [{"answer": "", "rank": 1}, {"answer": "B", "rank": None}])
def test_a_ranking_with_one_usable_answer_is_compared_with_no_other(read, unusable):
    (example,) = read([{"prompt": "Why?", "answers": [{"answer": "A", "rank": 2}, unusable]}], "pairs")
    assert judged_prompt_id(example) is None


def test_counted_thumbs_down_outweigh_a_thumb_up(read):
    votes = [(1, 0), (0, 1), (1, 5), (0, 2), (1, 1), (0, 0)]
    rows = [QA | {"thumbs_up": up, "thumbs_down": down} for up, down in votes]
    assert [example.label for example in read(rows, "labels")] == [True, False, False, False, None, None]


def test_rounds_of_unequal_length_are_malformed(read):
    row = {"prompt": '["q1", "q2"]', "response_a": '["a1", "a2"]', "response_b": '["b1"]', "winner": "a"}
    with pytest.raises(Refusal, match="differ in length"):
        read([row], "pairs")
