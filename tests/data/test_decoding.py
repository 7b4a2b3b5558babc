"""Text is read in its encoding, or the user is warned."""

import pytest

from runner.core.errors import Refusal
from tests.data.tiny import (
    load,
    saved,
    texts,
)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("text", ["café", "5 € – ½ £ ±3° © ®™", "“Été” à Noël…", "Größe: 5 m²"])
def test_a_short_file_is_not_taken_for_another_encoding(tmp_path, encoding, text):
    for padding in ("", "."):
        path = saved(tmp_path / "data.txt", f"{text}{padding}\n", encoding)
        assert texts(path) == [("", f"{text}{padding}</s>")]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("encoding", "text", "garbled"),
    [("cp1250", "Gdzie leży Kraków?", "le¿y"), ("cp1251", "Кто это?", "Êòî"), ("cp1254", "Onun başkenti", "baþkenti")],
)
def test_another_code_page_gets_a_warning_with_its_words(tmp_path, encoding, text, garbled, streaming):
    path = saved(tmp_path / "data.csv", f"prompt,completion\n{text},a\n", encoding)
    for _ in ("read", "cached"):
        (warning,) = warnings(path, streaming=streaming)
        assert garbled in warning and "data.encoding" in warning and "data.csv" in warning
    assert warnings(path, encoding=encoding, streaming=streaming) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unicode_gets_no_warning(tmp_path, encoding):
    assert warnings(saved(tmp_path / "data.csv", "prompt,completion\nGröße?,5 m²\n", encoding)) == []


def test_utf8_with_a_damaged_byte_is_not_misread_in_silence(tmp_path):
    (path := tmp_path / "data.txt").write_bytes("Un café\n".encode() * 9 + b"caf\xe9 noir\n")
    (warning,) = warnings(path)
    assert "cafÃ©" in warning and "data.encoding=utf-8" in warning
    with pytest.raises(Refusal, match="line 10: the byte 0xe9"):
        load(path, "completions", encoding="utf-8")


def test_utf8_may_start_after_a_mebibyte_of_ascii(tmp_path):
    path = saved(tmp_path / "data.txt", "first\n" + (" " * 1023 + "\n") * 1025 + "café\n")
    assert texts(path) == [("", "first</s>"), ("", "café</s>")]


def test_utf8_after_ascii_with_a_control_byte_is_not_misread_in_silence(tmp_path):
    path = saved(tmp_path / "data.txt", "the \x1b[0m colour of the sea\n" + (" " * 1023 + "\n") * 1025 + "café\n")
    assert texts(path)[1] == ("", "café</s>") or "set data.encoding=utf-8" in warnings(path)[0]
    assert texts(path, encoding="utf-8")[1] == ("", "café</s>")


def warnings(path, **settings):
    return [note for note in load(path, "completions", **settings).notes if note.startswith("Warning")]
