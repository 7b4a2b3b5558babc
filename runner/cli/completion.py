"""Tab completion, behind Hydra's flag: `-sc install=SHELL`, `-sc uninstall=SHELL` and `-sc query=SHELL`.

Hydra's own scripts complete neither `python -m runner` nor a line with a verb, so these are ours. As with Hydra's, the
shell puts the line into COMP_LINE and runs the query. That imports no torch and runs no plugin.
"""

import argparse
import dataclasses
import glob
import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from runner.cli.compose import PATH_KEYS, is_config_file, with_config_file
from runner.cli.flags import source_overrides
from runner.cli.parsers import DEFAULT_VERB, NAMED_VERBS, Parser, make_parser, split_verb
from runner.config.composition.session import compose_presets, hydra_session, sources_of
from runner.config.composition.sources import GROUPS, HYDRA_FOLDER_KEYS, VARS, Sources, preset_names
from runner.config.composition.values import LISTED_GROUPS, normalized, raw_value
from runner.config.schema import RunConfig
from runner.config.storage import walk
from runner.core.errors import Refusal, command
from runner.methods.registry import METHODS

# zsh runs this too, through its bashcompinit. A completion that python already has is kept for its other uses.
BASH_INSTALL = r"""
_espalier_complete() {
    local line=${COMP_LINE:0:${COMP_POINT:-${#COMP_LINE}}} choice
    local word=${line##*[[:space:]]}
    local -a program=("${COMP_WORDS[0]/#\~/$HOME}")
    if [[ ${COMP_WORDS[0]##*/} == python* ]]; then
        if [[ ${COMP_WORDS[1]} != -m || ${COMP_WORDS[2]} != runner || $COMP_CWORD -lt 3 ]]; then
            [[ -n $_espalier_python_completion ]] && "$_espalier_python_completion" "$@"
            return
        fi
        program+=(-m runner)
    fi
    # bash replaces only the part of the word after an = or a colon, which it passes as $2.
    local kept=${word%"${2-$word}"}
    COMPREPLY=()
    while IFS= read -r choice; do
        [[ -n $choice ]] && COMPREPLY+=("${choice#"$kept"}")
    done <<< "$(COMP_LINE=$line "${program[@]}" -sc query=bash 2>/dev/null)"
    if [[ -n $BASH_VERSION && ${COMPREPLY[0]} == *[=./] ]]; then
        compopt -o nospace 2>/dev/null
    fi
    return 0
}
if [[ -n $ZSH_VERSION ]]; then
    autoload -Uz compinit bashcompinit
    (( $+functions[compdef] )) || compinit
    bashcompinit
    complete -o nospace -o default -F _espalier_complete espalier
    [[ -n $_comps[python] ]] || complete -o nospace -o default -F _espalier_complete python python3
else
    if [[ $(complete -p python 2>/dev/null) != *_espalier_complete* ]]; then
        _espalier_python_rules=$(complete -p python python3 2>/dev/null)
        _espalier_python_completion=$(complete -p python 2>/dev/null | sed -n 's/.* -F \([^ ]*\) .*/\1/p')
    fi
    complete -o default -F _espalier_complete espalier python python3
fi
"""
BASH_UNINSTALL = """
if [[ -n $ZSH_VERSION ]]; then
    compdef -d espalier ${(k)_comps[(R)*_espalier_complete*]}
else
    complete -r espalier python python3 2>/dev/null
    eval "$_espalier_python_rules"
fi
unset -f _espalier_complete
unset _espalier_python_rules _espalier_python_completion
"""
FISH_INSTALL = """
function _espalier_complete
    set -lx COMP_LINE (commandline -cp)
    set -l words (string split -n ' ' -- $COMP_LINE)
    $words[1] $argv -sc query=fish 2>/dev/null
end
function _espalier_is_module
    commandline -cp | string match -qr '^\\S+ +-m +runner '
end
complete -c espalier -f -a '(_espalier_complete)'
complete -c python -c python3 -n _espalier_is_module -f -a '(_espalier_complete -m runner)'
"""
FISH_UNINSTALL = """
complete -e -c espalier
function _espalier_is_module
    false
end
"""
SCRIPTS = {
    **dict.fromkeys(("install=bash", "install=zsh"), BASH_INSTALL),
    **dict.fromkeys(("uninstall=bash", "uninstall=zsh"), BASH_UNINSTALL),
    "install=fish": FISH_INSTALL,
    "uninstall=fish": FISH_UNINSTALL,
}
QUERIES = ("query=bash", "query=zsh", "query=fish")


