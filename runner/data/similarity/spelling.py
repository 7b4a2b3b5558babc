"""Reduces a text to its words, numbers and symbols, so that two spellings of it become equal."""

import re
import unicodedata
from functools import lru_cache

import xxhash

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words, so each character counts as a word.
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
# Arrows, mathematical operators, currencies and emoji.
_SYMBOLS = "\xa2-\xa5\xac\xb0\xb1\xd7\xf7\u2044\u20a0-\u20cf\u2190-\u2bff\U0001f000-\U0001faff"
_PUNCTUATION = "!-/:-@\\[-`{-~\xa1\xab\xb7\xbb\xbf\u060c\u061b\u061f\u06d4\u0964\u0965\u2010-\u205e\u3001-\u303f\u30fb"

_WORD = re.compile(
    rf"""
    (?:[a-z]++\ )*                               # plain words in a row are one match, which halves the time
    [^\s\d{_PUNCTUATION}{_SYMBOLS}{_UNSPACED}]+  # letters, with their combining marks
    | \d+(?:\.\d+)* | (?<![\w.])\.\d+            # a number
    | [+*/=<>^%$&|\#~()\[\]{{}}{_SYMBOLS}{_UNSPACED}]
    | (?<![a-z]{{2}})-(?=\ ?[\d(]) | !(?==)      # a minus, but not the hyphen of "gpt-4"; the start of "!="
    """,
    re.VERBOSE,
)
# Soft hyphens, zero-width and direction marks, variation selectors, and the typographic apostrophe.
_IGNORED = re.compile("[\xad\u200b-\u200f\u202a-\u202e\u2060\ufe00-\ufe0f\ufeff\u2019\u02bc]")
_DASHES = re.compile("[\u2010-\u2013\u2212]")
_SUPERSCRIPTS = re.compile("[\xb2\xb3\xb9\u2070\u2074-\u2079]+")
# Markdown's stars around words, but not those of "2*x*y", "a * b * c" or "*args, **kwargs".
_EMPHASIS = re.compile(r"(?<![\w*)\]])(\*{1,3})(?=\w)([^*\n]+)(?<=[^\s,(])\1(?![\w*(])")
_THOUSANDS_SEPARATOR = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))")
_HEADING_MARK = re.compile(r"^#{1,6} ", re.MULTILINE)
_LATIN_ACCENTS = re.compile("(?<=[a-z])[\u0300-\u036f]+")


# The split and the audit ask for the same prompt in turn, and many rows have the same long system text.
@lru_cache(maxsize=16)
def normalize(text: str) -> str:
    """Return the text's words, numbers and symbols in lower case, with one space between them and no punctuation.

    "What is 2+3?" and "what is  2 + 3" both give "what is 2 + 3". A text of punctuation alone keeps it.
    """
    if not text.isascii():
        text = _SUPERSCRIPTS.sub(r"^\g<0>", text)  # or NFKC would turn two squared into 22
        text = unicodedata.normalize("NFKC", _IGNORED.sub("", text))
        text = _DASHES.sub("-", text).encode(errors="replace").decode()
    if "*" in text:
        text = _EMPHASIS.sub(r"\2", text)
    words = _WORD.findall(text.casefold().replace("'", ""))
    return " ".join(words or text.split())


def normalize_loosely(text: str) -> str:
    """Return `normalize` of a text, also without accents, thousands separators and the marks of Markdown headings.

    Each of those may carry a meaning, so this suits keeping rows together, but not removing one as a duplicate.
    """
    if "# " in text:
        text = _HEADING_MARK.sub("", text)
    words = normalize(_THOUSANDS_SEPARATOR.sub("", text))
    if words.isascii():
        return words
    return unicodedata.normalize("NFC", _LATIN_ACCENTS.sub("", unicodedata.normalize("NFD", words)))


def text_hash(text: str) -> int:
    """Return a hash of exactly this text, which fits a signed 64-bit integer and is not negative."""
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1
