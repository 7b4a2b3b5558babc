"""Files on any fsspec file system: which a path names, and the rows of each."""

import glob
import lzma
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem

from runner.config.data import DEMO, DataConfig
from runner.data.decoding import SAMPLE_BYTES, as_text, encoding_of
from runner.data.read_json import read_json
from runner.data.read_other import read_arrow, read_parquet, read_text
from runner.data.read_table import read_table
from runner.data.records import ReadError, Record, Tally, counted
from runner.errors import Refusal, did_you_mean

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_NOT_DATA = re.compile(r"(readme|license)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|~\$.*", re.IGNORECASE)
_SPLITS = {"train", "test", "validation", "valid", "val", "dev", "eval"}
# What remote file systems call the mark that changes with a file's content.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "Content-MD5", "Digest")


def format_of(path: str) -> str | None:
    name = PurePosixPath(path.lower().partition("?")[0] if "://" in path else path.lower())
    return FORMATS.get((name.with_suffix("") if name.suffix in _COMPRESSIONS else name).suffix)


@dataclass(frozen=True)
class File:
    fs: Any
    path: str
    name: str  # for messages
    format: str

    @property
    def unit(self) -> str:
        return "row" if self.format in ("parquet", "arrow") else "line"

    @contextmanager
    def _open(self, compression: str | None = None) -> Iterator[IO[bytes]]:
        # Only Parquet and Arrow seek. For the rest, one request serves, also on servers without range requests.
        is_sequential = "http" in self.fs.protocol and self.format not in ("parquet", "arrow")
        try:
            with self.fs.open(self.path, "rb", 0 if is_sequential else None, compression=compression) as binary:
                yield binary
        except UnicodeError as error:
            raise Refusal(f"{self.name} cannot be decoded ({error}). Save it as UTF-8, or set data.encoding.") from None
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
            raise Refusal(
                f"{self.name} cannot be read: {error}. Check that it is complete, and is what its extension says."
            ) from None

    def identity(self, *, quick: bool) -> str:
        """A hash of the content. With `quick`, for streams, of its size and its two ends."""
        digest = xxhash.xxh3_128(self.format.encode())
        with self._open() as binary:
            info = self.fs.info(self.path)
            if version := next((info[key] for key in _VERSION_KEYS if info.get(key)), None):
                # Some servers make the mark from a file's time and size alone.
                return f"{self.format} {self.path} {info.get('size')} {version}"
            size = info.get("size") or 0
            if quick and size > 2 * SAMPLE_BYTES:
                digest.update(b"%d" % size + binary.read(SAMPLE_BYTES))
                if not isinstance(self.fs, LocalFileSystem):
                    return digest.hexdigest()
                binary.seek(size - SAMPLE_BYTES)
            while block := binary.read(SAMPLE_BYTES):
                digest.update(block)
        return digest.hexdigest()

    def records(self, data: DataConfig, known: Collection[str], tally: Tally) -> Iterator[Record]:
        """`known` holds the column names by which a header is recognised."""
        with self._open() as binary:
            is_gzip = binary.read(2) == b"\x1f\x8b"
        suffix = PurePosixPath(self.path.lower()).suffix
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
            else:
                encoding = data.encoding or encoding_of(sample)
                if encoding == "cp1252" and not data.encoding:
                    tally.remark("Read text that is not UTF-8 as Windows-1252; data.encoding names another encoding.")
                text, start = as_text(binary, encoding), sample.decode(encoding, errors="replace")
                if self.format == "json":
                    yield from read_json(text, start, known)
                elif self.format == "table":
                    yield from read_table(text, start, known, tally)
                else:
                    tally.remark(f"Each {data.text_unit} of text is one row (data.text_unit).")
                    yield from read_text(text, data.text_unit)


def is_hub_id(path: str) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not format_of(path)
    return bool(looks_like_one) and not Path(path).exists() and not Path(path).parent.is_dir()


def find_files(path: str, split: str | None) -> tuple[list[File], list[str]]:
    """The data files of a file, folder, glob or URL, sorted by name, and notes on any that are left out."""
    if path.startswith("builtin:") and path != DEMO:
        raise Refusal(f"There is no data set {path}. The built-in one is data.path={DEMO}.")
    try:
        fs, root = fsspec.core.url_to_fs(str(Path(__file__).with_name("demo.jsonl")) if path == DEMO else path)
        if fs.isfile(root):
            if split is not None:
                raise Refusal(f"{path} is one file, so it has no split {split}. Name the split's own file instead.")
            if not (kind := format_of(root)):
                raise Refusal(f"{path} has no known extension. Save or rename it as one of {', '.join(FORMATS)}.")
            return [File(fs, root, path, kind)], []
        is_folder = fs.isdir(root)
        found = fs.find(root) if is_folder else fs.glob(root) if glob.has_magic(root) else None
        if found and not is_folder:
            found = [inner for match in found for inner in fs.find(match)]
    except (ImportError, ValueError, OSError) as error:
        raise Refusal(f"{path} cannot be opened: {error}") from None
    if found is None:
        parent, local = Path(path).expanduser().parent, isinstance(fs, LocalFileSystem)
        hint = did_you_mean(Path(path).name, [p.name for p in parent.iterdir()]) if local and parent.is_dir() else ""
        where = f"does not exist (looked for {root})" if local else "does not exist or cannot be reached"
        raise Refusal(f"{path} {where}.{hint} Name a file, folder, glob, URL or hub id such as openai/gsm8k.")
    base = root if is_folder else re.split(r"[*?\[]", root)[0].rpartition("/")[0]
    names = {file.removeprefix(base).lstrip("/"): file for file in sorted(set(found))}
    kept, notes = _choose(path, list(names), split, is_folder)
    prefix = path.rstrip("/") if is_folder else re.split(r"[*?\[]", path)[0].rpartition("/")[0]
    return [
        File(fs, names[name], f"{prefix}/{name}" if prefix else name, format_of(name) or "") for name in kept
    ], notes


def _choose(path: str, names: list[str], split: str | None, is_folder: bool) -> tuple[list[str], list[str]]:
    def words(name: str) -> str:
        return "/".join(["", *re.findall("[a-z0-9]+", name.lower()), ""])

    visible = [name for name in names if not re.search(r"(^|/)(\.|__MACOSX)", name)]
    visible = [name for name in visible if not _NOT_DATA.fullmatch(PurePosixPath(name).name)]
    kept = [name for name in visible if format_of(name)]
    if not kept:
        raise Refusal(f"{path} holds no data file. The known extensions are {', '.join(FORMATS)}.")
    splits = {word for name in kept for word in words(name).split("/")} & _SPLITS
    # Among the titles of many documents, "train" and "test" are mere words.
    titles = [name for name in kept if format_of(name) == "text" and _SPLITS.isdisjoint(words(name).split("/"))]
    if split is None and is_folder and "train" in splits and len(splits) > 1 and 2 * len(titles) <= len(kept):
        split = "train"
    if split is not None and not (kept := [name for name in kept if words(split) in words(name)]):
        raise Refusal(f"No file in {path} has the split {split} in its name. Found: {', '.join(visible[:10])}.")
    if not (others := sorted(set(visible) - set(kept))):
        return kept, []
    reason = f"not data files of the split {split}" if split else "no known extension"
    return kept, [f"Left out {counted(len(others), 'file')} of {path}, such as {others[0]}: {reason}."]
