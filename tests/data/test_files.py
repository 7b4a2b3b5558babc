"""Which files a path names, their compression and their digests."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import fsspec
import pytest
import xxhash

from runner.core.errors import Refusal
from runner.data.readers.finding import find_files
from tests.data.tiny import (
    jsonl,
    load,
    rows,
    saved,
    text_pairs,
)


def test_a_corpus_has_no_splits_for_two_words_in_its_titles(tmp_path):
    (folder := tmp_path / "books").mkdir()
    for title in ("night-train", "the-test", "emma", "ulysses", "walden"):
        saved(folder / f"{title}.txt", title)
    assert len(rows(folder, "completions")) == 5


def test_zstandard(tmp_path):
    plain, packed = jsonl(tmp_path / "data.jsonl", text_pairs(50)), tmp_path / "data.jsonl.zst"
    with fsspec.open(str(packed), "wb", compression="zstd") as file:
        file.write(plain.read_bytes())
    assert rows(packed, "pairs") == rows(plain, "pairs")
    for damaged in (packed.read_bytes()[:-9], b"not compressed"):
        packed.write_bytes(damaged)
        with pytest.raises(Refusal, match="cannot be read"):
            load(packed, "pairs")


def test_the_digests_that_run_folders_store(tmp_path):
    content, mib = bytes(range(251)) * 13_000, 2**20
    (path := tmp_path / "data.txt").write_bytes(content)
    (file,), _ = find_files(str(path), None)
    assert file.identity(quick=False) == xxhash.xxh3_128_hexdigest(b"text" + content)
    assert file.identity(quick=True) == xxhash.xxh3_128_hexdigest(b"text3263000" + content[:mib] + content[-mib:])


class Guarded(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        # The first request tells whether the file is there.
        super().do_GET() if self.server.requests <= self.server.allowed else self.send_error(403)

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("name", "allowed"),
    [("good.jsonl", 99), ("bad.jsonl", 99), ("absent.jsonl", 99), ("odd.doc", 99), ("good.jsonl", 1)],
)
def test_no_note_or_refusal_shows_a_urls_credentials(tmp_path, name, allowed):
    for file, text in (("good.jsonl", '{"text": "a"}\n{"text": ""}\n'), ("bad.jsonl", "{"), ("odd.doc", "a")):
        (tmp_path / file).write_text(text)
    with HTTPServer(("127.0.0.1", 0), partial(Guarded, directory=tmp_path)) as server:
        server.requests, server.allowed = 0, allowed
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://ada:hunter2@127.0.0.1:{server.server_port}/{name}?signature=sesame"
        try:
            told = "\n".join(load(url, "completions", cache_dir=tmp_path).notes)
        except Refusal as refusal:
            told = str(refusal)
        finally:
            server.shutdown()
    assert f"127.0.0.1:{server.server_port}/{name}" in told and "hunter2" not in told and "sesame" not in told


def test_a_query_does_not_make_a_missing_file_a_glob(tmp_path):
    with HTTPServer(("127.0.0.1", 0), partial(Guarded, directory=tmp_path)) as server:
        server.requests, server.allowed = 0, 99
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with pytest.raises(Refusal, match="does not exist or cannot be reached"):
                find_files(f"http://127.0.0.1:{server.server_port}/absent.jsonl?download=true", None)
        finally:
            server.shutdown()


def test_a_folder_of_pictures_alone_is_told_which_file_it_lacks(tmp_path):
    (tmp_path / "cat.JPG").write_bytes(b"")
    with pytest.raises(Refusal, match=r"Add a metadata\.csv .* file_name, question and answer"):
        find_files(str(tmp_path), None)
