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
_JOINS_EQUATIONS = re.compile(r";|(?<![a-z])(?:or|and)(?![a-z])|\\(?:lor|land|vee|wedge)(?![a-z])")

Answer = Fraction | str


def final_answer(text: str, *, may_be_bare: bool = False) -> Answer | None:
    """Return the final answer as a number, or else as the text of an expression, or None if there is none.

    A box counts first, then GSM8K's "####", then a text that is one expression, and then the last number. With
    `may_be_bare`, a line without words is one expression even if it has spaces.
    """
    text = _normalize_latex(text)
    box = last_box(text)
    if box is not None:
        return _read_expression(box)

    marked = _number_after_marker(text)
    if marked:
        return _read_in_prose(marked)

    is_one_piece = len(text.split()) == 1 or (may_be_bare and "\n" not in text.strip())
    if is_one_piece and not re.search(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,}|[a-zA-Z]:", text):
        return _read_expression(text)

    numbers = list(NUMBER.finditer(text))
    if not numbers:
        return None
    return _read_in_prose(numbers[-1])


def joins_formulas(text: str) -> bool:
    """Return whether a line is nothing but formulas joined by "or" or "and", as in `x = 2 or x = 3`."""
    words = set(re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}", _normalize_latex(text)))
    return bool(words) and words <= {"or", "and"} and "\n" not in text.strip() and last_box(text) is None


def last_box(text: str) -> str | None:
    """Return what the last \\boxed holds: an empty text if it was cut off, and None if there is no box."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)\s*(?:\{|([^\s${]+))", text))
    if not boxes:
        return None
    without_braces = boxes[-1][1]  # as in "\boxed 5"
    if without_braces:
        return without_braces

    start = boxes[-1].end()
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
        if brace[0] == "{":
            depth += 1
        else:
            depth -= 1
        if depth == 0:
            return text[start : start + brace.start()]
    return ""


def _normalize_latex(text: str) -> str:
    """Return the text without LaTeX's decoration. A fraction of numbers becomes `1/2`, and a mixed number `3&1/2`."""
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)

    def fraction(found: re.Match[str]) -> str:
        """Format a matched LaTeX fraction as `1/2`, or as `&1/2` after a whole number."""
        numerator = found[2] or found[3]
        denominator = found[4] or found[5]
        if found["mixed"] is None:
            return f"{numerator}/{denominator}"
        return f"&{numerator}/{denominator}"

    return _FRACTION.sub(fraction, text).replace("--", "")


def _number_after_marker(text: str) -> re.Match[str] | None:
    """Return the match of the first number after the last "####", or None if there is none or it is a heading."""
    _, marker, tail = text.rpartition("####")
    line, _, rest = tail.strip().partition("\n")
    is_heading = rest and (not NUMBER.match(line) or re.match(r"\d+[.):] +\w", line))
    if not marker or is_heading:
        return None
    return NUMBER.search(line)


def _read_in_prose(number: re.Match[str]) -> Answer | None:
    """Return the number's value, or the whole expression if the number is a part of one, as in "2^10"."""
    before = number.string[: number.start()]
    after = number.string[number.end() :]
    if not (_OPENS.search(before[-8:]) or _CONTINUES.match(after)):
        return _number_value(number)

    opening = re.split(r"[\s$]", before[-MAX_DIGITS:])[-1]
    closing = re.split(r"[\s$]", after[:MAX_DIGITS])[0]
    return _normalize_expression(opening + number[0] + closing)


def _read_expression(text: str) -> Answer | None:
    """Parse a number, ignoring its unit, or return a formula as normalized text. Return None for plain words."""
    text = text.replace("$", "").strip()
    if not _has_several_equations(text):
        text = text.rpartition("=")[2].strip()
    number = NUMBER.match(text.removeprefix("+"))
    if number and _UNIT.fullmatch(number.string, number.end()):
        return _number_value(number)
    if re.search(r"[\d\\+^]", text):
        return _normalize_expression(text)
    return None


def _has_several_equations(text: str) -> bool:
    """True for `x = 3, y = 4` or `x = 2 or x = 3`, whose last value is not the answer as that of `x = 1 + 2 = 3` is."""
    before_last_sign = text.rpartition("=")[0]
    between_signs = before_last_sign.partition("=")[2]
    return "," in before_last_sign or bool(_JOINS_EQUATIONS.search(between_signs))


def _normalize_expression(text: str) -> str:
    """Return the expression without spaces, braces around single characters, and closing punctuation."""
    return re.sub(r"\s|\{(\w)\}", r"\1", text).rstrip(".,")


def _number_value(number: re.Match[str]) -> Fraction | None:
    """Return the value of a match of `NUMBER`, or None if it is too long or divides by 0."""
    if len(number[0]) > MAX_DIGITS:
        return None
    denominator = Fraction(number["denominator"] or 1)
    if not denominator:
        return None

    magnitude = int(number["whole"] or 0) + Fraction(number["digits"].replace(",", "")) / denominator
    if number["sign"]:
        return -magnitude
    return magnitude
