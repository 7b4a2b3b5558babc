"""`compare --tasks`: runs lm-eval's benchmarks on each run and on the model that it started from."""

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
from runner.core.installation import extra_command
from runner.evaluation.answers.collect import describe_failure
from runner.evaluation.entries import Entry, has_tuned_start, start_label
from runner.evaluation.measures.scores import file_stamps, may_have_wrong_start

if TYPE_CHECKING:
    from runner.models.trained import TrainedModel

log = logging.getLogger(__name__)

FILE_NAME = "benchmarks.json"
FILE_OPENING = r'\{"key": '  # tells our file from a user's of the same name
BATCH_SIZE = 8

Results = dict[str, list[float | None]]  # for each TASK/METRIC, its value and its standard error


@dataclass
class Benchmarks:
    """The benchmark results of all the models of a comparison."""

    models: dict[str, Results] = field(default_factory=dict)  # by the model's name in the tables
    notes: list[str] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        """Return every TASK/METRIC that some model has."""
        return list(dict.fromkeys(column for results in self.models.values() for column in results))

    def cell(self, model: str, column: str) -> str:
        """Format a model's result as `value ± error`, or return an empty string if the model has none."""
        value, error = self.models[model].get(column, (None, None))
        if value is None:
            return ""
        if error is None:
            return f"{value:.3f}"
        return f"{value:.3f} ± {error:.3f}"


class Harness:
    """Runs the named tasks of lm-eval on a model."""

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        """Look up the tasks, and refuse if lm-eval is not installed or a task does not exist.

        Each of `names` is a comma-separated list of lm-eval task names or paths of task YAML files.
        """
        if find_spec("lm_eval") is None:
            raise Refusal(f"--tasks needs lm-eval, which is not installed. Run: {extra_command('eval')}")
        quiet_libraries()
        from lm_eval.tasks import TaskManager

        names = [name.strip() for name in ",".join(names).split(",") if name.strip()]
        files = _find_task_files(names)
        self.manager = TaskManager(include_defaults=len(files) < len(names))  # reading its own takes seconds
        for name in names:
            if name not in files and name not in self.manager.all_tasks:
                hint = did_you_mean(name, self.manager.all_tasks)
                raise Refusal(
                    f"lm-eval has no task {name}.{hint} `lm-eval ls tasks` lists them; a YAML file works too."
                )

        self.names = [str(files.get(name, name)) for name in names]
        self.limit = limit  # on the examples of each task
        # Stored results hold for as long as this stays the same.
        self.identity = [self.names, limit, version("lm_eval"), [file_stamps(file) for file in files.values()]]

    def evaluate(self, load: Callable[[], Any], tokenizer: Any) -> Results:
        """Load a model with `load`, run the tasks on it, free its memory, and return the results."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        with redirect_stderr(StringIO()):  # its progress bars
            model = HFLM(load().eval(), tokenizer=tokenizer, backend="causal", batch_size=BATCH_SIZE)
            output = simple_evaluate(
                model, tasks=self.names, limit=self.limit, task_manager=self.manager, log_samples=False
            )
        del model
        gc.collect()
        return _parse_results(output["results"])


@dataclass(frozen=True)
class _StartResults:
    """A model that some of the runs started from, with its results."""

    name: str
    label: str  # in the tables: start or untrained
    first_run: str
    results: Results


def run_benchmarks(harness: Harness, entries: Sequence[Entry], *, trust_code: bool) -> Benchmarks:
    """Benchmark each language model and each distinct start, and return the results. A failure becomes a note."""
    from runner.evaluation.answers.scoring import start_identity, start_name
    from runner.models.trained import TrainedModel

    benchmarks = Benchmarks()
    starts: dict[str, _StartResults] = {}  # by identity
    for entry in entries:
        if entry.status not in ("finished", "checkpoint", "model"):
            continue
        try:
            run = TrainedModel.open(entry.path, trust_code=trust_code)
            if run.saved.scalar_head:
                continue
            results = _read_or_evaluate(harness, entry, run, starts, trust_code=trust_code)
            benchmarks.models[entry.name] = results["trained"]
            if run.knows_start:
                identity = results.get("start_identity") or start_identity(run)  # an earlier release stored none
                name = start_name(run)
                label = start_label(has_tuned_start(entry, name))
                starts.setdefault(identity, _StartResults(Path(name).name, label, entry.name, results["start"]))
        except Exception as error:
            benchmarks.notes.append(f"No benchmarks for {entry.name}. {describe_failure(error)}")

    names = [start.name for start in starts.values()]
    for start in starts.values():  # named as in the ranking, whose rows these results join
        if len(starts) == 1:
            benchmarks.models[start.label] = start.results
        elif names.count(start.name) == 1:
            benchmarks.models[f"{start.label} ({start.name})"] = start.results
        else:
            benchmarks.models[f"{start.label} (start of {start.first_run})"] = start.results
    if harness.limit:
        benchmarks.notes.append(f"The benchmarks are of the first {harness.limit} examples of each task.")
    return benchmarks


def _read_or_evaluate(
    harness: Harness, entry: Entry, run: "TrainedModel", starts: dict[str, _StartResults], *, trust_code: bool
) -> dict[str, Any]:
    """Return the benchmark results of a run and its start, from benchmarks.json or else by running lm-eval.

    A start that is already in `starts` is not evaluated again. A finished run's new results are stored.
    """
    from runner.evaluation.answers.scoring import start_identity

    uses_plugins = trust_code and bool(run.saved.resolved.plugins)
    key = json.dumps([harness.identity, file_stamps(run.saved.path), uses_plugins])
    file = entry.folder.path / FILE_NAME
    with suppress(Refusal):
        stored = read_json(file)
        if stored.get("key") == key and not may_have_wrong_start(stored, entry.folder):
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
            atomic_write_if_ours(file, json.dumps(results), FILE_OPENING)
    return results


def _find_task_files(names: Sequence[str]) -> dict[str, Path]:
    """Return the path of each name that is a YAML file, and refuse one that is missing or cannot be read safely."""
    files = {name: Path(name).expanduser().resolve() for name in names if name.lower().endswith((".yaml", ".yml"))}
    for name, file in files.items():
        if not file.is_file():
            raise Refusal(f"--tasks {name}: there is no such file.")
    for file in files.values():
        read_checked_yaml(file)  # lm-eval reads it without limits
    return files


def _parse_results(by_task: dict[str, dict[str, Any]]) -> Results:
    """Return the numbers in lm-eval's results, where a task's keys are `METRIC,FILTER` and `METRIC_stderr,FILTER`."""
    results: Results = {}
    for task, values in by_task.items():
        for key, value in values.items():
            metric, comma, filter_name = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            column = f"{task}/{metric}"
            if filter_name != "none":
                column += f"/{filter_name}"
            error = values.get(f"{metric}_stderr,{filter_name}")
            if isinstance(error, int | float):
                results[column] = [float(value), float(error)]
            else:
                results[column] = [float(value), None]
    return results
