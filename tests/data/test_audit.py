import json
import random
import re
from pathlib import Path

import pytest

from runner.config.sections.data import SourceConfig
from runner.core.errors import Refusal
from runner.data.audit import duplicates, edits
from runner.data.audit.evidence import EvidenceTable, RowsInMemory
from runner.data.audit.findings import run_audit
from runner.data.layouts.examples import Example
from runner.data.show import show
from runner.specs.from_config import data_spec
from runner.specs.rendering import TokenizerSpec
from tests.data.tiny import assistant, config, jsonl, load, text_pairs, tokenizer, user

WORDS = ["".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=6)) for seed in range(400)]
TASKS = {
    "rename a board": "Click the title of the board and type.",
    "archive old notes": "Select the notes and choose the archive.",
    "print a report": "Open the report and use the printer icon.",
}
APPS = ["Lumen", "Harbor", "Quill", "Orbit"]


def sentence(rng, length):
    return " ".join(rng.choices(WORDS, k=length))


def pair(prompt, chosen, rejected):
    return Example("pairs", prompt, [chosen, rejected], 0)


def labelled(prompt, answer, label):
    return Example("labels", prompt, [answer], 0, label=label)


def scored(prompt, role="score", **scores):
    return Example("scored", prompt, list(scores), 0, scores=tuple(scores.values()), score_role=role)


def plain(prompt, answer, **more):
    return Example("completions", prompt, [answer], 0, **more)


def random_pairs(count, seed=0):
    rng = random.Random(seed)
    return [pair(sentence(rng, 14), sentence(rng, 16), sentence(rng, 16)) for _ in range(count)]


def audit(*sources):
    heads = [RowsInMemory(((0, line), example) for line, example in enumerate(source)) for source in sources]
    return run_audit(EvidenceTable(heads, [head.places for head in heads]))


def found(result, finding):
    return [tuple(entry) for entry in result.found[finding].tolist()]


def cases(result, finding):
    rows = {}
    for case, row in found(result, finding):
        rows.setdefault(case, []).append(row)
    return list(rows.values())


def with_word(change):
    def edit(text, rng):
        words = text.split()
        index = rng.randrange(len(words))
        words[index] = change(words[index])
        return " ".join(words)

    return edit


PLANTINGS = {
    "case and stop": lambda text, rng: text.upper() + "?",
    "trailing space": lambda text, rng: text + " \n",
    "swapped letters": with_word(lambda word: word[1] + word[0] + word[2:] + "s" * (word[0] == word[1])),
    "missing letter": with_word(lambda word: word[:2] + word[3:]),
    "stray space": with_word(lambda word: f"{word[:3]} {word[3:]}"),
    "added word": with_word(lambda word: f"really {word}"),
    "replaced word": with_word(lambda word: "something"),
}


@pytest.mark.parametrize("side", [0, 1, 2])
@pytest.mark.parametrize("planting", PLANTINGS)
def test_planted_near_duplicates_are_found_with_their_originals(planting, side):
    rng = random.Random(1)
    rows = random_pairs(40)
    for original in rows[:20]:
        texts = [original.prompt, *original.answers]
        texts[side] = PLANTINGS[planting](texts[side], rng)
        rows.append(pair(*texts))
    result = audit(rows)
    assert found(result, "near_duplicate") == [(index, 40 + index) for index in range(20)]
    assert found(result, "duplicate") == []


def test_a_copy_of_a_near_duplicate_counts_once():
    result = audit([plain("Why is ice cold?", "It is."), *[plain("why is ice cold", "It is.")] * 2])
    assert (found(result, "near_duplicate"), found(result, "duplicate")) == ([(0, 1)], [(1, 2)])


@pytest.mark.parametrize("spell", [str, str.lower])
def test_the_same_question_about_another_product_is_no_duplicate(spell):
    rows = [plain(spell(f"How can I {task} in Zeta {app}?"), answer) for task, answer in TASKS.items() for app in APPS]
    rows.append(plain(spell("How do I rename a board in Zeta Quill?"), TASKS["rename a board"]))
    assert found(audit(rows), "near_duplicate") == [(2, 12)]


