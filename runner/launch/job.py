"""Runs one job of a sweep, in its own process here or on a cluster's node: it trains, and then scores the result."""

import gc
import json
import logging
import os
import signal
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from runner.config.credentials import credential_variables, redacted, restored
from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.storage import load_config, to_yaml
from runner.core.console import logging_to
from runner.core.errors import Refusal, RunFailed, RunInterrupted
from runner.core.files import atomic_write, read_json
from runner.core.python_inputs import copy_inputs, relocated
from runner.core.redaction import without_credentials
from runner.core.signals import SIGNALS, stop
from runner.evaluation.answers.collect import score_job
from runner.evaluation.options import ScoringOptions
from runner.launch.failures import user_facing_error
from runner.launch.nodes import find_node
from runner.launch.run import run
from runner.launch.worker import exit_when_stdin_closes
from runner.runs.folder import RunFolder, is_finished

log = logging.getLogger("runner.launch.job")

OUTCOME = "outcome.json"


@dataclass(frozen=True)
class JobSpec:
    """A sweep's settings for one job, beside its config: the expected inputs, and how to score the result."""

    inputs: dict[str, str] = field(default_factory=dict)  # the data and the weights that it was checked with
    scoring: ScoringOptions | None = None
    shared: str | None = None  # a folder for what all jobs have in common


def job_credentials(config: RunConfig, terms: JobSpec) -> dict[str, str]:
    """Return, as environment variables, the credentials that are redacted from a job's request files."""
    return credential_variables(asdict(config)) | credential_variables(asdict(terms))


def write_request(folder: Path, config: RunConfig, terms: JobSpec) -> None:
    """Write a job's config and spec into `folder`, and put its credentials in `os.environ` for it to inherit."""
    os.environ.update(job_credentials(config, terms))
    atomic_write(folder / "config.yaml", to_yaml(config))
    atomic_write(folder / "terms.json", json.dumps(redacted(asdict(terms))))


def write_lasting_request(folder: Path, config: RunConfig, terms: JobSpec) -> None:
    """Write a request with its own copy of the rows and functions from Python.

    A cluster's node cannot read this machine's temporary folder, and its job may outlive this process.
    """
    copy_inputs([asdict(config), asdict(terms)], folder)
    write_request(folder, config, terms)


def read_request(folder: Path) -> tuple[RunConfig, JobSpec]:
    """Read a job's config and spec from `folder`, restore their credentials, and import the plugins."""
    config = load_config(folder / "config.yaml")
    stored = {}
    if (folder / "terms.json").exists():
        stored = relocated(restored(read_json(folder / "terms.json")), folder)
    if stored.get("scoring"):
        stored["scoring"] = ScoringOptions.from_dict(stored["scoring"])
    return Plugins(config.plugins).bind(config), JobSpec(**stored)


def train_and_score(config: RunConfig, terms: JobSpec, *, isolated: bool = False) -> None:
    """Train and score a job. One with `train.pause_at` is done once that step is saved and scored."""
    folder = RunFolder(Path(str(config.output_dir)))
    pause = config.train.pause_at

    def has_paused() -> bool:
        """True if the step to pause at, or a later one, has been saved."""
        return pause is not None and any(step >= pause for step in folder.checkpoint_steps())

    def has_same_length() -> bool:
        """True if the stored run has this job's length. Otherwise it must be launched, even to pause at once."""
        stored = folder.read_config().train
        return (stored.max_steps, stored.epochs) == (config.train.max_steps, config.train.epochs)

    try:
        if not (has_paused() and has_same_length()):
            run(config, isolated=isolated, inputs=terms.inputs)
    except RunInterrupted:
        if stop.received or not has_paused():
            raise

    if terms.scoring is None or not find_node(config.hardware).is_first:
        return
    shared_folder = None
    if terms.shared:
        shared_folder = Path(terms.shared)
    gc.collect()  # the model that was trained is tied into cycles, and scoring needs its memory
    try:
        with logging_to(folder.log_file), stop.interruptible():
            score_job(folder, terms.scoring, pause, shared_folder)
    except (Exception, KeyboardInterrupt) as error:
        if pause is not None or not is_finished(folder):  # otherwise the closing comparison tries again, and says why
            raise user_facing_error(error, folder) from error


def _collect_warnings() -> list[str]:
    """Install a logging hook, and return the list to which it appends this package's warnings from now on.

    The sweep needs them because a job's output is not shown while other jobs run.
    """
    warnings: list[str] = []
    make_record = logging.getLogRecordFactory()

    def collect(*arguments: Any, **options: Any) -> logging.LogRecord:
        """Make a log record as before, and keep its message if it is one of our warnings."""
        record = make_record(*arguments, **options)
        if record.levelno >= logging.WARNING and record.name.startswith("runner."):
            warnings.append(without_credentials(record.getMessage()))
        return record

    logging.setLogRecordFactory(collect)
    return warnings


def main(request: Path) -> int:
    """Run the job in the folder `request` on this machine, and write its outcome there for the sweep."""
    exit_when_stdin_closes()
    outcome: dict[str, Any] = {"warnings": _collect_warnings(), "error": None, "stopped": False}
    folder = RunFolder(Path(str(load_config(request / "config.yaml").output_dir)))
    try:
        with stop.listening(afterwards=signal.SIG_IGN):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            with suppress(OSError):  # the run says why it cannot write there
                folder.path.mkdir(parents=True, exist_ok=True)
                os.dup2(os.open(folder.log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), 2)
            train_and_score(*read_request(request))
    except (Refusal, RunFailed, KeyboardInterrupt) as error:
        shown = user_facing_error(error, folder)
        outcome |= {"error": without_credentials(str(shown)), "stopped": isinstance(shown, RunInterrupted)}
    atomic_write(request / OUTCOME, json.dumps(outcome))
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
