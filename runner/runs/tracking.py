"""Sends a run's metrics to wandb. Whatever goes wrong there, training goes on."""

import dataclasses
import io
import json
import logging
import os
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

from runner.config.schema import RunConfig
from runner.config.storage import without_secrets
from runner.runs.folder import RunFolder, write_whole
from runner.runs.recorder import Recorder

log = logging.getLogger(__name__)


@contextmanager
def tracking(config: RunConfig, recorder: Recorder) -> Iterator[None]:
    tracker = Tracker(config, recorder.folder) if config.wandb.mode != "disabled" and recorder.active else None
    if tracker is None or not tracker.start():
        yield
        return
    recorder.listeners.append(tracker.send)
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        recorder.listeners.remove(tracker.send)
        tracker.finish(exit_code)


def _cause(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    if key := os.environ.get("WANDB_API_KEY"):
        text = text.replace(key, "(hidden)")
    return f"{type(error).__name__}: {without_secrets(text)}"


class Tracker:
    """wandb's errors share no base class with those of its service and its transport, so it catches all."""

    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        self.config, self.folder = config, folder
        self._run: Any = None
        self._position = 0
        self._is_broken = False

    def start(self) -> bool:
        for mode in dict.fromkeys([self.config.wandb.mode, "offline"]):
            try:
                self._run = self._open(mode)
            except Exception as error:
                way_on = "The run is recorded offline instead" if mode == "online" else "Training goes on without it"
                log.warning("wandb did not start (%s). %s.", _cause(error), way_on)
            else:
                log.info("wandb: %s", self._upload_hint() if self._run.offline else self._run.url)
                return True
        return False

    def _open(self, mode: Any) -> Any:
        import wandb

        if mode == "online" and wandb.run is None:
            with redirect_stderr(io.StringIO()):
                if not wandb.login(prompt=False, verify=False):  # or init would wait at a prompt for a key
                    raise PermissionError("not logged in; run `wandb login` or set WANDB_API_KEY")
        elif mode != self.config.wandb.mode and wandb.run is None:
            wandb.teardown()  # its service holds on to the id of the run that failed to start
        section, sweep = self.config.wandb, os.environ.get("ESPALIER_SWEEP")
        name = self.folder.path.name
        if section.name:
            name = f"{section.name}/{name}" if sweep else section.name
        settings = wandb.Settings(
            silent=True,
            console="off",
            # A remote's URL or the command line may hold a token.
            disable_git=True,
            x_disable_meta=True,
            init_timeout=section.timeout,
            finish_timeout=section.timeout,
            finish_timeout_raises=True,
        )
        run = wandb.init(
            mode=mode,
            dir=self.folder.path,
            id=self._identify(),
            resume="allow" if mode == "online" else None,
            reinit="create_new",  # a caller's own wandb run is left alone
            project=section.project or os.environ.get("WANDB_PROJECT") or "espalier",
            entity=section.entity,
            name=name,
            group=section.group or (sweep and "/".join(Path(sweep).parts[-2:]).lstrip("/")),
            tags=section.tags or None,
            config=without_secrets(dataclasses.asdict(self.config)),
            allow_val_change=True,  # a run may resume on other hardware
            settings=settings,
        )
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        return run

    def _identify(self) -> str:
        """The folder's one id. wandb drops a line that goes back, so each attempt's come after the last one's."""
        file = self.folder.path / "wandb" / "run.json"
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))
            run_id, self._position = str(stored["id"]), stored["position"] + len(self.folder.read_metrics())
        except (OSError, ValueError, KeyError, TypeError):
            run_id = secrets.token_hex(6)
        file.parent.mkdir(exist_ok=True)
        write_whole(file, json.dumps({"id": run_id, "position": self._position}))
        return run_id

    def _upload_hint(self) -> str:
        return f"upload it with: wandb sync {shlex.quote(str(Path(self._run.dir).parent))}"

    def send(self, line: dict[str, Any]) -> None:
        if self._is_broken:
            return
        try:
            self._run.log({key: value for key, value in line.items() if value is not None}, self._position, commit=True)
        except Exception as error:
            self._is_broken = True
            log.warning("wandb failed (%s). Training goes on, and metrics.jsonl has every step.", _cause(error))
        self._position += 1

    def finish(self, exit_code: int) -> None:
        hint = self._upload_hint()
        try:
            self._run.finish(exit_code)
        except Exception as error:
            log.warning("wandb has not received all of the run (%s); %s", _cause(error), hint)
