"""Writes fixtures/. It is run at the released commit, 7463f3b, only, and imports that commit's internals.

The fixtures are worth something because that commit wrote them: a failing test is never fixed by writing them again.
To add one, copy this folder into a checkout of that commit, and run there:

    OMP_NUM_THREADS=1 PYTHONPATH=.:kernels python -m tests.released.write_fixtures
"""

import dataclasses
import inspect
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path
from unittest.mock import patch

from runner.runs.compare import compare
from runner.runs.export import export
from runner.runs.generate import generate
from safetensors.torch import save_file

import runner
from runner.cli.arguments import VERBS, _parser
from runner.cli.compose import CONF, GROUPS, compose
from runner.cli.main import main
from runner.runs.folder import RunFolder
from tests.released import stored, surface
from tests.support.tiny import make_model, make_tokenizer, pair_rows, write_jsonl

RELEASE = "7463f3b"
CHECKOUT = Path(runner.__file__).parent.parent
EXAMPLE = CHECKOUT / "examples/plugin/espalier_example/__init__.py"
ROOT = Path(stored.WRITTEN_AT)
NOISE = ("cache", "train.log", ".lock", "README.md", "report.html", "summary.csv", "scores.json", "__pycache__")


def succeed(arguments):
    assert main(arguments) == 0, arguments


def interrupt(arguments):
    append = RunFolder.append_metrics

    def append_and_stop(folder, line):
        append(folder, line)
        if line["step"] == 2:
            signal.raise_signal(signal.SIGTERM)

    with patch.object(RunFolder, "append_metrics", append_and_stop):
        assert main(arguments) == 1, arguments


def write_runs():
    for name in ("llama", "mixtral"):
        make_model(name, hidden_size=16, intermediate_size=24).save_pretrained(ROOT / name)
        make_tokenizer().save_pretrained(ROOT / name)
    write_jsonl(ROOT / "pairs.jsonl", pair_rows())
    shutil.copy(EXAMPLE, ROOT / "plugin.py")
    for name, overrides in stored.RUNS.items():
        succeed(stored.command(ROOT, overrides, name))
        if name in stored.INTERRUPTED:
            interrupt(stored.command(ROOT, overrides, f"{name}-interrupted"))
    succeed(["-m", *stored.command(ROOT, stored.SWEEP, "sweep")])


def expected_results():
    for name, overrides in stored.NEW_RUNS.items():
        succeed(stored.command(ROOT, [*overrides, "train.max_steps=1"], name))
    measures = {}
    for name, arguments in stored.comparisons(ROOT).items():
        succeed(["compare", *arguments, "--out", str(ROOT / f"compared-{name}")])
        measures[name] = stored.measures(ROOT / f"compared-{name}")
    return {
        "losses": {name: stored.losses(ROOT / name) for name in stored.RUNS},
        "first_loss": {name: stored.losses(ROOT / name)[0] for name in stored.NEW_RUNS},
        "answers": {
            name: runner.generate(ROOT / name, stored.PROMPTS, max_new_tokens=6) for name in stored.LANGUAGE_MODELS
        },
        "measures": measures,
    }


def expected_logits():
    return {
        name: stored.logits(stored.plain_model(ROOT / name / "final", scalar_head=name == "reward"))
        for name in stored.RUNS
    }


def documented_imports():
    files = [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md"), EXAMPLE]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    paths = {f"runner:{name}" for name in re.findall(r"\brunner\.(\w+)\b(?!\.\w)", text)}
    for module, names in re.findall(r"^from (runner[\w.]*) import (.+)$", text, re.MULTILINE):
        paths |= {f"{module}:{name}" for name in names.split(", ")}
    return sorted(paths)


def public_surface():
    presets = {group: sorted(file.stem for file in (CONF / group).glob("*.yaml")) for group in GROUPS}
    imports = documented_imports()
    named = {path: surface.resolve(path) for path in sorted({*imports, *(f"runner:{n}" for n in runner.__all__)})}
    errors = {path: kind for path, kind in named.items() if isinstance(kind, type) and issubclass(kind, Exception)}
    extended = ("Plugin", "Method", "OnlineMethod", "Scores", "Loss", "Facts", "Problem", "Rule")
    return {
        "verbs": {
            verb: {flag: list(each.choices or ()) for each in _parser(verb)._actions for flag in each.option_strings}
            for verb in ("train", *VERBS)
        },
        "presets": presets,
        "keys": [key for key in surface.keys(compose([])) if not key.startswith("rl_method.")],
        "method_keys": {
            name: [field.name for field in dataclasses.fields(compose([f"rl_method={name}"]).rl_method)]
            for name in presets["rl_method"]
        },
        "documented_imports": imports,
        "all": sorted(runner.__all__),
        "arguments": {path: surface.arguments(target) for path, target in named.items() if path not in errors},
        "bases": {
            path: [other for other, base in named.items() if base in kind.__mro__[1:]]
            for path, kind in named.items()
            if isinstance(kind, type)
        },
        # runner.compare and the like take these as **options.
        "options": {
            function.__name__: {
                name: each.default
                for name, each in inspect.signature(function).parameters.items()
                if each.kind is each.KEYWORD_ONLY
            }
            for function in (compare, export, generate)
        },
        "members": {name: surface.members(getattr(runner, name)) for name in extended},
    }


def write_json(name, value):
    """A list of plain values stays on one line."""
    text = re.sub(r"\[\n[^\[\]{}]*\]", lambda match: json.dumps(json.loads(match[0])), json.dumps(value, indent=1))
    (stored.FIXTURES / name).write_text(text + "\n", encoding="utf-8")


def write_fixtures():
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "runner", "kernels", "conf"], cwd=CHECKOUT).returncode:
        raise SystemExit(f"The code in {CHECKOUT} is not that of {RELEASE}.")
    ROOT.mkdir()
    try:
        write_runs()
        shutil.rmtree(stored.FIXTURES, ignore_errors=True)
        shutil.copytree(ROOT, stored.FIXTURES / "root", ignore=shutil.ignore_patterns(*NOISE))
        write_json("expected.json", expected_results())
        save_file(expected_logits(), stored.FIXTURES / "logits.safetensors")
        write_json("surface.json", public_surface())
    finally:
        shutil.rmtree(ROOT)


if __name__ == "__main__":
    write_fixtures()
