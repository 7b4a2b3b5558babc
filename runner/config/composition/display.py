"""Returns a composed config as plain data for `--cfg` and `--info`, with its credentials hidden."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf

from runner.config.composition.compose import Composition, resolve_interpolations, resolving
from runner.config.composition.experiments import escape_interpolations
from runner.config.composition.sources import VARS
from runner.config.credentials import without_secrets
from runner.config.storage import serialize_config
from runner.core.redaction import SECRET_VARIABLE, without_shell_secrets

HIDDEN = "(hidden)"
_INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{")


def job_section(composition: Composition, *, resolve: bool) -> dict[str, Any]:
    """Return every key of the run with its value. Without `resolve`, a `${...}` stays as it was written.

    The result can be saved and given to a command again. It has the form of a run's config.yaml, unless it holds `vars`
    or interpolations, which only an experiment file can.
    """
    stored = serialize_config(composition.to_run_config())
    written: Any = OmegaConf.to_container(composition.config)
    written.pop("hydra", None)
    has_interpolations = any(_is_interpolation(value) for value in _leaves(written))
    if not written[VARS] and (resolve or not has_interpolations):
        return without_secrets(stored)

    values = stored | {VARS: resolve_interpolations(composition.config, [VARS])[VARS]}
    shown = escape_interpolations({key: value for key, value in values.items() if key in written})
    if not resolve:
        shown = _with_interpolations(shown, written)
    shown[VARS] = _hide_values(shown[VARS], _secret_vars(composition))
    return without_secrets(shown)


def hydra_section(composition: Composition, *, resolve: bool) -> dict[str, Any]:
    """Return the `hydra` section. With `resolve`, what only a started job knows is `???`, as in Hydra."""
    config = copy.deepcopy(composition.config)
    if resolve:
        with resolving(config):
            OmegaConf.set_readonly(config.hydra, False)
            OmegaConf.resolve(config.hydra)
    section = without_secrets(OmegaConf.to_container(config.hydra, enum_to_str=True))
    return _hide_values(_hide_shell_secrets(section), _secret_vars(composition))


def _hide_shell_secrets(value: Any) -> Any:
    """Return a copy of the `hydra` section without the secrets in its environment variables and its shell code."""
    if isinstance(value, dict):
        shown = {key: _hide_shell_secrets(item) for key, item in value.items()}
        return shown | {key: HIDDEN for key in value if SECRET_VARIABLE.fullmatch(str(key))}
    if isinstance(value, list):
        return [_hide_shell_secrets(item) for item in value]
    if isinstance(value, str):
        return without_shell_secrets(value)
    return value


def _secret_vars(composition: Composition) -> list[str]:
    """Return the values under `vars` that end up in a credential, or whose keys are named like GITLAB_TOKEN."""
    stored = serialize_config(composition.to_run_config())
    own = resolve_interpolations(composition.config, [VARS])
    secrets = [str(value) for key, value in own[VARS].items() if value and SECRET_VARIABLE.fullmatch(str(key))]
    for value, public in zip(_leaves([stored, own]), _leaves(without_secrets([stored, own])), strict=True):
        if value != public:
            texts = (str(part) for part in _leaves(own))
            secrets += [text for text in texts if text in str(value) and text not in str(public)]
    # A var that is a whole URL keeps its host and path, as under any other key.
    return [text for text in secrets if without_secrets(text) == text]


def _hide_values(value: Any, secrets: list[str]) -> Any:
    """Return a copy of plain data in which each secret is hidden, where it stands as a whole word."""
    if isinstance(value, dict):
        return {key: _hide_values(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_hide_values(item, secrets) for item in value]
    for secret in secrets:
        text, count = re.subn(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, str(value))
        if count:
            value = text
    return value


def _with_interpolations(value: Any, written: Any) -> Any:
    """Return `value` with each part put back that `written`, its unresolved form, has as an interpolation."""
    if _is_interpolation(written):
        return written
    if isinstance(value, dict) and isinstance(written, dict):
        return {key: _with_interpolations(item, written.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(written, list):
        return [_with_interpolations(*pair) for pair in zip(value, written, strict=True)]
    return value


def _is_interpolation(value: Any) -> bool:
    """True for text with a `${` that is not escaped."""
    return isinstance(value, str) and _INTERPOLATION.search(value) is not None


def _leaves(value: Any) -> Iterator[Any]:
    """Yield each value in plain data that is neither a mapping nor a list."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
