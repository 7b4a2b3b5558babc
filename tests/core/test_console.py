import logging

import pytest

from runner.core.console import logging_to
from runner.core.redaction import without_credentials
from tests.support.commands import command

URL = "https://ann:s3cr@t@example.org/rows.jsonl?X-Signature=s3cr3t&a=b"


@pytest.mark.parametrize("text", ["{}", "Read {}, line 3.", "url='{}'", "path: {}\nnext: why?"])
def test_a_url_loses_its_login_and_query_and_nothing_else(text):
    assert without_credentials(text.format(URL)) == text.format("https://example.org/rows.jsonl")


def test_no_credential_reaches_the_log_or_the_terminal(tmp_path, capsys):
    with logging_to(tmp_path / "train.log"):
        logging.getLogger("runner.any").warning("Reading %s", URL)
        logging.getLogger("datasets").error("It failed", exc_info=OSError(URL))
    texts = [(tmp_path / "train.log").read_text(), capsys.readouterr().out]
    texts.append(command(capsys, f"train.seed='{URL}'")[2])
    for text in texts:
        assert "example.org/rows.jsonl" in text and "s3cr" not in text