def shell_completion(words: Sequence[str]) -> None:
    """Print the script, or the candidates, that the words after `--shell-completion` ask for."""
    request = " ".join(words)
    if request in SCRIPTS:
        print(SCRIPTS[request].strip())
    elif request in QUERIES:
        print("\n".join(candidates(os.environ.get("COMP_LINE", ""))))
    else:
        raise Refusal(
            "--shell-completion takes install=SHELL or uninstall=SHELL, for bash, zsh or fish. In bash, run: "
            f'eval "$({command("-sc", "install=bash")})"'
        )


def candidates(line: str) -> list[str]:
    """Return the words that could take the place of the last one in an unfinished command line."""
    try:
        words = shlex.split(line + "\0")  # the mark makes a word of the empty text after a space
    except ValueError:  # inside quotes
        return []
    word = words.pop().removesuffix("\0")
    while words and "=" in words[0]:  # environment variables
        words.pop(0)
    arguments = words[1:]
    if arguments[:2] == ["-m", "runner"]:
        arguments = arguments[2:]

    found = [choice for choice in _choices(arguments, word) if choice.startswith(word)]
    return sorted(choice for choice in set(found) if choice.isprintable())


def _choices(arguments: list[str], word: str) -> list[str]:
    """Return what may follow the `arguments`. `word` is what has been typed of it."""
    verb, rest = split_verb(arguments)
    parser = make_parser(verb)
    if word.startswith("-"):
        return list(parser.flags)

    flag = None
    if arguments:
        flag = parser.flags.get(arguments[-1])
    if flag is not None and flag.nargs != 0:
        return _flag_values(flag, _sources(parser, rest[:-1]), word)
    if not parser.takes_overrides:
        return _paths(word)

    choices = _override_choices(parser, rest, word)
    if "=" not in word and word:
        choices += [path for path in _paths(word) if is_config_file(path) or ("/" in word and path.endswith("/"))]
    if verb == DEFAULT_VERB and not any("=" in argument or is_config_file(argument) for argument in rest):
        choices += NAMED_VERBS
    return choices


def _flag_values(flag: argparse.Action, sources: Sources, word: str) -> list[str]:
    """Return the values that a flag takes."""
    if flag.choices:
        return [str(choice) for choice in flag.choices]
    if flag.dest == "package":
        return [key for key, _, _ in walk(RunConfig())]
    if flag.dest == "config_name" and sources.folders:
        return [name for folder in sources.folders for name in preset_names(folder)]
    return _paths(word)


def _sources(parser: Parser, arguments: list[str]) -> Sources:
    """Return the preset folders that the arguments name, or none if the arguments are not valid yet."""
    with suppress(Refusal):
        options, _ = parser.parse_known_intermixed_args(arguments)
        if "overrides" in options:
            options.config_dir = [*filter(None, [options.config_path]), *options.config_dir]
            options.config_path = None  # the config's name may be still to come
            return sources_of(source_overrides(options))
    return Sources()


