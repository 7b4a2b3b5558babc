"""The tracker for Weights & Biases."""

import io
import json
import logging
import os
import secrets
import shlex
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from runner.config.credentials import without_secrets
from runner.config.plugins import Tracker
from runner.core.files import atomic_write
from runner.runs.folder import RunFolder
from runner.specs.outputs import WandbSpec

log = logging.getLogger(__name__)


def cause_of(error: Exception) -> str:
    """Return an error's type and first line, without credentials."""
    text = str(error).strip().partition("\n")[0]
    if key := os.environ.get("WANDB_API_KEY"):
        text = text.replace(key, "(hidden)")
    return f"{type(error).__name__}: {without_secrets(text)}"


class Wandb(Tracker):
    """The tracker for Weights & Biases.

    It catches every exception, because wandb's share no base class with those of its service and its transport.
    """

    name = "wandb"

    def __init__(self, spec: WandbSpec) -> None:
        self.spec = spec
        self._position = 0  # wandb's own step, which counts the lines logged in all attempts

    def start(self, settings: dict[str, Any], folder: Path) -> None:
        self.settings = settings
        self.folder = RunFolder(folder)
        try:
            self._run = self._open(self.spec.mode)
        except Exception as error:
            if self.spec.mode != "online":
                raise
            log.warning("wandb did not start (%s). The run is recorded offline instead.", cause_of(error))
            self._run = self._open("offline")
        if self._run.offline:
            log.info("wandb: %s", self._upload_hint())
        else:
            log.info("wandb: %s", self._run.url)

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
        file = self.folder.path / "wandb" / "run.json"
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
        self._run.log(line, self._position, commit=True)
        self._position += 1

    def finish(self, succeeded: bool) -> None:
        hint = self._upload_hint()
        try:
            self._run.finish(0 if succeeded else 1)
        except Exception as error:
            log.warning("wandb has not received all of the run (%s); %s", cause_of(error), hint)