def test_a_typo_between_two_products_does_not_join_them():
    rows = [plain(f"How can I print a report in Zeta {app}?", TASKS["print a report"]) for app in ("Lane", "Line")]
    assert len(found(audit(rows), "near_duplicate")) == 1  # one letter apart, with the same answer
    rows = [plain(f"How can I print it in Zeta {app}?", TASKS["print a report"]) for app in ("Bolt", "Coat", "Boat")]
    assert len(found(audit(rows), "near_duplicate")) == 1


LONG = "The committee met on a rainy morning to discuss the budget for the new library and its reading rooms"


@pytest.mark.parametrize(
    "rows",
    [
        [plain("Name a colour of the sky.", "It is blue."), plain("Name a colour of the sky.", "It is grey.")],
        [plain(f"{LONG} for 3 hours.", LONG), plain(f"{LONG} for 4 hours.", LONG)],
        [plain(f"{LONG}. What is 6 + 2?", LONG), plain(f"{LONG}. What is 6 * 2?", LONG)],
        [plain(f"{LONG}. Was it approved?", LONG), plain(f"{LONG}. Was it not approved?", LONG)],
        [plain(f"{LONG} in Oslo.", LONG), plain(f"{LONG} in Lima.", LONG)],
        [plain(f"{LONG}. Who paid for lunch?", "Unknown"), plain(f"{LONG}. Where is the station?", "Unknown")],
        [plain("Is an apple a fruit?", "Yes"), plain("Is an orange a fruit?", "Yes")],
        [plain(LONG, f"{LONG}, so pick A"), plain(LONG, f"{LONG}, so pick B")],
        [plain(LONG, "Sure.", template_arguments={"tools": [name]}) for name in "ab"],
        [labelled("How do I turn on the alarm?", LONG, True), labelled("How do I turn down the alarm?", LONG, False)],
        [plain(LONG, ""), plain(LONG, "")],
    ],
)
def test_rows_that_differ_in_meaning_are_neither_duplicates_nor_contradictions(rows):
    result = audit(rows)
    assert [finding for finding in result.found if finding != "longer_is_better" and result.count(finding)] == []


def test_documents_may_differ_in_a_sentence_and_a_date():
    rng = random.Random(0)
    texts = [sentence(rng, 200) for _ in range(5)]
    texts += [f"Printed 2031. {texts[1]} {sentence(rng, 10)}", texts[2][:700] + sentence(rng, 100)]
    assert found(audit([Example("text", "", [text], 0) for text in texts]), "near_duplicate") == [(1, 5)]


def test_prompts_with_another_reference_answer_are_no_duplicates():
    cells = [{"id": 1, "answer": "7"}, {"id": 2, "answer": "8"}, {"id": 3, "answer": "7"}]
    rows = [Example("prompts", "Pick a number.", [], 0, extras=json.dumps(cell).encode()) for cell in cells]
    assert found(audit(rows), "duplicate") == [(0, 2)]


def test_contradictory_labels_are_counted_by_answer_and_are_no_duplicates():
    rows = [
        labelled("Where is the nearest exit?", "Behind the red door.", False),
        labelled("Where is the nearest exit?", "Behind the red door.", True),
        labelled("Where is the nearest exit?", "Behind the red door.", True),
        labelled("Where is the nearest exit?", "There is none.", False),
        labelled("When does the bakery open?", "At six in the morning.", True),
        labelled("when does the bakrey open", "At six in the morning.", False),
    ]
    result = audit(rows)
    assert cases(result, "contradictory_labels") == [[0, 1, 2], [4, 5]]
    assert (found(result, "duplicate"), found(result, "near_duplicate")) == ([(1, 2)], [])


@pytest.mark.parametrize(("first", "second"), [("Red.", "Blue."), ("Hello.", "hello"), (LONG, f"{LONG} today")])
@pytest.mark.parametrize("prompt", ["Say something nice to me.", "Say somthing nice to me"])
def test_swapped_sides_are_a_reversed_pair_however_alike_they_are(first, second, prompt):
    first, second = (f"Here you are: {answer}" for answer in (first, second))
    result = audit([pair("Say something nice to me.", first, second), pair(prompt, second, first)])
    assert cases(result, "reversed_pair") == [[0, 1]]
    assert result.count("duplicate") + result.count("near_duplicate") == 0


