"""The flags that several verbs share."""

from argparse import ArgumentParser, Namespace

from runner.config.composition.sources import DEFAULT_PRIMARY, PRIMARY_KEY, SEARCH_PATH_KEY, search_folder
from runner.core.errors import Refusal, command
from runner.core.overrides import quoted

# The options that `add_generation_flags` adds and that `chat` and `generate` take as keywords.
GENERATION_OPTIONS = ("system", "max_new_tokens", "temperature", "top_p", "seed", "trust_code")
SAVED_MODELS = "a run folder, a checkpoint, an export or an adapter"
INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
# The word after one of these is its value and no verb, as in `--package data`.
FLAGS_WITH_VALUES = (
    *("--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn"),
    *("--cfg", "-c", "--package", "-p", "--info", "-i"),
)


def add_run_argument(parser: ArgumentParser, kinds: str = SAVED_MODELS) -> None:
    """Add the positional RUN argument, which names the model to load, and --trust-code."""
    parser.add_argument("run", metavar="RUN", help=kinds)
    add_trust_code(parser)


def add_generation_flags(parser: ArgumentParser, *, max_new_tokens: int) -> None:
    """Add RUN, --trust-code and the sampling flags. `max_new_tokens` is the default of --max-new-tokens."""
    add_run_argument(parser, f"{SAVED_MODELS}; or a model's folder or hub id")
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system turn (default: the run's data.system)")
    add("--image", dest="images", action="append", metavar="FILE", help="a path or URL to show the model; repeatable")
    add("--max-new-tokens", type=int, default=max_new_tokens, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, metavar="T", help="default: 0, the likeliest token; 1 for several samples")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample from the likeliest tokens that add up to P")
    add("--seed", type=int, help="for a temperature above 0")


def add_overrides(parser: ArgumentParser, *, sweeps: bool = False) -> None:
    """Add the KEY=VALUE overrides and Hydra's flags, and with `sweeps` also -m."""
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE")
    add("--config-dir", "-cd", action="append", default=[], metavar="DIR", help="your presets, which win over ours")
    add("--config-path", "-cp", metavar="DIR", help="the folder of your primary config and its presets")
    add("--config-name", "-cn", metavar="NAME", help="your primary config (default: config)")
    add("--cfg", "-c", choices=("job", "hydra", "all"), help="print the config, and stop")
    add("--package", "-p", metavar="KEY", help="with --cfg, print only this section or key")
    add("--resolve", action="store_true", help="with --cfg, replace each ${...} by its value")
    add("--info", "-i", choices=INFO_TOPICS, nargs="?", const="all", help="print how the config was composed, and stop")
    add("--run", "-r", action="store_true", help="one run and no sweep, which is the default")
    add("--shell-completion", "-sc", action="store_true", help="with install=bash, print the tab completion script")
    add("--hydra-help", action="store_true", help="print Hydra's own help, and stop")
    add("--version", action="store_true", help="print the version, and stop")
    if sweeps:
        add("-m", "--multirun", action="store_true", help="every combination of KEY=A,B")


def with_info_topic(arguments: list[str]) -> list[str]:
    """Return the arguments with `all` after a bare --info, which would take an override or a file for its topic."""
    words = []
    for previous, word in zip(["", *arguments], arguments, strict=False):
        if previous in ("--info", "-i") and not word.replace("-", "").isalpha():
            words.append("all")
        words.append(word)
    return words


def check_hydra_flags(options: Namespace) -> None:
    """Refuse Hydra's flags where they contradict each other, or have no effect."""
    is_multirun = getattr(options, "multirun", False)
    if is_multirun and (options.cfg or options.info):
        raise Refusal(f"--cfg and --info show one run's config. For a sweep's jobs, use {command('plan', '-m')}.")
    modes = {"--run": options.run, "-m": is_multirun, "--cfg": options.cfg, "--info": options.info}
    given = [flag for flag, value in (modes | {"--shell-completion": options.shell_completion}).items() if value]
    if len(given) > 1:
        raise Refusal(f"{' and '.join(given)} cannot be combined. Keep one of them.")
    for flag, value in (("--package", options.package), ("--resolve", options.resolve)):
        if value and not options.cfg:
            raise Refusal(f"{flag} changes only what --cfg prints. Add --cfg job, or remove {flag}.")


def source_overrides(options: Namespace) -> list[str]:
    """Return the overrides that stand for --config-path, --config-dir and --config-name."""
    folders = [search_folder(folder, "--config-dir") for folder in options.config_dir]
    name = options.config_name
    if options.config_path is not None:
        folders.insert(0, search_folder(options.config_path, "--config-path"))
        if name is None and not (folders[0] / f"{DEFAULT_PRIMARY}.yaml").is_file():
            raise Refusal(
                f"--config-path {options.config_path} has no {DEFAULT_PRIMARY}.yaml. Name its primary config with "
                "--config-name NAME, or write --config-dir for a folder that only holds presets."
            )
        name = name or DEFAULT_PRIMARY

    overrides = []
    if folders:
        if any(text.lstrip("+").startswith(f"{SEARCH_PATH_KEY}=") for text in options.overrides):
            raise Refusal("--config-dir and hydra.searchpath set the same thing. Repeat --config-dir for each folder.")
        entries = ",".join(quoted(f"file://{folder}") for folder in folders)
        overrides.append(f"{SEARCH_PATH_KEY}=[{entries}]")
    if name is not None:
        overrides.append(f"{PRIMARY_KEY}={quoted(name)}")
    return overrides


def add_trust_code(parser: ArgumentParser) -> None:
    """Add --trust-code, which allows running the plugins and other code that a stored run names."""
    parser.add_argument(
        "--trust-code", action="store_true", help="run the plugins, reward functions and model code that a run names"
    )
