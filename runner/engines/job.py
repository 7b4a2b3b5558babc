"""What both engines are given, and what happens before and after either one trains."""

import importlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.integrations import unset_hf_deepspeed_config

from runner.config.plugins import Plugins
from runner.core.errors import Refusal, RunFailed, RunInterrupted
from runner.core.files import atomic_folder, read_json, remove_folder
from runner.core.signals import stop
from runner.data.base import PreparedData
from runner.data.prepare import prepare
from runner.engines.parallel.state import TrainingState
from runner.engines.parallel.world import World
from runner.engines.recovery import Recovery
from runner.engines.schedule import last_stable_step
from runner.engines.steps import Cadence, count_steps
from runner.methods.online import OnlineMethod
from runner.models.base.loading import plain_model
from runner.models.base.spec import BaseModelSpec
from runner.models.experts.self_check import allowing_triton
from runner.models.policy import PolicyLoader
from runner.models.saving.checkpoint import find_loadable_start
from runner.models.saving.writing import save_model, save_tokenizer
from runner.models.vision.cache import set_cache_dir
from runner.models.vocabulary.tokens import with_token_rows
from runner.rendering.tokenizer import load_tokenizer
from runner.rewards.registry import RewardRegistry, RewardSet
from runner.rollout.limits import RolloutFailed
from runner.runs.checkpoints import newest_checkpoint, prune_checkpoints, read_checkpoint, write_checkpoint
from runner.runs.folder import RunFolder
from runner.runs.history import History, summarize
from runner.runs.recorder import Recorder
from runner.runs.tracking import tracking
from runner.specs.from_config import config_from_run
from runner.specs.frozen import thaw
from runner.specs.run import ResolvedRun

log = logging.getLogger(__name__)

# Ends a failure's message if its fix makes another run, which cannot resume from this one's checkpoint.
KEEPING_STEPS = "To keep the steps so far, give the new run init_from=CHECKPOINT, with this run's last one."

# The module of each engine, which has `train(job)`. Only the one that the run uses is imported.
ENGINES = {"packed": "runner.engines.packed.loop", "trl": "runner.engines.trl.train"}

# Takes the folder of a saved model, the model and its tokenizer, and writes the model card there.
CardWriter = Callable[[Path, Any, Any], None]


