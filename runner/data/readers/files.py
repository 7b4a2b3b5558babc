"""Files on any fsspec file system: which a path names, and the rows of each."""

import glob
import hashlib
import lzma
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast
from urllib.parse import unquote

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem

from runner.config.sections.data import DEMO, DataConfig
from runner.core.decoding import as_text, encoding_of
from runner.core.errors import ReadError, Refusal, did_you_mean
from runner.core.redaction import without_credentials
from runner.core.urls import looks_like_hub_id
from runner.core.wording import counted
from runner.data.readers.arrow import read_arrow, read_parquet
from runner.data.readers.decoding import SAMPLE_BYTES, check_named_encoding
from runner.data.readers.delimited import read_table
from runner.data.readers.json_rows import read_json
from runner.data.readers.legacy_decoding import legacy_encoding_of
from runner.data.readers.text import read_text
from runner.data.records import Record, Tally

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

DEMO_FILE = Path(__file__).parents[1] / "demo.jsonl"
FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".xlsx": "sheet",
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
}
_SEEKING = ("parquet", "arrow", "sheet")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_NOT_DATA = re.compile(r"(readme|license)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|~\$.*", re.IGNORECASE)
_SPLITS = {"train", "test", "validation", "valid", "val", "dev", "eval"}
# What remote file systems call the mark that changes with a file's content.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "Content-MD5", "Digest")


def public(text: str, url: str = "") -> str:
    """Without the login and the query of any URL. A library's message may quote those of `url` out of their place."""
    for found in re.finditer(r"://([^/?]+@)|(\?.*=.*)", url):
        secret = found[1] or found[2]
        text = text.replace(secret, "").replace(unquote(secret), "")
    return without_credentials(text)


def _read_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """A web server's refusal is no OSError, and its traceback would show the whole URL."""
    client = sys.modules.get("aiohttp")
    return (OSError, ValueError, *others, *([client.ClientError] if client else []))


def _file_name(path: str) -> PurePosixPath:
    """In lower case, and without a URL's query."""
    return PurePosixPath(path.lower().partition("?")[0] if "://" in path else path.lower())


def format_of(path: str) -> str | None:
    name = _file_name(path)
    return FORMATS.get((name.with_suffix("") if name.suffix in _COMPRESSIONS else name).suffix)


@dataclass(frozen=True)
class File:
    """One data file, local or remote."""

    fs: Any
    path: str
    name: str  # for messages
    format: str
    sheet: str | None = None  # of a workbook

    @property
    def unit(self) -> str:
        return "row" if self.format in _SEEKING else "line"

    @contextmanager
    def _open(self, compression: str | None = None) -> Iterator[IO[bytes]]:
        # Where nothing seeks, one request serves, also on servers without range requests.
        is_sequential = "http" in self.fs.protocol and self.format not in _SEEKING
        try:
            with self.fs.open(self.path, "rb", 0 if is_sequential else None, compression=compression) as binary:
                yield binary
        except UnicodeError as error:
            raise Refusal(f"{self.name} cannot be decoded ({error}). Save it as UTF-8, or set data.encoding.") from None
        except _read_errors(EOFError, zlib.error, lzma.LZMAError, ZstdError) as error:
            raise Refusal(
                f"{self.name} cannot be read: {public(str(error), self.path)}. "
                "Check that it is complete, and is what its extension says."
            ) from None

    @contextmanager
    def _text(self, compression: str | None, encoding: str) -> Iterator[IO[str]]:
        with self._open(compression) as binary:
            yield as_text(binary, encoding)

    def identity(self, *, quick: bool) -> str:
        """A hash of the content. With `quick`, for streams, of its size and its two ends."""
        digest = xxhash.xxh3_128((self.format + (self.sheet or "")).encode())
        with self._open() as binary:
            info = self.fs.info(self.path)
            if version := next((info[key] for key in _VERSION_KEYS if info.get(key)), None):
                # Some servers make the mark from a file's time and size alone.
                return f"{self.format} {self.path} {info.get('size')} {version}{self.sheet or ''}"
            size = info.get("size") or 0
            if quick and size > 2 * SAMPLE_BYTES:
                digest.update(b"%d" % size + binary.read(SAMPLE_BYTES))
                if not isinstance(self.fs, LocalFileSystem):
                    return digest.hexdigest()
                binary.seek(size - SAMPLE_BYTES)
            return hashlib.file_digest(cast(BufferedIOBase, binary), lambda: digest).hexdigest()

    def records(self, data: DataConfig, known: Collection[str], tally: Tally, unneeded: int = 0) -> Iterator[Record]:
        """Each row after its line. `known` holds the column names by which a header is recognised.

        The first `unneeded` rows may come empty, where that is faster.
        """
        with self._open() as binary:
            is_gzip = binary.read(2) == b"\x1f\x8b"
        suffix = _file_name(self.path).suffix
        # Browsers unpack a .gz file and keep its name, so for gzip the content decides.
        compression = "gzip" if is_gzip else None if suffix == ".gz" else _COMPRESSIONS.get(suffix)
        with self._open(compression) as binary:
            sample = binary.read(SAMPLE_BYTES)
        if sample.startswith(b"version https://git-lfs"):
            raise ReadError(1, "this is a Git LFS pointer, not the data. Run `git lfs pull`")
        with self._open(compression) as binary:
            if self.format == "parquet":
                yield from read_parquet(binary)
            elif self.format == "arrow":
                yield from read_arrow(binary, sample)
            elif self.format == "sheet":
                from runner.data.readers.excel import read_sheet  # openpyxl is slow to import

                yield from read_sheet(binary, self.sheet, known, tally)
            else:
                encoding = _encoding(sample, data, tally)
                text, start = as_text(binary, encoding), sample.decode(encoding, errors="replace")
                if self.format == "json":
                    yield from read_json(text, start, known, partial(self._text, compression, encoding), unneeded)
                elif self.format == "table":
                    yield from read_table(text, start, known, tally)
                else:
                    tally.remark(f"Each {data.text_unit} of text is one row (data.text_unit).")
                    yield from read_text(text, data.text_unit)


