"""A plugin that makes something go wrong at a chosen step, once, in whichever process trains."""

import json
import os
import resource
import signal
import time
from pathlib import Path

import torch

from runner.config.plugins import Plugin
from runner.core.signals import stop

FAULTS = "plugins=['tests.support.faults:Faults']"
PATIENCE = 300


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)
    return value


def _beside(run, suffix):
    return Path(f"{run}.{suffix}")


def plan_fault(run, step, action):
    """`action` is a signal's name, or one of the methods of Faults. It happens once that step is recorded."""
    Path(run).parent.mkdir(parents=True, exist_ok=True)
    _beside(run, "fault").write_text(json.dumps([step, action]))


def wait_for_hold(run):
    """Returns the id of the first process, which stays where it is until a signal reaches it."""
    held = _beside(run, "held")
    return int(wait_until(lambda: held.exists() and held.read_text(), "the run to reach its step"))


class Faults(Plugin):
    def setup(self, config):
        self.run, self.in_forward = config.output_dir, lambda: None

    def model_loaded(self, model):
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: self.in_forward())

    def saved(self, path):
        with _beside(self.run, "saved").open("a") as file:
            print(path.name, file=file)

    def training_finished(self, result):
        _beside(self.run, "sweep").write_text(os.environ.get("ESPALIER_SWEEP", ""))

    def step_finished(self, line):
        planned = _beside(self.run, "fault")
        if planned.exists() and (fault := json.loads(planned.read_text()))[0] == line["step"]:
            planned.unlink()
            signal.raise_signal(signal.Signals[fault[1]]) if fault[1].startswith("SIG") else getattr(self, fault[1])()

    def hold(self):
        _beside(self.run, "held").write_text(str(os.getpid()))
        wait_until(lambda: stop.received, "a signal")

    def crash(self):
        self.in_forward = lambda: {}["the planned crash"]

    def exhaust_memory(self):
        self.in_forward = lambda: torch.empty(2**60, dtype=torch.uint8)

    def limit_file_size(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
