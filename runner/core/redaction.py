"""Takes credentials out of text: the login and the query of a URL, and the value of a key or a password."""

import re
from collections.abc import Callable
from dataclasses import replace

from runner.core.urls import is_url, split_urls

# A query may hold a signature under any name, so only these parameters count as public.
_PUBLIC_PARAMETER = re.compile(
    r"(download|dl|raw|inline|export|format|v|version|versionId|rev|revision|ref|split|page|lang|hl)=[\w.%/-]*"
)

_CREDENTIAL_NAME = (
    r"(?:(?:api|access|secret|private|account|auth|hf|wandb|openai)[-_]?keys?|secret|passw(?:or)?d|passphrase"
    r"|authorization|credentials?|(?:hub|hf|auth|access|api|bearer|session|refresh|sas|github|gh|bot|slack)[-_]?token"
    r"|(?<!\w)(?<!\w-)token)"
)
# The end of a key's or a flag's name, where its value is a credential.
CREDENTIAL = re.compile(rf"{_CREDENTIAL_NAME}$", re.IGNORECASE)
_QUOTED = r"""(?<=")[^"\n]+(?=")|(?<=')[^'\n]+(?=')"""
# What leads up to a key: in an override or a flag, in a mapping, and in a list of arguments.
_BEFORE_KEY = (
    rf"{_CREDENTIAL_NAME}(?:=|:(?![\s:/])|\\?['\"]: ?)",
    rf"(?<![\w-])--[\w.-]{{0,80}}?{_CREDENTIAL_NAME}['\"]?(?:, ?| )",
)
# Such a name with its value. The first group is all that comes before the value.
KEY = re.compile(rf"""((?:{"|".join(_BEFORE_KEY)})\\?['"]?)(?!--)(?:{_QUOTED}|[^\s'",\]}}]+)""", re.IGNORECASE)
# In shell code, a secret is in a variable such as GITLAB_TOKEN, or is the argument of a login.
SECRET_VARIABLE = re.compile(r"\b(?:[A-Z0-9]+_)*(?:TOKEN|KEY|SECRET|PASS|PASSWORD|PAT)")
# A bare word ends at a quote that closes an item of a list, because the code may stand in an override.
_SHELL_WORD = r"""\\?"[^"]*"|\\?'[^']*'|(?:(?!['"][,\]])\S)+"""
_SHELL_SECRET = re.compile(rf"({SECRET_VARIABLE.pattern}=|\bwandb login (?:--\S+ )*)(?:{_SHELL_WORD})")
_URL = re.compile(r"(?<![\w+])[\w+]+://\S+")
_URL_AS_PATH = re.compile(r"\b(https?:/)(?=[^/\s])")  # what pathlib makes of a URL given in the place of a folder


def _public_parameters(query: str) -> list[str]:
    """Return the parameters of a query that are known to hold no credential."""
    return [parameter for parameter in query.split("&") if _PUBLIC_PARAMETER.fullmatch(parameter)]


def _has_private_parameter(query: str) -> bool:
    """True unless each of the query's parameters is known to hold no credential."""
    return query != "&".join(_public_parameters(query))


def redact_url(text: str, placeholder: str = "", is_secret: Callable[[str], bool] = _has_private_parameter) -> str:
    """Return a URL without its `user:password`, and without its query string if `is_secret(query)` is true.

    By default only a query of public parameters, such as `?download=true`, stays. A `placeholder` marks what was taken
    out, and a secret query then keeps its public parameters before the placeholder.
    """
    parts = []
    for url in split_urls(text):
        if url.login:
            url = replace(url, login=placeholder)
        if is_secret(url.query):
            kept = []
            if placeholder:
                kept = [*_public_parameters(url.query), placeholder]
            url = replace(url, query="&".join(kept))
        parts.append(str(url))
    return "".join(parts)


def without_login(value: str) -> str:
    """Return a URL with its query but without its login, and any other text as it is."""
    if not is_url(value):
        return value
    return redact_url(value, is_secret=lambda query: False)


def without_keys(text: str, placeholder: str = "(hidden)") -> str:
    """Return the text with `placeholder` for the secret in `api_key=X`, `"api_key": "X"`, `--api-key X` and so on."""
    return KEY.sub(lambda match: match[1] + placeholder, text)


def without_credentials(text: str) -> str:
    """Return the text with API keys and passwords hidden, and without each URL's login and private query."""
    text = _URL_AS_PATH.sub(r"\1/", text)
    return without_keys(_URL.sub(_redact_url_in_sentence, text))


def without_shell_secrets(code: str) -> str:
    """Return shell code without its credentials, and with the values of variables such as GITLAB_TOKEN hidden."""
    return _SHELL_SECRET.sub(r"\1(hidden)", without_credentials(code))


def _redact_url_in_sentence(match: re.Match[str]) -> str:
    """Return the matched URL without its credentials, and with the punctuation that follows it."""
    url = match[0].rstrip("'\"`)]}>,.:;?!")
    return redact_url(url) + match[0][len(url) :]
