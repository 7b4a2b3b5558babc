"""Recognises URLs and hub ids, and finds the two parts of a URL that can hold a credential: its login and its query.

`urllib.parse` cannot find them. People paste passwords with a raw /, ?, # or @, which it takes for the host's end.
"""

import re
from dataclasses import dataclass, replace
from urllib.parse import quote

_DOMAIN = r"localhost|\d{1,3}(?:\.\d{1,3}){3}|\[[\da-fA-F:.]+\]|(?:[\w-]+\.)+[A-Za-z]{2,}"
_CERTAIN_HOST = re.compile(rf"(?:{_DOMAIN})(?::\d+)?")
_POSSIBLE_HOST = re.compile(r"[\w.-]*(?::\d*)?|\[[\da-fA-F:.]+\](?::\d*)?")
_AUTHORITY = re.compile(r"[^/?#]*")
# An @ that a host and a path follow. In `repo@main/file` and `me@example.org&a=b`, they do not.
_AT_BEFORE_HOST = re.compile(rf"@(?=(?:{_DOMAIN})(?::\d+)?/|[\w.-]+:\d+(?:/|$))")
_FIRST_PARAMETER = re.compile(r"\?(?=[\w.%-]+=)")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WHOLE_URL = re.compile(r"(?!regex:)(?:\w+:)?[\w+.:-]+://[^\n]*")


@dataclass(frozen=True)
class Url:
    """A URL in four parts, which `str` joins again."""

    scheme: str  # with all that comes before it, and with the ://
    login: str
    address: str  # the host and the path
    query: str

    def __str__(self) -> str:
        """Return the parts joined into a URL."""
        text = self.scheme
        if self.login:
            text += f"{self.login}@"
        text += self.address
        if self.query:
            text += f"?{self.query}"
        return text


def is_url(value: str) -> bool:
    """True if the whole value is a URL, alone or as the argument of a reward. Text that mentions one is not."""
    return _WHOLE_URL.fullmatch(value) is not None


def looks_like_hub_id(text: str) -> bool:
    """True if the text has the form `owner/name`. So does a relative path with one folder."""
    return _HUB_ID.fullmatch(text) is not None


def split_urls(text: str) -> list[Url]:
    """Return the URLs of a text that starts with one. fsspec chains several, as in `zip://a::https://host/b.zip`."""
    urls: list[Url] = []
    start = 0
    while (separator := text.find("://", start)) >= 0:
        scheme = text[start : separator + 3]
        start = separator + 3
        end = text.find("://", start)
        if end < 0:
            end = len(text)
        after_scheme = text[start:end]
        login = after_scheme[: _login_length(after_scheme)]
        rest = after_scheme[len(login) :]

        is_web = text[max(separator - len("https"), 0) : separator].lower().endswith(("http", "https"))
        mark = _query_start(rest, is_web)
        if mark is not None:
            # A query can hold a further URL, so it takes all the rest.
            return [*urls, Url(scheme, login.removesuffix("@"), rest[:mark], text[start + len(login) + mark + 1 :])]
        urls.append(Url(scheme, login.removesuffix("@"), rest, ""))
        start = end
    return urls


def _login_length(rest: str) -> int:
    """Return the length of `user:password@` at the start of the text after `://`: the longer one if it is ambiguous."""
    authority = _AUTHORITY.findall(rest)[0]
    ordinary = authority.rfind("@") + 1
    host = authority[ordinary:]
    if _CERTAIN_HOST.fullmatch(host) or ":" not in authority:
        return ordinary
    if later := [found.end() for found in _AT_BEFORE_HOST.finditer(rest)]:
        if later[0] > len(authority):
            return max(later[0], ordinary)
        return max(later[-1], ordinary)
    if _POSSIBLE_HOST.fullmatch(host):
        return ordinary
    return rest.rfind("@") + 1


def _query_start(rest: str, is_web: bool) -> int | None:
    """Return the index of the ? that starts the query, or None. Outside HTTP, a ? may be a glob's wildcard."""
    if is_web:
        if "?" in rest[:-1]:
            return rest.index("?")
    elif found := _FIRST_PARAMETER.search(rest):
        return found.start()
    return None


def with_escaped_login(path: str) -> str:
    """Return an HTTP URL with /, ? and # in its login percent-encoded, and any other path as it is.

    A client would otherwise send the start of the password to another host.
    """
    if not path.lower().startswith(("http://", "https://")):
        return path
    first, *others = split_urls(path)
    if not set(first.login) & set("/?#"):
        return path
    return "".join(map(str, [replace(first, login=quote(first.login, safe=":%")), *others]))
