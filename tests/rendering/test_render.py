"""Chat templates are rendered the same way every day."""

from datetime import datetime

from tests.data.tiny import (
    CHATML,
    assistant,
    jsonl,
    load,
    texts,
    tokenizer,
    trl_template,
    user,
)


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(tmp_path, monkeypatch):
    tok = tokenizer("{{ strftime_now('%d %b %Y') }}" + CHATML)
    path, fingerprints = jsonl(tmp_path / "data.jsonl", [{"question": "q", "answer": "a"}]), set()
    for day in (1, 2):
        clock = type("Clock", (), {"now": staticmethod(lambda day=day: datetime(2030, 1, day))})
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        data = load(path, "completions", tok, cache_dir=tmp_path / str(day))
        fingerprints.add(data.fingerprint)
        assert tok.decode(next(data.rows()).prompt.ids).startswith("26 Jul 2024<|im_start|>")
    assert len(fingerprints) == 1


def test_the_fixed_date_changes_nothing_else_in_a_real_template(tmp_path):
    tok, chat = tokenizer(trl_template("llama3_2"), "<s> $A", ("<|eot_id|>",)), [user("q"), assistant("a")]
    (parts,) = texts(jsonl(tmp_path / "data.jsonl", [{"messages": chat}]), tok=tok)
    assert "".join(parts) == tok.apply_chat_template(chat, tokenize=False, date_string="26 Jul 2024")
