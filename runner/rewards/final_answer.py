"""Finds the final answer in a worked solution, written in prose, in LaTeX or in GSM8K's form."""

import re
from fractions import Fraction

# A minus sign counts unless it joins two terms, as in "7-3". Commas count between groups of three digits only.
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?\$?(?:(?P<whole>\d+)&)?"
    r"(?P<digits>(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)(?:e[-+]?\d{1,2}(?!\w))?)"
    r"(?:/(?P<denominator>-?\d+(?:\.\d+)?))?"
)
MAX_DIGITS = 100

_PART = r"(?:\{\s*(-?[\d.,]+)\s*\}|(\d))"
_FRACTION = re.compile(rf"(?:(?<=\d) ?(?P<mixed>))?\\frac\s*{_PART}\s*{_PART}")
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"[−–](?=[\\$\d])", "-"),
        (r"\{,\}|,\\!\s*", ","),
        (r"(?<=\d)\\[, ](?=\d{3})|\\!|\\left\b|\\right\b|\\displaystyle|\\[()\[\]]|\*\*", ""),
        (r"\\[,;: ]|~", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\([$%])", r"\1"),
        (r"\^\s*\{\\circ\}|\^\s*\\circ|°", ""),
        (r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1"),
        (r"\b([a-z]{2,}|m)\^(?:[23]|\{[23]\})", r"\1"),  # a unit of area or volume
    )
]
# What makes a number in prose a part of something else.
_OPENS = re.compile(r"(?:[\^_√/{]|\\sqrt|\\times|\\cdot) ?\Z")
_CONTINUES = re.compile(r" ?(?:[\^√π/]|\\(?:pi|sqrt|frac|times|cdot)(?![a-z]))(?![a-z]{2})|\}")
# What may follow a number. A lone letter that is no common unit is a variable, as in "2 n".
_UNIT = re.compile(r"\s*%?(?:(?! [a-fijknp-ru-z](?: [a-z])*\.?\Z)\s+[a-zA-Z][a-zA-Z /.]*)?\.?")

Answer = Fraction | str


def final_answer(text: str, *, may_be_bare: bool = False) -> Answer | None:
    """A number, or else the text of an expression. With `may_be_bare`, a line without words is one expression."""
    text = _plain(text)
    if (box := last_box(text)) is not None:
        return _expression(box)
    if marked := _after_marker(text):
        return _in_prose(marked)
    is_one_piece = len(text.split()) == 1 or (may_be_bare and "\n" not in text.strip())
    if is_one_piece and not re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,}|[a-zA-Z]:", text):
        return _expression(text)
    numbers = list(NUMBER.finditer(text))
    return _in_prose(numbers[-1]) if numbers else None


def joins_formulas(text: str) -> bool:
    """Return whether a line is nothing but formulas joined by "or" or "and", as in `x = 2 or x = 3`."""
    words = set(re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}", _plain(text)))
    return bool(words) and words <= {"or", "and"} and "\n" not in text.strip() and last_box(text) is None


def last_box(text: str) -> str | None:
    """What the last \\boxed holds. Empty if it was cut off."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)\s*(?:\{|([^\s${]+))", text))
    if not boxes or boxes[-1][1]:
        return boxes[-1][1] if boxes else None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : start + brace.start()]
    return ""


def _plain(text: str) -> str:
    """A fraction of numbers becomes `1/2`, and a mixed number `3&1/2`."""
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)

    def fraction(found: re.Match[str]) -> str:
        return f"{'' if found['mixed'] is None else '&'}{found[2] or found[3]}/{found[4] or found[5]}"

    return _FRACTION.sub(fraction, text).replace("--", "")


def _after_marker(text: str) -> re.Match[str] | None:
    """GSM8K's "####", unless it is a heading in Markdown."""
    _, marker, tail = text.rpartition("####")
    line, _, rest = tail.strip().partition("\n")
    is_heading = rest and (not NUMBER.match(line) or re.match(r"\d+[.):] +\w", line))
    return NUMBER.search(line) if marker and not is_heading else None


def _in_prose(number: re.Match[str]) -> Answer | None:
    before, after = number.string[: number.start()], number.string[number.end() :]
    if not (_OPENS.search(before[-8:]) or _CONTINUES.match(after)):
        return _value(number)
    opening, closing = (re.split(r"[\s$]", part) for part in (before[-MAX_DIGITS:], after[:MAX_DIGITS]))
    return _spelled(opening[-1] + number[0] + closing[0])


def _expression(text: str) -> Answer | None:
    text = text.replace("$", "").strip()
    if "," not in text.rpartition("=")[0]:  # "x = 3", and not "x = 3, y = 4"
        text = text.rpartition("=")[2].strip()
    number = NUMBER.match(text.removeprefix("+"))
    if number and _UNIT.fullmatch(number.string, number.end()):
        return _value(number)
    return _spelled(text) if re.search(r"[\d\\+^]", text) else None


def _spelled(text: str) -> str:
    return re.sub(r"\s|\{(\w)\}", r"\1", text).rstrip(".,")


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > MAX_DIGITS or not (denominator := Fraction(number["denominator"] or 1)):
        return None
    size = int(number["whole"] or 0) + Fraction(number["digits"].replace(",", "")) / denominator
    return -size if number["sign"] else size
