"""Text is read as Unicode or in the encoding that is named. Anything else is refused with its line."""

import json

import pytest
import yaml

from runner.config.schema import RunConfig
from runner.config.sections.data import DataConfig, RetainConfig, SourceConfig
from runner.config.storage import load_config, to_yaml
from runner.core.decoding import read_small_text
from runner.core.errors import ReadError, Refusal
from runner.data.retain import user_prompts
from runner.specs.from_config import retain_spec
from tests.data.tiny import load, saved, texts, tokenizer

A_MEBIBYTE_OF_BLANKS = (" " * 1023 + "\n") * 1025


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["café", "5 € – ½ ±3° 😀", "the \x1b[31mred\x1b[0m sea\x07", "a\x1b$B b \x08\x7f é"])
def test_unicode_is_read_without_a_setting(tmp_path, encoding, text):
    path = saved(tmp_path / "data.txt", f"{text}\n", encoding)
    assert texts(path) == [("", f"{text}</s>")]
    assert not [note for note in load(path, "completions").notes if note.startswith("Warning")]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "Un café"), ("cp1250", "Gdzie leży Kraków?"), ("cp1251", "Кто это?"), ("gbk", "你是谁")],
)
def test_a_code_page_is_refused_until_it_is_named(tmp_path, encoding, text, streaming):
    path = saved(tmp_path / "data.csv", f"prompt,completion\nq,a\n{text},b\n", encoding)
    with pytest.raises(Refusal, match=r"data\.csv, line 3: .*data\.encoding"):
        texts(path, streaming=streaming)
    assert texts(path, encoding=encoding, streaming=streaming) == [("q", "a</s>"), (text, "b</s>")]


ROWS = [{"text": "Près"}, {"text": "one\ntwo DAMAGE"}]


