"""Defines the records that readers yield, the limits on a row, and the tally of what reading left out or changed."""

import re
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any

from runner.core.errors import RowError

MAX_ROW_SIZE = 8 * 2**20  # characters, which is about 2 million tokens
MAX_ROW_BYTES = 128 * 2**20  # of binary values, such as embedded images, which are counted apart from text
MAX_VALUES = 500_000  # in the lists and objects of one row
MAX_COLUMNS = 16_384  # as in Excel

# The index of a file within its source, and a line or row of it.
Place = tuple[int, int]


class AmbiguousValue(Exception):
    """A value suggests that the whole file is being misinterpreted, so its row is refused and never skipped."""


# A row's line or number, and its cells by column name or the reason why it cannot be read.
Record = tuple[int, dict[str, Any] | RowError]

TOO_LARGE = f"the row is larger than {MAX_ROW_SIZE // 2**20} MiB. Split it, or keep its images in files"
TOO_MANY_BYTES = f"the row embeds more than {MAX_ROW_BYTES // 2**20} MiB. Save its images, and give their paths"
TOO_MANY_VALUES = f"the row holds more than {MAX_VALUES:,} values. Split it, or remove its longest lists"


class Oversized(RowError):
    """A row is over a limit on its size."""

    def __init__(self, message: str = TOO_LARGE) -> None:
        super().__init__(message)


class Number(float):
    """A JSON float that keeps its source text, so that 1.50 in a text column stays 1.50."""

    __slots__ = ("spelling",)
    spelling: str

    @classmethod
    def parse(cls, spelling: str) -> "Number":
        """Parse a JSON number, and keep its source text in `spelling`."""
        number = cls(spelling)
        number.spelling = spelling
        return number


class ClassNumber(int):
    """A cell of a `datasets.ClassLabel`. Transforms and rewards get its number, but it judges an answer by its name."""

    name = ""  # empty for a row without a label


@lru_cache(maxsize=1024)
def normalize_name(column: str) -> str:
    """Return a column name in lower case, without invisible characters, and with "_" for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", re.sub("[\ufeff\u200b]", "", column).strip().casefold())


@dataclass
class Tally:
    """Collects counts of dropped or changed rows, remarks and warnings while a source is read, to show the user."""

    # A sentence with {rows}, {answers} or {prompts} in it, with its count, first place and first detail.
    events: dict[str, list[Any]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # For each row that was skipped for an image, the file that was looked for, or None for a URL or for bytes.
    unread_images: list[str | None] = field(default_factory=list)

    def add(self, sentence: str, place: Place, detail: str = "") -> None:
        """Count one more row that `sentence` is true of. Only the first one's place and detail are kept."""
        self.events.setdefault(sentence, [0, place, detail])[0] += 1

    def update(self, later: "Tally") -> None:
        """Add the tally of rows that come later in the same source."""
        for sentence, (count, place, detail) in later.events.items():
            self.events.setdefault(sentence, [0, place, detail])[0] += count
        self.remarks += [remark for remark in later.remarks if remark not in self.remarks]
        self.warnings += [warning for warning in later.warnings if warning not in self.warnings]
        self.unread_images += later.unread_images

    def as_data(self) -> dict[str, Any]:
        """Return the tally as JSON data, for a cache or a stream's position. It leaves out `unread_images`."""
        data = asdict(replace(self, unread_images=[]))
        del data["unread_images"]
        return data

    def remark(self, sentence: str) -> None:
        """Record an informational sentence about the whole source, unless it is recorded already."""
        if sentence not in self.remarks:
            self.remarks.append(sentence)

    def warn(self, sentence: str) -> None:
        """Record a warning about the whole source, unless it is recorded already."""
        if sentence not in self.warnings:
            self.warnings.append(sentence)