def _override_choices(parser: Parser, arguments: list[str], word: str) -> list[str]:
    """Return the groups and keys that `word` may begin, or after `=` their values."""
    bare = word.lstrip("+~")
    if word.startswith("~/"):
        return []
    sources = _sources(parser, arguments)
    key, equals, value = bare.partition("=")
    presets = None
    if key.startswith(("rl_method.", "hydra.", f"{VARS}.")):  # only these depend on the presets, which take a moment
        presets = _chosen_presets(parser, arguments)
    keys = _keys(presets)

    if equals:
        earlier, comma, last = value.rpartition(",")  # in a sweep, the last value is being typed
        start = f"{word.removesuffix(value)}{earlier}{comma}"
        return [start + choice for choice in _values(key, last, keys, sources)]

    own_groups = [child.name for folder in sources.folders for child in folder.iterdir() if preset_names(child)]
    names = [f"{group}=" for group in (*LISTED_GROUPS, *own_groups)]
    for name in (*keys, *HYDRA_FOLDER_KEYS, f"{VARS}."):
        depth = key.count(".") + 1  # as in Hydra, one level is completed at a time
        parts = name.split(".")
        if len(parts) > depth:
            names.append(".".join(parts[:depth]) + ".")
        elif parts[-1]:
            names.append(f"{name}=")
    return [word.removesuffix(bare) + name for name in names]


def _chosen_presets(parser: Parser, arguments: list[str]) -> DictConfig | None:
    """Return the presets that the arguments choose, composed, or None if they cannot be."""
    with suppress(Refusal):
        options, _ = parser.parse_known_intermixed_args(arguments)
        # Of a swept group, the first preset stands for all.
        chosen = [word for word in options.overrides if word.lstrip("+").partition("=")[0] in LISTED_GROUPS]
        words = [word.partition(",")[0] for word in chosen]
        words += filter(is_config_file, set(options.overrides) - set(words))
        overrides = with_config_file([*source_overrides(options), *words])
        selections = [override for override in normalized(overrides) if override.key_or_group in LISTED_GROUPS]
        return compose_presets(selections, sources_of(overrides))
    return None


def _keys(presets: DictConfig | None) -> dict[str, Any]:
    """Return each key that a user may set, with its field. A key under `vars` or `hydra` has none."""
    config = RunConfig()
    keys: dict[str, Any] = {}
    if presets is not None:
        config.rl_method = METHODS.get(str(raw_value(presets, "rl_method.name")), type(config.rl_method))()
        for section in (VARS, "hydra.launcher", "hydra.sweeper"):
            entries = raw_value(presets, section)
            if isinstance(entries, dict):
                keys |= dict.fromkeys(f"{section}.{name}" for name in entries if name != "_target_")
    for key, field, value in walk(config):
        is_set_for_the_user = key.startswith("compat") or key.removesuffix(".name") in GROUPS
        if not is_set_for_the_user and not dataclasses.is_dataclass(value):
            keys[key] = field
    return keys


def _values(key: str, typed: str, keys: Mapping[str, Any], sources: Sources) -> list[str]:
    """Return the presets of a group, the choices of a key, or the paths that begin with `typed`."""
    if key.startswith("hydra/"):
        with hydra_session(sources):
            return GlobalHydra.instance().config_loader().get_group_options(key)
    if options := sources.options(key):
        return options
    field = keys.get(key)
    if key in (*PATH_KEYS, *HYDRA_FOLDER_KEYS) or key.endswith("path") or typed.startswith((".", "/", "~")):
        return _paths(typed)
    if field is None:
        return []
    if isinstance(field.default, bool):
        return ["true", "false"]
    return list(field.metadata.get("choices", ()))


def _paths(typed: str) -> list[str]:
    """Return the files and folders whose paths begin with this text. A folder's ends in a slash."""
    expanded = os.path.expanduser(typed)  # noqa: PTH111 - a Path would drop the trailing slash
    paths = []
    for match in glob.glob(glob.escape(expanded) + "*"):  # noqa: PTH207 - likewise
        path = typed + match.removeprefix(expanded)
        if os.path.isdir(match):  # noqa: PTH112
            path += "/"
        paths.append(path)
    return paths