@pytest.mark.parametrize(
    ("name", "content", "settings", "line"),
    [
        ("a.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS), {}, 2),
        ("a.json", json.dumps(ROWS, ensure_ascii=False, indent=1), {}, 6),
        ("a.csv", 'text\nPrès\n"one\ntwo DAMAGE"\n', {}, 4),
        ("a.txt", "Près\n\none\ntwo DAMAGE\n", {"text_unit": "file"}, 4),
        ("late.txt", f"first\n{A_MEBIBYTE_OF_BLANKS}DAMAGE\n", {}, 1027),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xe9"), ("utf-16-le", b"\x3d\xd8")])
def test_damage_is_refused_with_its_own_line(tmp_path, name, content, settings, line, encoding, damage):
    (path := tmp_path / name).write_bytes(
        f"\ufeff{content}".encode(encoding).replace("DAMAGE".encode(encoding), damage)
    )
    with pytest.raises(Refusal, match=rf"line {line}: the byte .*data\.encoding"):
        load(path, "completions", **settings)


def test_utf16_that_is_cut_short_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "data.txt").write_bytes("one\ntwo\nthree".encode("utf-16")[:-1])
    with pytest.raises(Refusal, match="line 3: the byte"):
        load(path, "completions")


def test_half_a_character_that_looks_like_a_backslash_is_not_blamed_on_json(tmp_path):
    path = saved(tmp_path / "data.json", '[\n{"text": "a"},\n{"text": "表示"}\n]', "shift_jis")
    with pytest.raises(Refusal, match=r"line 3: .*data\.encoding"):
        load(path, "completions")
    assert texts(path, encoding="shift_jis")[1] == ("", "表示</s>")


@pytest.mark.parametrize("start", ["first", "the \x1b[0m colour of the sea"])
def test_utf8_may_start_after_a_mebibyte_of_ascii(tmp_path, start):
    path = saved(tmp_path / "data.txt", f"{start}\n{A_MEBIBYTE_OF_BLANKS}café\n")
    assert texts(path) == [("", f"{start}</s>"), ("", "café</s>")]


@pytest.fixture
def mixed(tmp_path):
    """A Windows-1252 file and a UTF-8 one, in a folder of their own."""
    (folder := tmp_path / "set").mkdir()
    return saved(folder / "a.txt", "Un café\n", "cp1252"), saved(folder / "b.txt", "Hello\nPrès d'ici\n")


BOTH = [("", "Un café</s>"), ("", "Hello</s>"), ("", "Près d'ici</s>")]


def test_an_encoding_named_for_one_file_does_not_garble_another(mixed):
    western, unicode = mixed
    with pytest.raises(Refusal, match=r"b\.txt, line 2: the file is valid Unicode"):
        load(western.parent, "completions", encoding="cp1252")
    assert texts(western, encoding="cp1252", eval_path=str(unicode), eval_encoding="utf-8") == BOTH
    assert (
        texts(western, mix=[SourceConfig(path=str(western), encoding="cp1252"), SourceConfig(path=str(unicode))])
        == BOTH
    )


def test_the_retain_file_has_an_encoding_of_its_own(tmp_path):
    questions = {f"Вопрос {number}" for number in range(8)}
    content = "prompt\n" + "\n".join(sorted(questions))
    cyrillic, unicode = saved(tmp_path / "a.csv", content, "cp1251"), saved(tmp_path / "b.csv", content)

    def read(path, encoding=None):
        retain = RetainConfig(path=str(path), encoding=encoding)
        spec = retain_spec(RunConfig(data=DataConfig(encoding="cp1252"), retain=retain))
        purposes = ("measuring", "training")
        return {prompt.text for each in purposes for prompt in user_prompts(spec, tokenizer(), each)}

    with pytest.raises(Refusal, match=r"line 2: .*retain\.encoding=cp1252"):
        read(cyrillic)
    assert read(cyrillic, "cp1251") == read(unicode) == questions


def test_a_stored_run_reads_its_files_as_it_did_and_a_new_run_does_not_get_its_tokens(tmp_path, mixed):
    stored = yaml.safe_load(to_yaml(RunConfig()))
    del stored["compat"]
    compat = load_config(saved(tmp_path / "config.yaml", yaml.safe_dump(stored))).compat
    folder = mixed[0].parent
    assert texts(folder, guess_encoding=compat.guess_encoding) == BOTH
    with pytest.raises(Refusal, match=r"a\.txt, line 1"):
        load(folder, "completions")
    # The first rows are checked even when tokens are cached, so this damage lies below them.
    late = saved(tmp_path / "late.txt", "".join(f"row {number}\n" for number in range(40)) + "Un café\n", "cp1252")
    assert texts(late, guess_encoding=True)[-1] == BOTH[0]
    with pytest.raises(Refusal, match="line 41"):
        load(late, "completions")


def test_a_template_is_read_as_unicode(tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read_small_text(saved(tmp_path / "a.jinja", "{{ x }}\r\nÉté", encoding)) == "{{ x }}\nÉté"
    with pytest.raises(ReadError, match="Save the file as UTF-8") as error:
        read_small_text(saved(tmp_path / "a.jinja", "{{ x }}\r\nÉté", "cp1252"))
    assert error.value.line == 2


def test_the_refusal_of_an_evaluation_file_offers_its_own_key(mixed):
    western, unicode = mixed
    with pytest.raises(Refusal, match=r"a\.txt, line 1: .* data\.eval_encoding=cp1252"):
        load(unicode, "completions", eval_path=str(western))
    assert sorted(texts(unicode, eval_path=str(western), eval_encoding="cp1252")) == sorted(BOTH)


def test_damage_that_stops_the_reading_offers_the_files_own_key_too(tmp_path, mixed):
    western = saved(tmp_path / "eval.csv", "text,année\none,1\n", "cp1252")
    with pytest.raises(Refusal, match=r"eval\.csv, line 1: .* data\.eval_encoding=cp1252"):
        load(mixed[1], "completions", eval_path=str(western))
