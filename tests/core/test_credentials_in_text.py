import logging

import pytest

from runner.core.console import logging_to, printable
from runner.core.redaction import without_credentials
from runner.core.urls import with_escaped_login

PASSWORDS = [
    "hush",
    "hu/sh",
    "hu@sh",
    "hu?sh",
    "hu#sh",
    "12/hush",
    "h@u/s?h#h",
    "/hush",
    "hu:sh",
    "hu'sh",
    "a/b@c/hush",
]
HOSTS = ["example.org", "127.0.0.1:8080", "localhost:80", "[::1]:80", "store:9000"]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("query", ["", "?sig=hush", "?next=https://a.org/b&who=me@a.org&sig=hush", "?hush"])
def test_any_password_is_hidden(host, query):
    for password in PASSWORDS:
        url = f"https://ann:{password}@{host}/rows.jsonl{query}"
        assert without_credentials(f"Read ('{url}'), line 3.") == f"Read ('https://{host}/rows.jsonl'), line 3."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://AKIA:hu/sh@bucket/rows.jsonl", "s3://bucket/rows.jsonl"),
        ("https://hush@example.org/a", "https://example.org/a"),
        ("https://ann:hush@example.org/a@main/b.jsonl", "https://example.org/a@main/b.jsonl"),
        ("zip://a.jsonl::https://ann:hush@example.org/b.zip?sig=hush", "zip://a.jsonl::https://example.org/b.zip"),
        ("['http://a:hush@a.org/1','http://b:hu/sh@b.org/2']", "['http://a.org/1','http://b.org/2']"),
        ("/work/https:/ann:hush@example.org/a?sig=hush", "/work/https://example.org/a"),
        ("az://box/rows.csv?sv=1&sig=hush", "az://box/rows.csv"),
        ("serve --api-key hush --port 80", "serve --api-key (hidden) --port 80"),
        ("args=[--hf-token=hush,--api-key,hush,--seed,1]", "args=[--hf-token=(hidden),--api-key,(hidden),--seed,1]"),
        ("['--api-key', 'hu sh']", "['--api-key', '(hidden)']"),
        (
            "plugins=[{path:a.B,api_key:hush}] +a.hub_token=hush",
            "plugins=[{path:a.B,api_key:(hidden)}] +a.hub_token=(hidden)",
        ),
        ('{"Authorization": "Bearer hush"}', '{"Authorization": "(hidden)"}'),
    ],
)
def test_only_the_credential_goes(text, expected):
    assert without_credentials(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://example.org/@ann/rows.jsonl",
        "https://example.org:8080/people/ann@example.org/rows.jsonl",
        "http://store:9000/data@v1.0/rows.jsonl",
        "hf://datasets/ann/rows@main/part-??.parquet",
        "https://example.org/rows.jsonl?download=true",
        "Did you mean https://example.org/docs#top? Write to ann@example.org.",
        "file:///data/a@b/rows-?.jsonl",
        "model.eos_token=</s> --max-num-batched-tokens 8 --tokenizer a --bos-token b api_key_env=KEY",
        "The next token: a password: none.",
    ],
)
def test_ordinary_text_stays(text):
    assert without_credentials(text) == text


def test_a_client_gets_a_password_that_it_can_read():
    assert with_escaped_login("http://ann:h@u/s#h@a.org/b?c=d/e") == "http://ann:h%40u%2Fs%23h@a.org/b?c=d/e"
    assert with_escaped_login("http://ann:h%2Fush@a.org/b@c") == "http://ann:h%2Fush@a.org/b@c"


def test_no_control_character_reaches_a_log(tmp_path):
    name = "a\x1b]0;b\x07\x9b\r\u202e\udcff.jsonl"
    with logging_to(tmp_path / "train.log"):
        logging.getLogger("runner.any").debug("Reading %s", name)
        logging.getLogger("datasets").error("It failed", exc_info=OSError(name))
    spelled = r"a\x1b]0;b\x07\x9b\r\u202e\udcff.jsonl"
    assert (tmp_path / "train.log").read_text().count(spelled) == 2
    assert printable("é\t中\n") == "é\t中\n"
