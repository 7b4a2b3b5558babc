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
from typing import Any

from runner.core.bounded_yaml import read_checked_yaml
from runner.core.console import quiet_libraries
from runner.core.errors import Refusal, did_you_mean
from runner.core.files import atomic_write_if_ours, read_json
from runner.evaluation.answers.scores import file_marks
from runner.evaluation.collect import problem_of
from runner.evaluation.entries import Entry
from runner.evaluation.verdict.ranking import is_tuned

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


def run_benchmarks(harness: Harness, entries: Sequence[Entry], *, trust_code: bool) -> Benchmarks:
    from runner.evaluation.answers.scoring import start_name
    from runner.models.trained import TrainedModel

    found, starts = Benchmarks(), dict[str, Results]()
    start_rows: dict[str, str] = {}
    for entry in (entry for entry in entries if entry.status in ("finished", "checkpoint", "model")):
        try:
            run = TrainedModel.open(entry.path, trust_code=trust_code)
            if run.saved.scalar_head:
                continue
            key = json.dumps(
                [harness.identity, file_marks(run.saved.path), trust_code and bool(run.saved.settings.plugins)]
            )
            file, name = entry.folder.path / FILE_NAME, start_name(run)
            stored: dict[str, Any] = {}
            with suppress(Refusal):
                stored = read_json(file)
            if stored.get("key") != key:
                log.info("Running lm-eval on %s", entry.name)
                stored = {"key": key, "trained": harness.evaluate(run.load, run.tokenizer)}
                stored["start"] = name and (starts.get(name) or harness.evaluate(run.load_start, run.tokenizer))
                if entry.status == "finished":
                    with suppress(OSError):
                        atomic_write_if_ours(file, json.dumps(stored), r'\{"key": ')
        except Exception as error:
            found.notes.append(f"No benchmarks for {entry.name}. {problem_of(error)}")
            continue
        found.models[entry.name] = stored["trained"]
        if name:
            starts[name], start_rows[name] = stored["start"], "start" if is_tuned(entry, name) else "untrained"
    for name, results in starts.items():
        found.models[start_rows[name] + (f" ({Path(name).name})" if len(starts) > 1 else "")] = results
    if harness.limit:
        found.notes.append(f"The benchmarks are of the first {harness.limit} examples of each task.")
    return found