def test_rankings_contradict_by_order_and_scores_by_value_within_a_source():
    ranks = [scored("p", "rank", a=-1, b=-2, c=-3), scored("p", "rank", b=-1, c=-2), scored("p", "rank", c=-1, a=-2)]
    result = audit(ranks)
    assert (cases(result, "reversed_pair"), result.count("contradictory_scores")) == ([[0, 2]], 0)

    result = audit([scored("p", a=5, b=1), scored("p", b=1, a=5), scored("p", b=4)], [scored("p", a=90)])
    assert (found(result, "duplicate"), cases(result, "contradictory_scores")) == ([(0, 1)], [[0, 1, 2]])


def test_length_is_compared_in_every_untied_pair_without_the_copies():
    rows = [scored("list", aaa=3, b=2, cc=2, dddd=1), labelled("p", "long", True), labelled("p", "x", False)]
    result = audit(rows + [pair("q", "x", "long")] * 9)
    (bias,) = result.length_biases
    assert (bias.pairs, bias.longer, bias.shorter) == (7, 3, 4)
    assert result.found["longer_is_better"][:, 1].tolist() == [0, 1]


def test_length_of_lone_labels_is_compared_across_prompts():
    lengths = [(2, True), (5, True), (1, False), (2, False), (3, False)]
    (bias,) = audit([labelled(f"q{n}", "x" * size, label) for n, (size, label) in enumerate(lengths)]).length_biases
    assert (bias.is_paired, bias.pairs, bias.longer, bias.shorter) == (False, 6, 4, 1)


@pytest.mark.parametrize("layout", ["pairs", "thumbs", "lone", "ratings"])
def test_giveaways_are_named_whole_and_once(layout):
    rng = random.Random(0)
    stock = ["Thank you for your patience!", "We hope you enjoy it.", "", ""]
    rows = []
    for base in random_pairs(200):
        good = f"{base.answers[0]}. {rng.choice(stock)}"
        bad = rng.choice(["Unfortunately ", "", ""]) + base.answers[1] + "."
        other = base.prompt if layout == "thumbs" else sentence(rng, 14)
        if layout == "pairs":
            rows.append(pair(base.prompt, good, bad))
        elif layout == "ratings":
            rows += [scored(base.prompt, **{good: rng.choice([4, 5])}), scored(other, **{bad: rng.choice([1, 2])})]
        else:
            rows += [labelled(base.prompt, good, True), labelled(other, bad, False)]
    phrases = {phrase.text: phrase.is_good for phrase in audit(rows).phrases}
    assert phrases == {stock[0]: True, stock[1]: True, "Unfortunately": False}


@pytest.mark.parametrize("seed", range(5))
def test_random_labels_have_no_giveaway_even_with_many_copies(seed):
    rng = random.Random(seed)
    rows = [labelled(sentence(rng, 8), sentence(rng, 20), rng.random() < 0.9) for _ in range(300)]
    rows += random_pairs(150, seed)
    copied = pair("One question that was logged often", "a most peculiar turn of phrase", "plain")
    one_prompt = [pair("Another question", f"yet more odd words {n}", f"{n}") for n in range(50)]
    assert audit(rows + [copied] * 200 + one_prompt).phrases == []


def test_rows_of_one_template_are_not_all_compared_with_each_other(monkeypatch):
    comparisons = []

    def counting(first, second):
        comparisons.append(first)
        return edits.row_replacements(first, second)

    monkeypatch.setattr(duplicates, "row_replacements", counting)
    rows = [plain(f"How can I print a {word} here?", TASKS["print a report"]) for word in WORDS]
    result = audit(rows + rows[:1] * 3000)
    assert (result.count("duplicate"), result.count("near_duplicate")) == (3000, 0)
    assert 0 < len(comparisons) < len(rows) ** 2 / 4


# Through files.


def thumb(prompt, answer, label):
    return {"messages": [user(prompt), assistant(answer)], "label": label}


def sides(data):
    return {row.origins[0].place[1]: row.is_held for row in data.located_rows()}


