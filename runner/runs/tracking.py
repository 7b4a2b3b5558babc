"""Sends a run's metrics to wandb, TensorBoard and the plugins' trackers. Whatever fails there, training goes on."""

import io
import json
import logging
import os
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

import yaml

from runner.config.credentials import without_secrets
from runner.config.plugins import Plugins, Tracker
from runner.core.files import atomic_write
from runner.runs.folder import RunFolder
from runner.runs.recorder import Recorder
from runner.specs.outputs import TrackingSpec, WandbSpec

log = logging.getLogger(__name__)


@contextmanager
def tracking(spec: TrackingSpec, settings: dict[str, Any], recorder: Recorder, plugins: Plugins) -> Iterator[None]:
    """Start the trackers, send them each line that `recorder` writes in the block, and then finish them.

    `settings` is the run's config as plain data.
    """
    settings = without_secrets(settings)
    trackers = []
    if recorder.active:
        trackers = [*_built_in_trackers(spec), *plugins.trackers()]
    started = [tracker for tracker in trackers if _try_hook(tracker, "start", settings, recorder.folder.path)]
    working = list(started)

    def send(line: dict[str, Any]) -> None:
        """Log the line's finite values, and drop each tracker that fails at it."""
        working[:] = [tracker for tracker in working if _try_hook(tracker, "log", _finite_values(line))]

    recorder.listeners.append(send)
    succeeded = False
    try:
        yield
        succeeded = True
    finally:
        recorder.listeners.remove(send)
        for tracker in started:
            _try_hook(tracker, "finish", succeeded)


def _built_in_trackers(spec: TrackingSpec) -> list[Tracker]:
    """Return the built-in trackers that the run turns on."""
    trackers: list[Tracker] = []
    if spec.wandb is not None:
        trackers.append(Wandb(spec.wandb))
    if spec.tensorboard:
        trackers.append(TensorBoard())
    return trackers


def _try_hook(tracker: Tracker, hook: str, *arguments: Any) -> bool:
    """Call a tracker's hook, and return whether it succeeded. A failure is only a warning."""
    try:
        getattr(tracker, hook)(*arguments)
    # A service's errors share no base class with those of its client and its transport.
    except Exception as error:
        log.warning(
            "%s failed (%s). Training does not need it, and metrics.jsonl has every step.",
            tracker.name,
            _describe_error(error),
        )
        return False
    return True


class TensorBoard(Tracker):
    """The tracker that writes events to the run folder's tensorboard/."""

    def start(self, settings: dict[str, Any], folder: Path) -> None:
        """Remember the settings and the folder. The writer is created when the first line gives its step."""
        self._settings = settings
        self._folder = folder / "tensorboard"
        self._writer: Any = None

    def log(self, line: dict[str, Any]) -> None:
        """Write each value of the line as a scalar. The first call creates the writer and logs the config."""
        step = line["step"]
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # It hides what an attempt that crashed wrote for the steps that are now trained again.
            self._writer = SummaryWriter(str(self._folder), purge_step=step, flush_secs=10)
            lines = yaml.safe_dump(self._settings, sort_keys=False, allow_unicode=True).splitlines()
            self._writer.add_text("config", "\n".join(f"    {text}" for text in lines), step)
        for name in line.keys() - {"step"}:
            tag = name
            if not name.startswith("eval/"):
                tag = f"train/{name}"
            self._writer.add_scalar(tag, line[name], step)

    def finish(self, succeeded: bool) -> None:
        """Close the writer, if one was created."""
        if self._writer is not None:
            self._writer.close()


