"""Each verb's flags, and the help."""

import argparse
from pathlib import Path
from typing import NoReturn

from runner.errors import Refusal, did_you_mean
from runner.runs.compare.options import DEFAULT_ANSWERS, DEFAULT_ROWS, RANKINGS

HELP = """\
Examples:
  python -m runner rl_method=kto adapter=qlora data.path=rows.jsonl
  python -m runner -m rl_method=dpo,ipo,orpo,simpo,kto data.path=pairs.jsonl
  python -m runner plan model=llama3.1-8b adapter=qlora hardware=8xa100
  python -m runner data data.path=rows.jsonl
  python -m runner compare RUN RUN
  python -m runner export RUN merged/
  python -m runner generate RUN "What is an espalier?"

Verbs (each has its own --help):
  KEY=VALUE ...         train, or continue the run in output_dir
  -m KEY=A,B ...        train every combination, then compare them
  plan KEY=VALUE ...    validate a run and estimate its memory, on any machine
  data KEY=VALUE ...    show how the data is read and tokenized
  compare FOLDER ...    rank runs, and write report.html and summary.csv
  export RUN OUT        write a merged model that plain transformers loads
  generate RUN PROMPT   answer with the trained model

Presets:
{presets}

Common keys:
  model.path=ID_OR_FOLDER     data.path=FILE_FOLDER_GLOB_OR_ID
  data.max_length=2048        data.eval_fraction=0.1
  train.batch_size=16         train.epochs=1   train.max_steps=N   train.lr=X
  rl_method.beta=0.1          adapter.r=16     train.gradient_checkpointing=true
  init_from=RUN               output_dir=DIR   wandb.mode=online

Flags:
  --config-dir DIR      also look for presets in DIR/experiment/ and the like
  --cfg job             print every key with its value, and stop

Exit status: 0 done, 2 refused with cause and fix, other: failed or stopped.
"""
VERBS = ("plan", "data", "compare", "export", "generate")
HYDRA_FLAGS = {
    **dict.fromkeys(
        ("--info", "-i", "--hydra-help", "--package", "-p"), "--help lists the presets, --cfg job the keys"
    ),
    **dict.fromkeys(
        ("--config-name", "-cn", "--config-path", "-cp"),
        "put your file in DIR/experiment/NAME.yaml, and pass --config-dir DIR experiment=NAME",
    ),
    **dict.fromkeys(("--run", "--resolve"), "it is the default"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


class MainParser(Parser):
    def format_help(self) -> str:
        import textwrap

        from runner.cli.compose import CONF, GROUPS

        lines = []
        for group in GROUPS:
            names = ", ".join(sorted(file.stem for file in (CONF / group).glob("*.yaml")))
            lines += textwrap.wrap(
                names, 80, initial_indent=f"  {group}=".ljust(14), subsequent_indent=" " * 14, break_on_hyphens=False
            )
        return HELP.format(presets="\n".join(lines))


def read_arguments(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    verb, rest = _split_verb(arguments)
    parser = _parser(verb)
    options, unknown = parser.parse_known_intermixed_args(rest)
    if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
        hint = f": {HYDRA_FLAGS[flag]}" if flag in HYDRA_FLAGS else ""
        raise Refusal(f"{parser.prog} has no flag {flag}{hint}. See {parser.prog} --help.")
    if unknown:
        parser.error(f"there is an argument too many: {unknown[0]}")
    if "overrides" in options:
        _check_overrides(options.overrides, verb)
        options.overrides = [*_search_path(options.config_dir, options.overrides), *options.overrides]
    if verb == "train" and options.cfg and options.multirun:
        parser.error("--cfg prints one run's config; use plan -m for a sweep")
    return verb, options


def _split_verb(arguments: list[str]) -> tuple[str, list[str]]:
    """The verb is the first word that is neither a flag nor a flag's value."""
    for index, word in enumerate(arguments):
        if not word.startswith("-") and (index == 0 or arguments[index - 1] not in ("--config-dir", "-cd")):
            if word in (*VERBS, "train"):
                return word, arguments[:index] + arguments[index + 1 :]
            break
    return "train", arguments


def _check_overrides(overrides: list[str], verb: str) -> None:
    for index, word in enumerate(overrides):
        if "=" in word or word.startswith("~"):
            continue
        if word in VERBS:
            raise Refusal(f"The verb comes first, and only once: python -m runner {word} ...")
        if verb == "train" and index == 0:
            raise Refusal(
                f"There is no verb {word}.{did_you_mean(word, VERBS)} The verbs are {', '.join(VERBS)}, and a setting "
                "is written KEY=VALUE. See python -m runner --help."
            )


def _search_path(folders: list[str], overrides: list[str]) -> list[str]:
    if not folders:
        return []
    if any(text.startswith("hydra.searchpath=") for text in overrides):
        raise Refusal("--config-dir and hydra.searchpath set the same thing. Repeat --config-dir for each folder.")
    entries = []
    for folder in folders:
        if not (path := Path(folder).expanduser().resolve()).is_dir():
            raise Refusal(f"--config-dir {folder} is not a folder. Name the one that holds experiment/ or model/.")
        entries.append("'file://" + str(path).replace("'", "\\'") + "'")
    return [f"hydra.searchpath=[{','.join(entries)}]"]


def _parser(verb: str) -> Parser:
    if verb == "train":
        parser: Parser = MainParser("python -m runner", allow_abbrev=False)
        parser.add_argument("--cfg", "-c", choices=("job",))
    else:
        parser = Parser(f"python -m runner {verb}", allow_abbrev=False)
    add = parser.add_argument
    if verb in ("train", "plan", "data"):
        add("overrides", nargs="*", metavar="KEY=VALUE")
        add("--config-dir", "-cd", action="append", default=[], metavar="DIR", help="also look for presets in DIR")
        if verb == "data":
            add("--json", action="store_true", help="print one line of token ids for each kept row")
        else:
            add("-m", "--multirun", action="store_true", help="every combination of KEY=A,B")
        return parser
    if verb == "compare":
        add("folders", nargs="+", metavar="FOLDER", help="a run, or a folder of runs such as a sweep's")
        add("--out", metavar="DIR", help="where to write (default: the one FOLDER, or else the working folder)")
        add("--by", choices=RANKINGS, help="the measure to rank by (default: the first of these that the data has)")
        add("--rows", type=int, default=DEFAULT_ROWS, help="held-out rows to score at most (%(default)s)")
        add("--answers", type=int, default=DEFAULT_ANSWERS, help="prompts to show answers to (%(default)s)")
        add("--data", metavar="PATH", help="score on these rows instead of each run's held-out ones")
        add("--reward", dest="rewards", action="append", metavar="REWARD", help="as in rl_method.rewards; repeatable")
    elif verb == "export":
        add("run", metavar="RUN")
        add("out", metavar="OUT", help="a new or empty folder")
        add("--dtype", choices=("fp32", "bf16", "fp16"), help="default: the base model's own")
    else:
        add("run", metavar="RUN")
        add("prompts", nargs="+", metavar="PROMPT")
        add("--chat", action=argparse.BooleanOptionalAction, help="apply the chat template (default: as in training)")
        add("--system", metavar="TEXT", help="a system turn")
        add("--max-new-tokens", type=int, default=256, metavar="N", help="default: %(default)s")
        add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the likeliest token")
        add("--seed", type=int, help="for a temperature above 0")
    add("--trust-code", action="store_true", help="run the plugins, reward functions and model code that a run names")
    return parser
