"""`compare --tasks`: lm-eval's benchmarks, for each run and the model that it started from."""

import gc
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.core.bounded_yaml import read_checked_yaml
from runner.core.console import quiet_libraries
from runner.core.errors import Refusal, did_you_mean
from runner.core.files import atomic_write_if_ours, read_json
from runner.evaluation.answers.scores import file_marks, may_be_of_another_start
from runner.evaluation.collect import problem_of
from runner.evaluation.entries import Entry
from runner.evaluation.verdict.ranking import is_tuned

if TYPE_CHECKING:
    from runner.models.trained import TrainedModel

log = logging.getLogger(__name__)

FILE_NAME = "benchmarks.json"
BATCH_SIZE = 8

Results = dict[str, list[float | None]]  # for each TASK/METRIC, its value and its standard error


@dataclass
class Benchmarks:
    models: dict[str, Results] = field(default_factory=dict)  # by the model's name in the tables
    notes: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for results in self.models.values() for column in results))

    def cell(self, model: str, column: str) -> str:
        value, error = self.models[model].get(column, (None, None))
        return "" if value is None else f"{value:.3f}" + ("" if error is None else f" ± {error:.3f}")


class Harness:
    """The named tasks. A name is one of lm-eval's, or the path of a task's YAML file."""

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        if find_spec("lm_eval") is None:
            raise Refusal("--tasks needs an extra: in the checkout, run pip install '.[eval]'")
        quiet_libraries()
        from lm_eval.tasks import TaskManager

        self.limit, self.names = limit, [name.strip() for text in names for name in text.split(",") if name.strip()]
        file_names = [name for name in self.names if name.lower().endswith((".yaml", ".yml"))]
        files = {name: Path(name).expanduser().resolve() for name in file_names}
        for name in (name for name, file in files.items() if not file.is_file()):
            raise Refusal(f"--tasks {name}: there is no such file.")
        for file in files.values():
            read_checked_yaml(file)  # lm-eval reads it without limits
        self.manager = TaskManager(include_defaults=len(files) < len(self.names))  # reading its own takes seconds
        for name in (name for name in self.names if name not in files and name not in self.manager.all_tasks):
            hint = did_you_mean(name, self.manager.all_tasks)
            raise Refusal(f"lm-eval has no task {name}.{hint} `lm-eval ls tasks` lists them; a YAML file works too.")
        self.names = [str(files.get(name, name)) for name in self.names]
        self.identity = [self.names, limit, version("lm_eval"), [file_marks(file) for file in files.values()]]

    def evaluate(self, load: Callable[[], Any], tokenizer: Any) -> Results:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        with redirect_stderr(StringIO()):  # its progress bars
            model = HFLM(load().eval(), tokenizer=tokenizer, backend="causal", batch_size=BATCH_SIZE)
            found = simple_evaluate(
                model, tasks=self.names, limit=self.limit, task_manager=self.manager, log_samples=False
            )
        del model
        gc.collect()
        results: Results = {}
        for task, values in found["results"].items():
            for key, value in values.items():
                metric, comma, kind = key.partition(",")
                if comma and not metric.endswith("_stderr") and isinstance(value, int | float):
                    error = values.get(f"{metric}_stderr,{kind}")
                    column = f"{task}/{metric}" + ("" if kind == "none" else f"/{kind}")
                    results[column] = [float(value), float(error) if isinstance(error, int | float) else None]
        return results


@dataclass(frozen=True)
class _Start:
    """A model that some of the runs started from, with its results."""

    name: str
    label: str  # in the tables: start or untrained
    first_run: str
    results: Results


def _results_of(
    harness: Harness, entry: Entry, run: "TrainedModel", starts: dict[str, _Start], *, trust_code: bool
) -> dict[str, Any]:
    """Return the results of a run and of its start, from its folder if they are there. `starts` is by identity."""
    from runner.evaluation.answers.scoring import start_identity

    key = json.dumps([harness.identity, file_marks(run.saved.path), trust_code and bool(run.saved.resolved.plugins)])
    file = entry.folder.path / FILE_NAME
    with suppress(Refusal):
        stored = read_json(file)
        if stored.get("key") == key and not may_be_of_another_start(stored, entry.folder):
            return stored

    log.info("Running lm-eval on %s", entry.name)
    results = {"key": key, "trained": harness.evaluate(run.load, run.tokenizer), "start": "", "start_identity": ""}
    if run.knows_start:
        identity = start_identity(run)
        results["start_identity"] = identity
        if identity in starts:
            results["start"] = starts[identity].results
        else:
            results["start"] = harness.evaluate(run.load_start, run.tokenizer)
    if entry.status == "finished":
        with suppress(OSError):
            atomic_write_if_ours(file, json.dumps(results), r'\{"key": ')
    return results


def run_benchmarks(harness: Harness, entries: Sequence[Entry], *, trust_code: bool) -> Benchmarks:
    """Return the results of each model that writes text, followed by those of the models that they started from."""
    from runner.evaluation.answers.scoring import start_identity, start_name
    from runner.models.trained import TrainedModel

    found = Benchmarks()
    starts: dict[str, _Start] = {}
    for entry in entries:
        if entry.status not in ("finished", "checkpoint", "model"):
            continue
        try:
            run = TrainedModel.open(entry.path, trust_code=trust_code)
            if run.saved.scalar_head:
                continue
            results = _results_of(harness, entry, run, starts, trust_code=trust_code)
            found.models[entry.name] = results["trained"]
            if run.knows_start:
                identity = results.get("start_identity") or start_identity(run)  # an earlier release stored none
                name = start_name(run)
                label = "start" if is_tuned(entry, name) else "untrained"
                starts.setdefault(identity, _Start(Path(name).name, label, entry.name, results["start"]))
        except Exception as error:
            found.notes.append(f"No benchmarks for {entry.name}. {problem_of(error)}")

    names = [start.name for start in starts.values()]
    for start in starts.values():  # named as in the ranking, whose rows these results join
        if len(starts) == 1:
            found.models[start.label] = start.results
        elif names.count(start.name) == 1:
            found.models[f"{start.label} ({start.name})"] = start.results
        else:
            found.models[f"{start.label} (start of {start.first_run})"] = start.results
    if harness.limit:
        found.notes.append(f"The benchmarks are of the first {harness.limit} examples of each task.")
    return found
