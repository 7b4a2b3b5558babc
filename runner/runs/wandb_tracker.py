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
    text = str(error).strip().partition("\n")[0]
    if key := os.environ.get("WANDB_API_KEY"):
        text = text.replace(key, "(hidden)")
    return f"{type(error).__name__}: {without_secrets(text)}"


class Wandb(Tracker):
    """wandb's errors share no base class with those of its service and its transport, so it catches all."""

    name = "wandb"

    def __init__(self, spec: WandbSpec) -> None:
        self.spec = spec
        self._position = 0

    def start(self, settings: dict[str, Any], folder: Path) -> None:
        self.settings, self.folder = settings, RunFolder(folder)
        try:
            self._run = self._open(self.spec.mode)
        except Exception as error:
            if self.spec.mode != "online":
                raise
            log.warning("wandb did not start (%s). The run is recorded offline instead.", cause_of(error))
            self._run = self._open("offline")
        log.info("wandb: %s", self._upload_hint() if self._run.offline else self._run.url)

    def _open(self, mode: Any) -> Any:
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
        if spec.name:
            name = f"{spec.name}/{name}" if sweep else spec.name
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
            id=self._identify(),
            resume="allow" if mode == "online" else None,
            reinit="create_new",  # a caller's own wandb run is left alone
            project=spec.project or os.environ.get("WANDB_PROJECT") or "espalier",
            entity=spec.entity,
            name=name,
            group=spec.group or (sweep and "/".join(Path(sweep).parts[-2:]).lstrip("/")),
            tags=list(spec.tags) or None,
            config=self.settings,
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
        atomic_write(file, json.dumps({"id": run_id, "position": self._position}))
        return run_id

    def _upload_hint(self) -> str:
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