@dataclass
class Job:
    """One process's part of a run: what it has opened, and the bookkeeping between steps that both engines share."""

    run: ResolvedRun
    world: World
    folder: RunFolder
    start: BaseModelSpec
    tokenizer: Any
    data: PreparedData
    total_steps: int
    recorder: Recorder
    plugins: Plugins
    policy: PolicyLoader
    write_card: CardWriter | None

    def __post_init__(self) -> None:
        """Start the step counters and the history, and subscribe the history to the recorded metrics."""
        self.done = 0  # the steps taken so far
        self._saved_step = 0  # the step of the newest checkpoint
        self.history = History(self.run.steps.stopping)
        self.recorder.listeners.append(lambda line: self.history.add(line))
        self.recovery = Recovery(self.run, self.folder, self.world, self.recorder, self._write_checkpoint)

    def load_rewards(self) -> RewardSet:
        """Load the run's rewards, with any reward model on this process's device. An offline method has none."""
        if not isinstance(self.run.method, OnlineMethod):  # a plugin's rewards are then neither asked for nor checked
            return RewardSet()
        return RewardRegistry(self.plugins).load(self.run.rewards, self.world.device)

    def steps(self, done: int) -> Iterator[int]:
        """Yield the numbers of the steps that are left, until `train.patience` runs out."""
        for step in range(done + 1, self.total_steps + 1):
            if self.history.is_out_of_patience:
                log.info("Stopping after step %d: train.patience has run out without a better evaluation.", step - 1)
                return
            yield step

    def should_evaluate(self, step: int) -> bool:
        """True if the held-out rows are evaluated after this step, where 0 stands for the start."""
        cadence = Cadence.from_spec(self.run.steps.evaluation, self.run.steps, self.data)
        return len(self.data.eval) > 0 and (step in (0, self.total_steps) or step in cadence)

    def evaluate_start_if_due(self, evaluate: Callable[[], object]) -> None:
        """Evaluate the step that the run starts from, if that is due and no earlier attempt has recorded it."""
        if self.should_evaluate(self.done) and self.history.evaluated_step != self.done:
            evaluate()
            self.history = self.world.gather(self.history)[0]

    def should_save(self, step: int) -> bool:
        """True if a regular checkpoint is due after this step, or the one that a longer run would go on from."""
        cadence = Cadence.from_spec(self.run.steps.saving, self.run.steps, self.data)
        return step in cadence or step == self._extension_step

    @property
    def _extension_step(self) -> int | None:
        """Return the step that is kept for a longer run, or None if the schedule allows none or saving is off."""
        saving = self.run.steps.saving
        if not (saving.every or saving.per_epoch):
            return None
        return last_stable_step(self.run.optimizer.schedule, self.total_steps)

    def _protected_steps(self) -> list[int | None]:
        """Return the steps whose checkpoints stay however old they are: the best, and what a longer run needs."""
        extension_step = self._extension_step
        protected = [self.history.kept_step, extension_step]
        if extension_step and self.run.steps.stopping.keep_best:  # a longer run forgets the evaluations from there on
            before = [line for line in self.folder.read_metrics() if line["step"] < extension_step]
            protected.append(History(self.run.steps.stopping, before).kept_step)
        return protected

    def seed_step(self, step: int) -> None:
        """Seed torch from the run's seed, the step and the rank, so that a checkpoint needs no generator state."""
        seeds = np.random.SeedSequence([self.run.steps.seed, step, self.world.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

    def resume(self, state: TrainingState) -> tuple[int, Any]:
        """Restore the newest good checkpoint, if any. Return the steps done, which may be 0 or all, and its `extra`.

        The run folder is rewound to that step. Raise RunInterrupted if the run is already at `train.pause_at`. Every
        process calls this, before anything is recorded. From here on a signal waits for `finish_step`.
        """
        checkpoint = newest_checkpoint(self.folder, self.world)
        self.done = 0
        extra = None
        if checkpoint is not None:
            self.done = checkpoint.step
            extra = checkpoint.extra
            state.restore(checkpoint)
            self.data.load_position(checkpoint.path)
            log.info("Resuming after step %d of %d, from %s", self.done, self.total_steps, checkpoint.path)
        if self.world.is_first:
            self.folder.rewind(self.done)
            lines = self.folder.read_metrics()
            recorded = sum("loss" in line for line in lines)
            if recorded != self.done:
                log.warning(
                    "metrics.jsonl has %d of the %d steps done, so result.json will be off.", recorded, self.done
                )
            self.history = History(self.run.steps.stopping, lines)
        self.history = self.world.gather(self.history)[0]
        self._saved_step = self.done
        stop.deferred = True
        if self._is_pausing:
            raise RunInterrupted(f"The run is paused after step {self.done} of {self.total_steps}, by train.pause_at.")
        return self.done, extra

    @property
    def _is_over(self) -> bool:
        """True if the run has taken its last step, or early stopping has ended it."""
        return self.done == self.total_steps or self.history.is_out_of_patience

    @property
    def _is_pausing(self) -> bool:
        """True if the run has reached `train.pause_at`, and has steps left."""
        return self.run.steps.pause_at is not None and self.done >= self.run.steps.pause_at and not self._is_over

    def finish_step(self, step: int, state: TrainingState, extra: Callable[[], Any] = lambda: None) -> None:
        """Mark the step as done, and save a checkpoint if one is due.

        After a signal on any process, or at `train.pause_at`, save and raise RunInterrupted. Raise RunFailed if the
        loss has stayed above `train.max_loss`. Every process calls this once the step's metrics and evaluation are
        recorded. `extra` returns JSON to be stored in the checkpoint.
        """
        gathered = self.world.gather((bool(stop.received), self.history))
        self.done = step
        self.history = gathered[0][1]
        if self.history.loss_diverged:
            limits = self.run.steps.stopping
            raise RunFailed(
                f"The loss was above train.max_loss={limits.max_loss} in the {limits.max_loss_patience} steps up to "
                f"step {step}. Try a lower train.lr, or raise that limit."
            )

        was_signalled = any(signalled for signalled, _ in gathered)
        stops = (was_signalled and not self._is_over) or self._is_pausing
        is_new_best = step == self.history.kept_step and not self._is_over
        if stops or self.should_save(step) or is_new_best:
            self._save_checkpoint(state, extra())
        if self._is_pausing:
            raise RunInterrupted(f"The run is paused after step {step} of {self.total_steps}.")
        if stops:
            raise RunInterrupted(f"The run was stopped after step {step} of {self.total_steps}.")

    @contextmanager
    def saving_if_rollout_fails(self, done: int, state: TrainingState, extra: Callable[[], Any]) -> Iterator[None]:
        """Save a checkpoint if the block raises RolloutFailed.

        That is safe because a rollout fails on every process at once, and leaves the weights as they were after `done`
        steps.
        """
        try:
            yield
        except RolloutFailed:
            self.done = done
            if done != self._saved_step:
                self._save_checkpoint(state, extra())
            raise

    def _save_checkpoint(self, state: TrainingState, extra: Any) -> None:
        """Write the checkpoint of step `done`, and delete those that are no longer kept."""
        self._write_checkpoint(self.done, state.export(), extra, self.world)

    def _write_checkpoint(
        self, step: int, tensors: Iterable[tuple[str, torch.Tensor]], extra: Any, world: World
    ) -> None:
        """Write a step's checkpoint with the other processes of `world`, each of which gives its own tensors."""
        path = write_checkpoint(self.folder, step, tensors, extra, processes=world)
        self._saved_step = step
        if world.is_first:
            self.data.save_position(math.ceil(step / self.run.steps.updates_per_batch), path)
            log.debug("Saved %s", path)
            prune_checkpoints(self.folder, self.run.steps.keep_checkpoints, *self._protected_steps())
            self.plugins.saved(path)
        world.barrier()

    def save_final(self, model: Any, state: TrainingState, weights: Callable[[], dict[str, Any] | None]) -> None:
        """Write final/, or if that fails, save the last step as a checkpoint and raise.

        If an earlier step was kept as the best, its weights are restored first. Every process calls this. `weights`
        gathers the state dict of a sharded model.
        """
        best = self.history.kept_step
        goes_back = best is not None and best != self.done
        if best is not None and goes_back:
            log.info("final/ gets the weights of step %d, whose evaluation was the best.", best)
            self.recovery.begin_update()
            state.restore(read_checkpoint(self.folder.checkpoint(best), self.world))

        state_dict = weights()
        failure = None
        try:
            if self.world.is_first:
                self._write_final(model, state_dict)
        except Exception as error:
            failure = error

        has_failed = self.world.gather(failure is not None)[0]
        if has_failed and self._saved_step != self.done and not goes_back:
            try:
                self._save_checkpoint(state, None)
            except OSError:
                if self.world.size > 1:  # alone, the first failure says more
                    raise
        if failure:
            raise failure

    def _write_final(self, model: Any, state_dict: dict[str, Any] | None) -> None:
        """Write final/ with its model card, and under QAT also quantized/."""
        with atomic_folder(self.folder.final) as folder:
            save_model(folder, model, self.tokenizer, self.run.policy, state_dict)
            if self.write_card:
                self.write_card(folder, model, self.tokenizer)
        self.plugins.saved(self.folder.final)
        if self.run.qat:
            from runner.models.qat import save_quantized_model

            with atomic_folder(self.folder.quantized) as folder:
                save_quantized_model(self.run.qat, self.run.policy, self.start, self.folder.final, folder)
                save_tokenizer(folder, self.tokenizer, getattr(plain_model(model), "generation_config", None))


def open_job(run: ResolvedRun, folder: RunFolder, world: World, write_card: CardWriter | None = None) -> Job:
    """Load the plugins, the tokenizer and the data, and return the `Job`. The engine loads the model.

    Refuse data that changed since the run's inputs were recorded.
    """
    set_cache_dir(run.cache_dir)
    plugins = Plugins(thaw(run.plugins))
    tokenizer = load_tokenizer(run.policy.vocabulary.tokenizer)
    data = prepare(run.data, tokenizer)
    if folder.inputs_file.exists() and read_json(folder.inputs_file).get("data", data.fingerprint) != data.fingerprint:
        raise Refusal("The data changed while the run was starting. Repeat the command.")
    if world.is_first:
        data.record_images(folder.images_file)
    total_steps = count_steps(run.steps, data)
    recorder = Recorder(folder, total_steps, active=world.is_first)
    plugins.setup(config_from_run(run))
    recorder.listeners.append(plugins.step_finished)
    start = find_loadable_start(run.policy, plugins)
    start = with_token_rows(start, run.policy, tokenizer, data, folder, writes=world.is_first)
    if run.data.streaming and world.size > 1:
        data.share_reading(world.rank, world.size, world.for_another_thread().gather)
    policy = PolicyLoader(run.policy, start, tokenizer)
    return Job(run, world, folder, start, tokenizer, data, total_steps, recorder, plugins, policy, write_card)


@contextmanager
def _allow_tf32(is_wanted: bool) -> Iterator[None]:
    """Let fp32 products on a GPU use TF32 inside the block, if that is wanted."""
    if not is_wanted:
        yield
        return
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def run_job(run: ResolvedRun, folder: RunFolder, world: World, write_card: CardWriter) -> None:
    """Train on the run's engine, and write final/ and result.json. Every process calls it."""
    world.reset_peak_memory()
    job = open_job(run, folder, world, write_card)
    shown = set(job.data.notes)
    with (
        tracking(run.tracking, thaw(run.settings), job.recorder, job.plugins),
        _allow_tf32(run.hardware.tf32),
        allowing_triton(run.kernels.allows_experts_kernel),
    ):
        engine = importlib.import_module(ENGINES[run.engine])
        try:
            with job.recovery.guarding():
                engine.train(job)
        finally:
            unset_hf_deepspeed_config()  # or the next model that this process loads would be sharded too
    for note in job.data.notes:  # a stream's counts are known only now
        if note not in shown:
            log.info("%s", note)
    peak_memory_mib = world.peak_memory_mib()
    if world.is_first:
        result = summarize(
            folder,
            "finished",
            stopping=run.steps.stopping,
            world_size=run.hardware.world_size,
            peak_memory_mib=peak_memory_mib,
        )
        job.plugins.training_finished(result)
        if run.data.streaming:  # its counts are known only now, and a sweep reads them from here
            result = result | {"data_notes": job.data.notes}
        folder.write_result(result)
        if not job.should_save(job.done):  # one that an earlier attempt saved when it could not write final/
            remove_folder(folder.checkpoint(job.done))