@pytest.mark.parametrize("kind", ["pairs", "labels", "completions", "prompts"])
def test_dedupe_removes_later_copies_and_moves_no_row(tmp_path, kind):
    records = text_pairs(30)
    records += records[:10] + [{**row, "prompt": row["prompt"].lower()} for row in records[10:15]]
    path = jsonl(tmp_path / "data.jsonl", records)
    whole = sides(load(path, kind, eval_fraction=0.3))
    for policy, kept in [("exact", [*range(1, 31), *range(41, 46)]), ("near", range(1, 31))]:
        data = load(path, kind, eval_fraction=0.3, dedupe=policy)
        assert sides(data) == {line: whole[line] for line in kept}
        assert any(note.startswith(f"data.dedupe={policy} removed 10 duplicates") for note in data.notes)
    assert len(whole) == 45 and any(whole.values())


def test_dedupe_keeps_both_sides_of_a_contradiction_and_says_so(tmp_path):
    path = jsonl(tmp_path / "data.jsonl", [thumb("Hi", "Hello", label) for label in (True, True, True, False)])
    data = load(path, "labels", dedupe="exact")
    assert [group.completions[0].label for group in data.rows()] == [True, False]
    assert "removed 2 duplicates. It left 1 contradiction unresolved" in "\n".join(data.notes)


def test_dedupe_keeps_the_spelling_that_pairs_up(tmp_path):
    records = [thumb("what now", "Rest.", True), thumb("What now?", "Rest.", True), thumb("What now?", "Run.", False)]
    data = load(jsonl(tmp_path / "data.jsonl", records), "pairs", dedupe="near")
    assert [[origin.place[1] for origin in row.origins] for row in data.located_rows()] == [[2, 3]]


def test_a_source_that_dedupe_empties_is_refused_with_the_cause(tmp_path):
    mix = [SourceConfig(path=str(jsonl(tmp_path / name, text_pairs(3)))) for name in ("a.jsonl", "b.jsonl")]
    with pytest.raises(Refusal, match=r"(?s)left of .*b\.jsonl.*Removed 3 rows by data\.dedupe"):
        load(tmp_path / "unused", "pairs", mix=mix, dedupe="exact")


@pytest.fixture
def report(tmp_path, capsys):
    tokenizer().save_pretrained(tmp_path / "model")

    def run(path, kind, **data):
        show(data_spec(config(path, kind, **data)), TokenizerSpec(model_path=str(tmp_path / "model")), as_json=False)
        text = capsys.readouterr().out
        findings = Path(re.search("Every finding, with its line, is in (.*)", text)[1]).read_text()
        return text, [json.loads(line) for line in findings.splitlines()]

    return run


@pytest.mark.parametrize("streaming", [False, True])
def test_the_report_names_the_first_lines_and_a_file_has_them_all(tmp_path, report, streaming):
    records = [{**row, "chosen": row["chosen"] + " \x1b[31m wow"} for row in text_pairs(40)]
    records += [*records[:20], {**records[30], "chosen": records[30]["rejected"], "rejected": records[30]["chosen"]}]
    text, findings = report(jsonl(tmp_path / "data.jsonl", records), "pairs", streaming=streaming)

    scope = "the stream's first 61 rows" if streaming else "61 rows"
    assert f"Audit of {scope}: 20 duplicates, 1 reversed pair; the better answer is longer in 98% of pairs;" in text
    assert "line 41 repeats line 1; line 42 repeats line 2;" in text and "and 15 more" in text
    assert "lines 31, 61" in text
    assert '"\\x1b[31m wow" marks a good answer' in text and "\x1b" not in text
    repeats = [(entry["line"], entry["of"]["line"]) for entry in findings if entry["finding"] == "duplicate"]
    assert repeats == [(40 + line, line) for line in range(1, 21)]
    assert [entry["line"] for entry in findings if "wow" in entry.get("phrase", "")] == list(range(1, 62))


def test_a_mix_is_audited_across_its_files(tmp_path, report):
    first = jsonl(tmp_path / "a.jsonl", text_pairs(3))
    second = jsonl(tmp_path / "b.jsonl", text_pairs(5)[:1:-1])
    mix = [SourceConfig(path=str(first)), SourceConfig(path=str(second))]
    text, _ = report(tmp_path / "unused", "pairs", mix=mix, dedupe="exact")
    assert re.search(r"b\.jsonl line 3 repeats \S*a\.jsonl line 3", text)
    assert "Kept 5 rows for training" in text
