"""What both engines are given, and what happens before and after either one trains."""

import importlib
import logging
import math
from dataclasses import dataclass
from typing import Any

from runner.config.schema import RunConfig
from runner.data.prepare import PreparedData, prepare
from runner.data.tokenizer import load_tokenizer
from runner.engines.world import World
from runner.models.start import Start, find_start
from runner.plugins import Hooks
from runner.runs.folder import RunFolder, whole_folder
from runner.runs.model_card import write_model_card
from runner.runs.recorder import Recorder
from runner.runs.result import summarize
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

    def save_final(self, model: Any, state_dict: dict[str, Any] | None = None) -> None:
        """Every process calls it. A sharded model's first process passes the gathered weights."""
        if self.world.is_first:
            with whole_folder(self.folder.final) as folder:
                options = {"selected_adapters": ["default"]} if hasattr(model, "peft_config") else {}
                model.save_pretrained(folder, state_dict=state_dict, **options)
                self.tokenizer.save_pretrained(folder)
                write_model_card(folder, self.config)
            self.hooks.saved(self.folder.final)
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