class Wandb(Tracker):
    """The tracker for Weights & Biases.

    It catches every exception, because wandb's share no base class with those of its service and its transport.
    """

    name = "wandb"

    def __init__(self, spec: WandbSpec) -> None:
        self.spec = spec
        self._position = 0  # wandb's own step, which counts the lines logged in all attempts

    def start(self, settings: dict[str, Any], folder: Path) -> None:
        """Start or resume the wandb run, and fall back to offline mode if an online one cannot start."""
        self.settings = settings
        self.folder = RunFolder(folder)
        is_new = not _wandb_file(self.folder).exists()
        try:
            self._run = self._open(self.spec.mode)
        except Exception as error:
            if self.spec.mode != "online":
                raise
            log.warning("wandb did not start (%s). The run is recorded offline instead.", _describe_error(error))
            self._run = self._open("offline")
        if self._run.offline:
            log.info("wandb: %s", self._upload_hint())
        else:
            log.info("wandb: %s", self._run.url)
        if is_new:  # a run that resumes brings along the steps up to its checkpoint
            done = max(self.folder.checkpoint_steps(), default=-1)
            for line in self.folder.read_metrics():
                if line["step"] <= done:
                    self.log(_finite_values(line))

    def _open(self, mode: Any) -> Any:
        """Start the folder's wandb run in this mode, or resume it, and return it."""
        import wandb

        if mode == "online" and wandb.run is None:
            with redirect_stderr(io.StringIO()):
                if not wandb.login(prompt=False, verify=False):  # or init would wait at a prompt for a key
                    raise PermissionError("not logged in; run `wandb login` or set WANDB_API_KEY")
        elif mode != self.spec.mode and wandb.run is None:
            wandb.teardown()  # its service holds on to the id of the run that failed to start

        spec = self.spec
        sweep = os.environ.get("ESPALIER_SWEEP")
        name = self.folder.path.name
        if spec.name and sweep:
            name = f"{spec.name}/{name}"
        elif spec.name:
            name = spec.name
        group = spec.group or None
        if sweep and not group:
            group = "/".join(Path(sweep).parts[-2:]).lstrip("/")

        settings = wandb.Settings(
            silent=True,
            console="off",
            # A remote's URL or the command line may hold a token.
            disable_git=True,
            x_disable_meta=True,
            init_timeout=spec.timeout,
            finish_timeout=spec.timeout,
            finish_timeout_raises=True,
        )
        run = wandb.init(
            mode=mode,
            dir=self.folder.path,
            id=self._load_or_create_id(),
            resume="allow" if mode == "online" else None,
            reinit="create_new",  # a caller's own wandb run is left alone
            project=spec.project or os.environ.get("WANDB_PROJECT") or "espalier",
            entity=spec.entity,
            name=name,
            group=group,
            tags=list(spec.tags) or None,
            config=self.settings,
            allow_val_change=True,  # a run may resume on other hardware
            settings=settings,
        )
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        return run

    def _load_or_create_id(self) -> str:
        """Return the id of the folder's wandb run, and set the position at which this attempt logs.

        wandb drops a line whose position goes back, so each attempt's lines come after those of the last.
        """
        file = _wandb_file(self.folder)
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))
            run_id = str(stored["id"])
            self._position = stored["position"] + len(self.folder.read_metrics())
        except (OSError, ValueError, KeyError, TypeError):
            run_id = secrets.token_hex(6)
        file.parent.mkdir(exist_ok=True)
        atomic_write(file, json.dumps({"id": run_id, "position": self._position}))
        return run_id

    def _upload_hint(self) -> str:
        """Return the advice on how to upload what was recorded offline."""
        return f"upload it with: wandb sync {shlex.quote(str(Path(self._run.dir).parent))}"

    def log(self, line: dict[str, Any]) -> None:
        """Send the line to wandb, and advance wandb's own step counter."""
        self._run.log(line, self._position, commit=True)
        self._position += 1

    def finish(self, succeeded: bool) -> None:
        """Finish the wandb run, and warn how to upload the rest if that fails."""
        hint = self._upload_hint()
        try:
            self._run.finish(0 if succeeded else 1)
        except Exception as error:
            log.warning("wandb has not received all of the run (%s); %s", _describe_error(error), hint)


def prepare_wandb_for_rewind(folder: RunFolder, step: int) -> None:
    """Keep the folder's wandb run right, before metrics.jsonl is cut back to `step` for a run of another length.

    wandb cannot take steps back. So if any are to be trained again, the next attempt starts a new wandb run.
    """
    file = _wandb_file(folder)
    lines = folder.read_metrics()
    if any(line["step"] > step for line in lines):
        file.unlink(missing_ok=True)
        return
    with suppress(OSError, ValueError, KeyError, TypeError):  # without a sound file, a new wandb run starts anyway
        stored = json.loads(file.read_text(encoding="utf-8"))
        atomic_write(file, json.dumps(stored | {"position": stored["position"] + len(lines)}))


def _wandb_file(folder: RunFolder) -> Path:
    """Return the file with the id of the folder's wandb run, and the position at which its last attempt began."""
    return folder.path / "wandb" / "run.json"


def _finite_values(line: dict[str, Any]) -> dict[str, Any]:
    """Return a line of metrics.jsonl without the values that were not finite."""
    return {name: value for name, value in line.items() if value is not None}


def _describe_error(error: Exception) -> str:
    """Return an error's type and first line, without credentials."""
    text = str(error).strip().partition("\n")[0]
    if key := os.environ.get("WANDB_API_KEY"):
        text = text.replace(key, "(hidden)")
    return f"{type(error).__name__}: {without_secrets(text)}"
