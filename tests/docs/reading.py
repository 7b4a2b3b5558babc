"""Reads the commands, keys and examples that the user docs show.

Today's are read from the Markdown itself. Those of each release are in tests/released/fixtures/COMMIT/docs.json, which
`read_docs` wrote from that commit's pages.
"""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import yaml

REPOSITORY = Path(__file__).parents[2]
TODAY = "today"
FOR_CONTRIBUTORS = ("architecture.md", "benchmarks.md")
# The tables under these headings leave the start of their keys out.
KEY_PREFIXES = {"model": "model.", "train": "train.", "hardware": "hardware.", "The judge": "judge:"}


@dataclass
class Table:
    heading: str  # of the section that it is in
    header: list[str]
    rows: list[list[str]]


def user_pages(checkout):
    """Return the text of each page that users read, by its file's name."""
    files = [checkout / "README.md", *sorted((checkout / "docs").glob("*.md"))]
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name not in FOR_CONTRIBUTORS}


def quoted(text):
    """Return what stands between backticks."""
    return re.findall(r"`([^`\n]+)`", text)


def code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(text):
    """Return the lines of a page's shell blocks without their comments, then the commands inside its sentences.

    `espalier` is returned as `python -m runner`, so that a command has one spelling in every version.
    """
    lines = []
    for block in code_blocks(text, "sh"):
        lines += block.replace("\\\n", " ").splitlines()
    lines += [code for code in quoted(text) if code.startswith(("python -m runner ", "espalier "))]
    split = [shlex.split(re.sub(r"(?<!\S)espalier(?= )", "python -m runner", line), comments=True) for line in lines]
    return [shlex.join(words) for words in split if words]


def tables(text):
    found = []
    heading = ""
    for paragraph in text.split("\n\n"):
        if paragraph.startswith("#"):
            heading = paragraph.splitlines()[0].lstrip("# ")
        elif paragraph.startswith("|"):
            header, _, *rows = (_cells(line) for line in paragraph.splitlines())
            found.append(Table(heading, header, rows))
    return found


def _cells(line):
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]


def _key_prefix(table):
    """Return what stands before the names in a table of keys, or None for another kind of table."""
    title = table.header[0]
    if title == "key":
        return KEY_PREFIXES.get(table.heading, "")
    if title.startswith("key under"):
        return f"{quoted(title)[0]}."
    if title.endswith((".`", "_`")):
        return quoted(title)[0]
    return None


def _full_keys(cell, prefix):
    """Return the keys that a cell names. In `adapter.r`, `.alpha` the second takes its section from the first."""
    if not re.fullmatch(r"(`[^`]+`(, )?)+", cell):
        return quoted(cell)[-1:]  # as in: `encoding` in an entry of `data.mix`
    keys = []
    for name in quoted(cell):
        if name.startswith("."):
            keys.append(keys[0].rpartition(".")[0] + name)
        else:
            keys.append(prefix + name.partition("=")[0].removesuffix(".NAME"))
    return keys


def _with_default(entry, text):
    """Add the default to `entry` if `text` gives a value, and not a description such as "the preset's"."""
    literal = re.match(r"(?:`([^`A-Z~]+)`|([\d.e-]+|true|false|none))(?:$|:)", text)
    if not literal:
        return entry
    value = literal[1] or literal[2]
    if re.fullmatch(r"[\d.]+(e-?\d+)?", value):
        return entry | {"default": float(value)}
    if value == "none" and not literal[1]:
        return entry | {"default": None}
    return entry | {"default": yaml.safe_load(value)}


def _keys_of_row(table, row, prefix):
    names = _full_keys(row[0], prefix)
    shared = {}
    if prefix.startswith("rl_method.") and table.heading == "Distillation":
        shared = {"method": "distill"}
    if table.header[1] != "default":
        return [shared | {"key": name} for name in names]

    # A cell such as "8; `rloo` 2" gives other defaults for some methods.
    usual, *exceptions = row[1].split("; ")
    defaults = re.findall(r"(?:`[^`]*`|[^,`])+", usual)
    if len(defaults) != len(names):
        defaults = [""] * len(names)
    entries = [_with_default(shared | {"key": name}, text.strip()) for name, text in zip(names, defaults, strict=True)]
    for method, text in re.findall(r"`(\w+)` (\S+)", " ".join(exceptions)):
        entries.append(_with_default({"key": names[0], "method": method}, text))
    return entries


def _keys_of_method(row):
    """Read a row of the methods' table: the name, the loss, the keys with their defaults, and the two rates."""
    (method,) = quoted(row[0])
    defaults = re.findall(r"`(\w+)` ([^,]+)", row[2])
    defaults += zip(("lr_adapter", "lr_full"), row[3].split(", "), strict=True)
    return [_with_default({"key": f"rl_method.{name}", "method": method}, text) for name, text in defaults]


def keys(text):
    """Return each key in a page's tables, with the `default` that is shown and the `method` that it is for, if any."""
    found = []
    for table in tables(text):
        prefix = _key_prefix(table)
        for row in table.rows:
            if "keys and defaults" in table.header:
                found += _keys_of_method(row)
            elif prefix is not None:
                found += _keys_of_row(table, row, prefix)
    return found


def first_column(text, title):
    """Return what is quoted in the first column of the tables in which that column has this title."""
    names = []
    for table in tables(text):
        if table.header[0] == title:
            names += quoted(" ".join(row[0] for row in table.rows))
    return names


def presets(text):
    """Return each preset in a page's tables, as GROUP/NAME."""
    found = []
    for table in tables(text):
        for first, second, *_ in table.rows:
            if table.header[0] == "group" and table.header[1].startswith("options"):
                found += [f"{quoted(first)[0]}/{name}" for name in quoted(second)]
            elif table.header[0] == "`data=`":
                found += [f"data/{name}" for name in quoted(first)]
            elif table.header[0] == "`model=`":
                for family, sizes in zip(quoted(first), second.split(";"), strict=True):
                    found += [f"model/{family}{size}" for size in quoted(sizes)]
    return found


def read_docs(checkout):
    """Return, for each page, what it shows that a program may rely on."""
    pages = {}
    for name, text in user_pages(checkout).items():
        pages[name] = {
            "commands": commands(text),
            "python": code_blocks(text, "python"),
            "yaml": code_blocks(text, "yaml"),
            "keys": keys(text),
            "presets": presets(text),
            "flags": first_column(text, "flag"),
            "functions": first_column(text, "function"),
            "hooks": first_column(text, "override"),
            "names": sorted(set(re.findall(r"(?<![\w/])runner\.(\w+)\b(?!\.\w)", text))),
        }
    return pages


def every_version():
    """Return the pages of today's docs and of each release's, by version."""
    versions = {TODAY: read_docs(REPOSITORY)}
    for file in sorted(REPOSITORY.glob("tests/released/fixtures/*/docs.json")):
        versions[file.parent.name] = json.loads(file.read_text(encoding="utf-8"))
    return versions


VERSIONS = every_version()


def shown(kind, version):
    """Return all that the pages of one version show of a kind, such as "keys"."""
    found = []
    for page in VERSIONS[version].values():
        found += page[kind]
    return found


def ever_shown(kind):
    """Return the texts of a kind that any version shows, each once."""
    found = []
    for version in VERSIONS:
        found += shown(kind, version)
    return list(dict.fromkeys(found))
