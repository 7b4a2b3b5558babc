"""What both engines are given, and what happens before and after either one trains."""

import importlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from runner.config.schema import RunConfig
from runner.data.prepare import PreparedData, prepare
from runner.data.tokenizer import load_tokenizer
from runner.engines.state import TrainingState
from runner.engines.world import World
from runner.errors import RunInterrupted
from runner.models.start import Start, find_start
from runner.plugins import Hooks
from runner.runs.checkpoints import newest_checkpoint, prune_checkpoints, write_checkpoint
from runner.runs.folder import RunFolder, remove_folder, whole_folder
from runner.runs.model_card import write_model_card
from runner.runs.recorder import Recorder
from runner.runs.result import summarize
from runner.runs.stopping import stop
from runner.runs.tracking import tracking

log = logging.getLogger(__name__)

# Each has `train(job)`.
ENGINES = {"packed": "runner.engines.packed.loop", "trl": "runner.engines.trl.train"}


@dataclass
class Job:
    config: RunConfig
    world: World
    folder: RunFolder
    start: Start
    tokenizer: Any
    data: PreparedData
    total_steps: int
    recorder: Recorder
    hooks: Hooks

    def evaluates_at(self, step: int) -> bool:
        every = self.config.train.eval_every
        return len(self.data.eval) > 0 and (step in (0, self.total_steps) or (every > 0 and step % every == 0))

    def saves_at(self, step: int) -> bool:
        return self.config.train.save_every > 0 and step % self.config.train.save_every == 0

    def seed_step(self, step: int) -> None:
        """Dropout and TRL's sampling depend on seed and step alone, so a checkpoint needs no generator state."""
        torch.manual_seed(
            int(np.random.SeedSequence([self.config.train.seed, step, self.world.rank]).generate_state(1)[0])
        )

    def resume(self, state: TrainingState) -> tuple[int, Any]:
        """Loads the newest good checkpoint. Returns the steps done, which may be 0 or all, and their `extra`.

        Every process calls it, before anything is recorded. Unless it returns 0, that step's evaluation is on record.
        From here on a signal waits for `finish_step`.
        """
        checkpoint = self.world.gather(newest_checkpoint(self.folder) if self.world.is_first else None)[0]
        done, extra = (0, None) if checkpoint is None else (checkpoint.step, checkpoint.extra)
        if checkpoint is not None:
            state.restore(checkpoint)
            log.info("Resuming after step %d of %d, from %s", done, self.total_steps, checkpoint.path)
        if self.world.is_first:
            self.folder.rewind(done)
            if (recorded := sum("loss" in line for line in self.folder.read_metrics())) != done:
                log.warning("metrics.jsonl has %d of the %d steps done, so result.json will be off.", recorded, done)
        stop.deferred = True
        return done, extra

    def finish_step(self, step: int, state: TrainingState, extra: Callable[[], Any] = lambda: None) -> None:
        """Every process calls it once the step's metrics and evaluation are recorded. `extra` gives JSON.

        Saves a checkpoint when one is due. If any process has had a signal, saves and raises RunInterrupted.
        """
        signalled, is_last = any(self.world.gather(bool(stop.received))), step == self.total_steps
        # The last step's checkpoint guards the whole run against a failure while final/ is written.
        if signalled or self.saves_at(step) or (is_last and self.config.train.save_every > 0):
            self._save_checkpoint(step, state, extra())
        if signalled and not is_last:
            raise RunInterrupted(f"The run was stopped after step {step} of {self.total_steps}.")

    def _save_checkpoint(self, step: int, state: TrainingState, extra: Any) -> None:
        if self.world.is_first:
            path = write_checkpoint(self.folder, step, state.export(), extra)
            log.debug("Saved %s", path)
            if step < self.total_steps or self.saves_at(step):  # otherwise it goes again when the run has finished
                prune_checkpoints(self.folder, self.config.train.keep_checkpoints)
                self.hooks.saved(path)
        else:
            for _ in state.export():  # gathering a sharded tensor takes every process
                pass
        self.world.barrier()

    def save_final(self, model: Any, state_dict: dict[str, Any] | None = None) -> None:
        """Every process calls it. A sharded model's first process passes the gathered weights."""
        if self.world.is_first:
            with whole_folder(self.folder.final) as folder:
                options = {"selected_adapters": ["default"]} if hasattr(model, "peft_config") else {}
                model.save_pretrained(folder, state_dict=state_dict, **options)
                self.tokenizer.save_pretrained(folder)
                write_model_card(folder, self.config)
            self.hooks.saved(self.folder.final)
            if self.config.qat.enabled:
                from runner.models.qat import save_converted

                with whole_folder(self.folder.quantized) as folder:
                    save_converted(self.config, self.start, self.folder.final, folder)
                    self.tokenizer.save_pretrained(folder)
        self.world.barrier()


def count_steps(config: RunConfig, data: PreparedData) -> int:
    if config.train.max_steps is not None:
        return config.train.max_steps
    assert data.steps_per_epoch is not None, "a rule refuses a stream without max_steps"
    return math.ceil(round(config.train.epochs * data.steps_per_epoch, 6)) * config.rl_method.updates_per_batch


def open_job(config: RunConfig, folder: RunFolder, world: World) -> Job:
    tokenizer = load_tokenizer(config.model)
    data = prepare(config, tokenizer)
    total_steps = count_steps(config, data)
    recorder = Recorder(folder, total_steps, active=world.is_first)
    hooks = Hooks(config)
    recorder.listeners.append(hooks.step_finished)
    return Job(config, world, folder, find_start(config), tokenizer, data, total_steps, recorder, hooks)


def run_job(config: RunConfig, folder: RunFolder, world: World) -> None:
    world.reset_peak_memory()
    job = open_job(config, folder, world)
    shown = set(job.data.notes)
    with tracking(config, job.recorder):
        importlib.import_module(ENGINES[config.engine.name]).train(job)
    for note in job.data.notes:  # a stream's counts are known only now
        if note not in shown:
            log.info("%s", note)
    peak_memory_mib = world.peak_memory_mib()
    if world.is_first:
        result = summarize(folder, config, "finished", peak_memory_mib=peak_memory_mib)
        job.hooks.training_finished(result)
        folder.write_result(result)
        if not job.saves_at(job.total_steps):
            remove_folder(folder.checkpoint(job.total_steps))