def _encoding(sample: bytes, data: DataConfig, tally: Tally) -> str:
    if data.legacy_decoding:
        return data.encoding or legacy_encoding_of(sample, tally)
    if data.encoding:
        check_named_encoding(sample, data.encoding)
    return encoding_of(sample, data.encoding)


def is_hub_id(path: str) -> bool:
    looks_like_one = looks_like_hub_id(path) and not format_of(path)
    return looks_like_one and not Path(path).exists() and not Path(path).parent.is_dir()


def find_files(path: str, split: str | None, *, is_sliced: bool = False) -> tuple[list[File], list[str]]:
    """The data files of a file, folder, glob or URL, sorted by name, and notes on any that are left out.

    With a slice, files that name no split count as the split `train`, as they do in `datasets`.
    """
    try:
        files, notes = _find_files(path, split, is_sliced and split == "train")
    except Refusal as error:
        raise Refusal(public(str(error), path)) from None
    return [replace(file, name=public(file.name, path)) for file in files], [public(note, path) for note in notes]


def _find_files(path: str, split: str | None, is_default: bool) -> tuple[list[File], list[str]]:
    if path.startswith("builtin:") and path != DEMO:
        raise Refusal(f"There is no data set {path}. The built-in one is data.path={DEMO}.")
    try:
        fs, root = fsspec.core.url_to_fs(str(DEMO_FILE) if path == DEMO else path)
        if fs.isfile(root):
            split = None if is_default else split
            if split is not None and format_of(root) != "sheet":
                raise Refusal(f"{path} is one file, so it has no split {split}. Name the split's own file instead.")
            if not (kind := format_of(root)):
                raise Refusal(f"{path} has no known extension. Save or rename it as one of {', '.join(FORMATS)}.")
            return [File(fs, root, path, kind, split)], []
        is_folder = fs.isdir(root)
        # The ? of a web address starts its query, and is no wildcard.
        is_glob = glob.has_magic(root.partition("?")[0] if "http" in fs.protocol else root)
        found = fs.find(root) if is_folder else fs.glob(root) if is_glob else None
        if found and not is_folder:
            found = [inner for match in found for inner in fs.find(match)]
    except _read_errors(ImportError) as error:
        raise Refusal(f"{path} cannot be opened: {error}") from None
    if found is None:
        parent, local = Path(path).expanduser().parent, isinstance(fs, LocalFileSystem)
        hint = did_you_mean(Path(path).name, [p.name for p in parent.iterdir()]) if local and parent.is_dir() else ""
        where = f"does not exist (looked for {root})" if local else "does not exist or cannot be reached"
        raise Refusal(f"{path} {where}.{hint} Name a file, folder, glob, URL or hub id such as openai/gsm8k.")
    base = root if is_folder else re.split(r"[*?\[]", root)[0].rpartition("/")[0]
    names = {file.removeprefix(base).lstrip("/"): file for file in sorted(set(found))}
    is_unsplit = is_default and not any("/train/" in _words(name) for name in names)
    kept, notes = _choose(path, list(names), None if is_unsplit else split, is_folder)
    prefix = path.rstrip("/") if is_folder else re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    return [
        File(fs, names[name], f"{prefix}/{name}" if prefix else name, format_of(name) or "") for name in kept
    ], notes


def _words(name: str) -> str:
    return "/".join(["", *re.findall("[a-z0-9]+", name.lower()), ""])


def _choose(path: str, names: list[str], split: str | None, is_folder: bool) -> tuple[list[str], list[str]]:
    visible = [name for name in names if not re.search(r"(^|/)(\.|__MACOSX)", name)]
    visible = [name for name in visible if not _NOT_DATA.fullmatch(PurePosixPath(name).name)]
    kept = [name for name in visible if format_of(name)]
    # Beside other data files, a workbook is most often what they were saved from.
    kept = [name for name in kept if format_of(name) != "sheet"] or kept
    if not kept:
        raise Refusal(f"{path} holds no data file. The known extensions are {', '.join(FORMATS)}.")
    splits = {word for name in kept for word in _words(name).split("/")} & _SPLITS
    # Among the titles of many documents, "train" and "test" are mere words.
    titles = [name for name in kept if format_of(name) == "text" and _SPLITS.isdisjoint(_words(name).split("/"))]
    if split is None and is_folder and "train" in splits and len(splits) > 1 and 2 * len(titles) <= len(kept):
        split = "train"
    if split is not None and not (kept := [name for name in kept if _words(split) in _words(name)]):
        raise Refusal(f"No file in {path} has the split {split} in its name. Found: {', '.join(visible[:10])}.")
    if not (others := sorted(set(visible) - set(kept))):
        return kept, []
    reason = f"not data files of the split {split}" if split else "no known extension"
    reason = (
        "a workbook is not read beside other data files" if format_of(others[0]) == "sheet" and not split else reason
    )
    return kept, [f"Left out {counted(len(others), 'file')} of {path}, such as {others[0]}: {reason}."]
