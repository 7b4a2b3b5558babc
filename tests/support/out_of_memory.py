"""A plugin that makes one process run out of memory, and workers that start quickly enough to try many places."""

import json
import multiprocessing
import os
import socket
import sys
import traceback
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from runner.config.plugins import Plugin
from runner.engines.recovery import Recovery
from runner.launch import worker
from runner.launch.failures import first_failure
from runner.launch.forkserver import PRELOADED
from runner.launch.torchrun import worker_environment

SHORT_OF_MEMORY = "plugins=['tests.support.out_of_memory:ShortOfMemory']"
PATIENCE = 300


def plan_shortage(run, place, *, ranks=(1,), done=2, above=None):
    """Has the run's processes `ranks` run out of memory once `done` steps are done.

    `place` is "forward", "backward", "update" or the name of a function that the forward pass is called from. It
    happens once, or with `above` in every pass of more tokens. The run must have the plugin SHORT_OF_MEMORY.
    """
    Path(run).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{run}.shortage").write_text(json.dumps([place, ranks, done, above]))


def end_shortage(run):
    Path(f"{run}.shortage").unlink()


def shortages(run):
    """How often a process of the run has run out of memory."""
    return len(_lines(run, "raised"))


def steps_taken(run):
    """The steps of all attempts, in which one that was lost stands twice."""
    return list(map(int, _lines(run, "steps")))


def _lines(run, suffix):
    path = Path(f"{run}.{suffix}")
    return path.read_text().split() if path.exists() else []


def _append(run, suffix, value):
    with Path(f"{run}.{suffix}").open("a") as file:
        print(value, file=file)


class ShortOfMemory(Plugin):
    """For worker processes only, as it leaves its hooks behind."""

    place = None

    def setup(self, config):
        self.run, self.rank, self.done, self.tokens = config.output_dir, os.environ.get("RANK", "0"), 0, 0
        planned = Path(f"{self.run}.shortage")
        if not planned.exists():
            return
        place, ranks, self.first_step, self.above = json.loads(planned.read_text())
        if int(self.rank) not in ranks or (self.above is None and self.rank in _lines(self.run, "raised")):
            return
        self.place = place
        track, record_step = Recovery.track, Recovery.record_step

        def tracking(recovery, state, done, feed_state):
            self.done = done
            track(recovery, state, done, feed_state)

        def recording(recovery, step, metrics):
            self.done = step
            record_step(recovery, step, metrics)

        Recovery.track, Recovery.record_step = tracking, recording
        if place == "update":
            register_optimizer_step_post_hook(self.in_update)

    def model_loaded(self, model):
        if self.place is None:
            return
        model.get_input_embeddings().register_forward_pre_hook(self.in_forward)
        if self.place == "backward":  # when the upper layers' gradients are already on their way
            model.model.layers[0].mlp.register_forward_hook(self.before_backward)

    def step_finished(self, line):
        if "loss" in line:
            _append(self.run, "steps", line["step"])

    def is_due(self):
        return self.done >= self.first_step and (self.above is None or self.tokens > self.above)

    def fail(self, *_):
        _append(self.run, "raised", self.rank)
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    def in_forward(self, _, arguments):
        self.tokens = arguments[0].numel()
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        if "probe" in callers or self.place == "backward":
            return
        is_here = torch.is_grad_enabled() if self.place == "forward" else self.place in callers
        if is_here and self.is_due():
            self.fail()

    def before_backward(self, _, __, output):
        in_probe = any(frame.f_code.co_name == "probe" for frame, _ in traceback.walk_stack(None))
        if output.requires_grad and self.is_due() and not in_probe:
            output.register_hook(self.fail)

    def in_update(self, optimizer, *_):
        if self.is_due():
            optimizer.param_groups[0]["params"][0].data.fill_(9.0)  # half of an update is of no use
            self.fail()


def run_forked_workers(hardware, folder, node):
    """Stands in for `run_workers`, without torchrun and the workers' imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*PRELOADED, "runner.engines.trl.train", __name__])
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    size = str(hardware.world_size)
    shared = worker_environment(hardware) | meeting | {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    workers = [
        context.Process(target=_work, args=(folder.path, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}))
        for rank in range(hardware.world_size)
    ]
    for process in workers:
        process.start()
    try:
        for process in workers:
            process.join(PATIENCE)
            assert process.exitcode is not None, "a worker hangs"
    finally:
        for process in workers:
            process.kill()
    if any(process.exitcode for process in workers):
        raise first_failure(folder) or AssertionError(f"a worker left no report: see {folder.log_file}")


def _work(path, environment):
    os.environ.update(environment, TORCHELASTIC_USE_AGENT_STORE="False")
    sys.argv = ["worker", str(path)]
    sys.exit(worker.main())
