"""Opens one data file on any fsspec file system, and hands it to the reader of its format."""

import hashlib
import lzma
import posixpath
import sys
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, cast

import xxhash
from fsspec.implementations.local import LocalFileSystem

from runner.core.decoding import as_text
from runner.core.errors import ReadError, Refusal
from runner.core.image_files import RemoteFolder
from runner.core.redaction import redact_url
from runner.data.readers.arrow import read_arrow, read_class_names, read_parquet
from runner.data.readers.class_labels import ClassNames
from runner.data.readers.decoding import SAMPLE_BYTES, choose_encoding
from runner.data.readers.delimited import read_table
from runner.data.readers.image_folders import StorageFolder, WebFolder
from runner.data.readers.json_rows import read_json
from runner.data.readers.paths import compression_by_extension, strip_url_secrets
from runner.data.readers.text import read_text
from runner.data.records import Record, Tally
from runner.specs.data import TextSpec

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

# These formats have rows instead of lines, and their readers seek.
_BINARY_FORMATS = ("parquet", "arrow", "sheet")
# What remote file systems call the mark that changes with a file's content.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "Content-MD5", "Digest")


def file_system_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """Return the exception types that an fsspec file system may raise, and `others`, for an `except` clause."""
    errors: tuple[type[Exception], ...] = (OSError, ValueError, *others)
    # A web server's refusal is no OSError, and its traceback would show the whole URL.
    if "aiohttp" in sys.modules:
        errors += (sys.modules["aiohttp"].ClientError,)
    return errors


@dataclass(frozen=True)
class File:
    """One data file, local or remote."""

    fs: Any
    path: str
    name: str  # for messages
    format: str
    sheet: str | None = None  # of a workbook

    @property
    def position_word(self) -> str:
        """Return the word for a position in this file in messages: "row" for binary formats, and otherwise "line"."""
        if self.format in _BINARY_FORMATS:
            return "row"
        return "line"

    def image_folder(self) -> Path | RemoteFolder:
        """Return where the paths of the rows' images start."""
        if isinstance(self.fs, LocalFileSystem):
            return Path(self.path).parent
        if "http" in self.fs.protocol:
            return WebFolder(redact_url(self.path).partition("?")[0])
        return StorageFolder(self.fs, posixpath.dirname(self.path))

    def has_pasted_pictures(self) -> bool:
        """True for a workbook with pictures in it, which no cell's value gives."""
        if self.format != "sheet":
            return False
        with self._open(self._detect_compression()) as binary, zipfile.ZipFile(binary) as workbook:
            return any(name.startswith("xl/media/") for name in workbook.namelist())

    def class_names(self) -> ClassNames:
        """Return the names of the file's `datasets.ClassLabel` columns, which only Parquet and Arrow can hold."""
        if self.format not in ("parquet", "arrow"):
            return {}
        with self._open(self._detect_compression()) as binary:
            return read_class_names(binary, self.format)

    def identity(self, *, quick: bool) -> str:
        """Return a hash of the file's content, or a string with its ETag or the like if the file system gives one.

        With `quick`, for streams, a large file's hash covers only its size, its start and, if it is local, its end.
        """
        digest = xxhash.xxh3_128((self.format + (self.sheet or "")).encode())
        with self._open() as binary:
            info = self.fs.info(self.path)
            for key in _VERSION_KEYS:
                if info.get(key):
                    # Some servers make the mark from a file's time and size alone.
                    return f"{self.format} {self.path} {info.get('size')} {info[key]}{self.sheet or ''}"
            size = info.get("size") or 0
            if quick and size > 2 * SAMPLE_BYTES:
                digest.update(b"%d" % size + binary.read(SAMPLE_BYTES))
                if not isinstance(self.fs, LocalFileSystem):
                    return digest.hexdigest()
                binary.seek(size - SAMPLE_BYTES)
            return hashlib.file_digest(cast(BufferedIOBase, binary), lambda: digest).hexdigest()

    def records(self, spec: TextSpec, known: Collection[str], tally: Tally, skipped_rows: int = 0) -> Iterator[Record]:
        """Yield (line or row number, row or RowError) for each row, and leave remarks for the user in `tally`.

        `known` holds the column names by which a header is recognised. The caller discards the first `skipped_rows`
        rows, so they may be yielded as {} without being parsed.
        """
        compression = self._detect_compression()
        with self._open(compression) as binary:
            sample = binary.read(SAMPLE_BYTES)
        if sample.startswith(b"version https://git-lfs"):
            raise ReadError(1, "this is a Git LFS pointer, not the data. Run `git lfs pull`")

        with self._open(compression, spec.encoding_key) as binary:
            if self.format == "parquet":
                yield from read_parquet(binary)
            elif self.format == "arrow":
                yield from read_arrow(binary, sample)
            elif self.format == "sheet":
                from runner.data.readers.excel import read_sheet  # openpyxl is slow to import

                yield from read_sheet(binary, self.sheet, known, tally)
            else:
                encoding = choose_encoding(sample, spec, tally)
                text = as_text(binary, encoding)
                start = sample.decode(encoding, errors="replace")
                if self.format == "json":
                    reopen = partial(self._open_text, compression, encoding, spec.encoding_key)
                    yield from read_json(text, start, known, spec.encoding_key, reopen, skipped_rows)
                elif self.format == "table":
                    yield from read_table(text, start, known, spec.encoding_key, tally)
                else:
                    tally.remark(f"Each {spec.unit} of text is one row (data.text_unit).")
                    yield from read_text(text, spec)

    def _detect_compression(self) -> str | None:
        """Return fsspec's name for the file's compression, or None if it is not compressed."""
        # Browsers unpack a .gz file and keep its name, so for gzip the content decides.
        with self._open() as binary:
            if binary.read(2) == b"\x1f\x8b":
                return "gzip"
        named = compression_by_extension(self.path)
        if named == "gzip":
            return None
        return named

    @contextmanager
    def _open(self, compression: str | None = None, encoding_key: str | None = None) -> Iterator[IO[bytes]]:
        """Open the file, and turn what goes wrong while it is read into a refusal."""
        block_size = None
        # Where nothing seeks, one request serves, also on servers without range requests.
        if "http" in self.fs.protocol and self.format not in _BINARY_FORMATS:
            block_size = 0
        try:
            with self.fs.open(self.path, "rb", block_size, compression=compression) as binary:
                yield binary
        except UnicodeError as error:
            fix = "Save it as UTF-8"
            if encoding_key:
                fix += f", or set {encoding_key}"
            raise Refusal(f"{self.name} cannot be decoded ({error}). {fix}.") from None
        except file_system_errors(EOFError, zlib.error, lzma.LZMAError, ZstdError) as error:
            raise Refusal(
                f"{self.name} cannot be read: {strip_url_secrets(str(error), self.path)}. "
                "Check that it is complete, and is what its extension says."
            ) from None

    @contextmanager
    def _open_text(self, compression: str | None, encoding: str, encoding_key: str | None) -> Iterator[IO[str]]:
        """Open the file as text."""
        with self._open(compression, encoding_key) as binary:
            yield as_text(binary, encoding)
