"""What the engine adds to a TRL trainer: which rows each step has, how its passes are weighted, and the records.

The loop, the forward pass and the loss stay the trainer's own.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import Trainer

from runner.core.errors import RunFailed
from runner.core.signals import stop
from runner.engines.feed import Feed
from runner.engines.job import Job
from runner.engines.optimizers import make_optimizer
from runner.engines.parallel.state import TrainingState
from runner.engines.schedule import schedule_factor
from runner.engines.trl.batch_formats import Batch
from runner.engines.trl.feed import MetricMeans, MicroBatch, Step
from runner.engines.trl.rounds import local_batch_size
from runner.models.base.loading import plain_model
from runner.models.qat import FakeQuantization
from runner.runs.memory_limits import MemoryLimits
from runner.specs.training import OptimizerSpec

log = logging.getLogger(__name__)

RENAMED = {"clip_ratio/region_mean": "clip_ratio"}
UNRECORDED = ("loss", "num_tokens", "step_time")
ADVICE = "Try a lower train.lr, or a wider hardware.dtype."


class BaseTrainer(Trainer):
    """Makes the run's optimizer. It comes after TRL's class in the method order, so a custom class may override it."""

    optimizer_spec: OptimizerSpec
    run_config: Any  # a `RunConfig` for a custom class to read, which is a copy that the engine does not use
    is_taking_metrics = False

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        """Make the packed engine's optimizer, with Adam's settings from the trainer's arguments."""
        if getattr(self, "optimizer", None) is None:
            if model is None:
                model = self.model
            self.optimizer = make_optimizer(self.optimizer_spec, model)
            for group in self.optimizer.param_groups:
                if "betas" in group:
                    group.update(betas=(self.args.adam_beta1, self.args.adam_beta2), eps=self.args.adam_epsilon)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Make Trainer's learning-rate schedule, or the packed engine's if `min_lr_ratio` is set."""
        if getattr(self, "lr_scheduler", None) is None and self.optimizer_spec.schedule.min_lr_ratio:
            factor = schedule_factor(self.optimizer_spec.schedule, num_training_steps)
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.optimizer, factor)
        return super().create_scheduler(num_training_steps, optimizer)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Pass the logs on to the callbacks, except while `take_metrics` reads them."""
        if not self.is_taking_metrics:
            super().log(logs, start_time)


class JobTrainer(Trainer):
    """Runs a job's steps, evaluations and saves. It comes before TRL's class in the method order."""

    job: Job
    feed: Feed[list[MicroBatch]]
    qat: FakeQuantization | None
    find_state: Callable[[], TrainingState]  # once Trainer has made the optimizer
    current_pass: MicroBatch
    is_in_pass = False  # whether `current_pass` is running, as opposed to sampling, rewards or an update

    def get_train_dataloader(self) -> Iterator[Step]:
        """Resume from any checkpoint, and yield each remaining step's micro-batches and metrics.

        Trainer starts this generator only after it has prepared the model and the optimizer.
        """
        job = self.job
        self.saved_state = self.find_state()
        done, feed_state = job.resume(self.saved_state)
        job.recovery.track(self.saved_state, done, self.feed.state_after)
        job.recovery.lower_limits = self._lower_limits
        # Trainer's own callback comes too late, since DeepSpeed updates inside the backward pass.
        self._torch_optimizer().register_step_pre_hook(lambda *_: self._begin_update())
        self.state.global_step = done
        if self.qat and done:
            self.qat.before_step(done)
        with stop.interruptible():
            job.evaluate_start_if_due(self.evaluate)

        steps = self.feed.steps(done, feed_state)
        for step in job.steps(done):
            self.step_started = time.perf_counter()
            job.seed_step(step)
            if self.qat:
                self.qat.before_step(step)
            if self.lr_scheduler.last_epoch != step - 1:  # after a resume, or an update that fp16 skipped
                self.lr_scheduler.last_epoch = step - 2
                self.lr_scheduler.step()
            with job.saving_if_rollout_fails(step - 1, self.saved_state, self.feed.state):
                work = next(steps)
            yield work

    def _torch_optimizer(self) -> torch.optim.Optimizer:
        """Return the optimizer inside accelerate's and DeepSpeed's wrappers."""
        if self.is_deepspeed_enabled:
            return self.model_wrapped.basic_optimizer
        return self.optimizer.optimizer

    def _begin_update(self) -> None:
        """Note that the step's passes are over, and that the weights are about to change."""
        self.job.recovery.begin_update()
        self.is_in_pass = False

    def _lower_limits(self) -> MemoryLimits:
        """Return limits under which the last micro-batch would have needed less memory, if there are any."""
        spec = self.job.run.trl
        batches = spec.micro_batches
        if not self.is_in_pass:
            return MemoryLimits()
        tokens = self.current_pass.tokens
        if batches.fixed_rows is None and tokens <= (batches.max_tokens or tokens):  # a larger one is a single row
            return MemoryLimits(pack_tokens=max(tokens // 2, 1))
        if batches.fixed_rows is not None and batches.fixed_rows > 1:
            return MemoryLimits(micro_batch=max(min(batches.fixed_rows, local_batch_size(batches)) // 2, 1))
        can_recompute = plain_model(self.model).supports_gradient_checkpointing and not spec.recompute.enabled
        return MemoryLimits(recomputes_all=can_recompute)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Step], num_batches: int, device: Any
    ) -> tuple[list[Any], None]:
        """Return the next step's batches, or stop training if no step is left.

        Trainer expects `num_batches` in every step, so a short step starts with empty ones. Lists of answers can make
        a step longer than that. Its surplus batches are held back, and `training_step` runs them first.
        """
        step = next(epoch_iterator, None)
        if step is None:
            self.control.should_training_stop = True
            return [], None
        self.step_passes, self.step_metrics = step
        self.coming_passes = iter(self.step_passes)
        self.step_means = MetricMeans()
        self.step_loss = 0.0
        batches = [micro_batch.batch for micro_batch in self.step_passes]
        self.surplus_batches = batches[:-num_batches]
        empty: list[Batch] = [{}] * (num_batches - len(batches))
        return empty + batches[-num_batches:], None

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> torch.Tensor:
        """Run one micro-batch after any surplus ones, and return their loss. An empty one is skipped."""
        loss = torch.zeros((), device=self.args.device)
        if not inputs:
            return loss
        if self.surplus_batches:
            ends_step = self.accelerator.sync_gradients
            self.accelerator.sync_gradients = False  # or DeepSpeed would update after each backward pass
            with self.accelerator.no_sync(model):
                for batch in self.surplus_batches:
                    loss = loss + self._run_pass(model, batch, num_items_in_batch)
            self.accelerator.sync_gradients = ends_step
            self.surplus_batches = []
        return loss + self._run_pass(model, inputs, num_items_in_batch)

    @contextmanager
    def running_pass(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Make this the current pass for the block. After an error it stays so, for `_lower_limits` to read."""
        self.current_pass = micro_batch
        self.is_in_pass = True
        yield
        self.is_in_pass = False

    def _run_pass(self, model: Any, inputs: Batch, num_items_in_batch: Any) -> torch.Tensor:
        """Run the forward and backward pass of the step's next micro-batch, and collect its loss and metrics."""
        with self.running_pass(next(self.coming_passes)):
            loss = super().training_step(model, inputs, num_items_in_batch)
        self.step_loss += float(loss)
        self.step_means.add(self.take_metrics(), self.current_pass)
        return loss

    def loss_factor(self, share: float) -> float:
        """Return the factor on a micro-batch's loss that gives it the weight `share` in the step's loss.

        It undoes Trainer's averaging over micro-batches and processes.
        """
        return share * self.args.gradient_accumulation_steps * self.job.world.size

    def compute_loss(self, model: Any, inputs: Batch, *arguments: Any, **options: Any) -> Any:
        """Return TRL's loss. In training, weight it by its share of the step, and raise RunFailed if not finite."""
        loss = super().compute_loss(model, inputs, *arguments, **options)
        if not self.model.training:
            return loss
        # Before the backward pass, because DeepSpeed updates inside it.
        for value in self.job.world.gather(float(loss.detach())):
            if not math.isfinite(value):
                step = self.state.global_step + 1
                raise RunFailed(
                    f"Step {step} is not finite (loss {value}), so the run stopped before its update. {ADVICE}"
                )
        return loss * self.loss_factor(self.current_pass.share)

    def take_metrics(self) -> dict[str, float]:
        """Return and clear the metrics that TRL has collected since the last call.

        They are read through TRL's `log`, which adds them to the dict that it is given.
        """
        logs: dict[str, Any] = {}
        if self.model.training:
            logs["loss"] = 0.0
        self.is_taking_metrics = True
        super().log(logs)
        self.is_taking_metrics = False
        named = {name.removeprefix("eval_"): value for name, value in logs.items() if value is not None}
        return {RENAMED.get(name, name): float(value) for name, value in named.items() if name not in UNRECORDED}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """At the end of a step, which Trainer logs, record the step, and evaluate and save if that is due."""
        if "learning_rate" not in logs:  # not the end of a step
            super().log(logs, start_time)
            return
        job = self.job
        step = self.state.global_step
        grad_norm = self._checked_grad_norm(logs.get("grad_norm", math.nan))
        totals = job.world.gather((self.step_loss, sum(micro_batch.tokens for micro_batch in self.step_passes)))
        values = {
            "rows": self.step_metrics["rows"],
            "loss": sum(loss for loss, _ in totals) / job.world.size,
            **self.step_means.result(),
            **self.step_metrics,
            "tokens": sum(tokens for _, tokens in totals),
            "grad_norm": grad_norm,
            "lr": float(logs["learning_rate"]),
            "seconds": time.perf_counter() - self.step_started,
        }
        job.recovery.record_step(step, values)
        super().log(logs | values, start_time)

        with job.saving_if_rollout_fails(step, self.saved_state, self.feed.state):
            self.feed.check_step(step, values)
            if job.should_evaluate(step):
                self.evaluate()
        job.finish_step(step, self.saved_state, self.feed.state)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """Evaluate the held-out rows, record the result, and tell the callbacks."""
        self.model_wrapped.eval()
        values = self.feed.evaluate()
        self.model_wrapped.train()
        self.job.recorder.evaluation(self.state.global_step, values)
        metrics = {f"eval_{name}": value for name, value in values.items()}
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _checked_grad_norm(self, grad_norm: float) -> float:
        """Return the norm. Raise RunFailed if it is not finite, unless fp16's loss scaling skipped the step."""
        step = self.state.global_step
        if math.isfinite(grad_norm):
            return grad_norm
        scaler = self.accelerator.scaler
        if self.args.fp16 and (scaler is None or scaler.get_scale() >= 1):
            log.warning("Step %d overflowed in fp16 and is skipped, and the loss scale is halved.", step)
            return grad_norm
        raise RunFailed(f"Step {step} is not finite (gradient norm {grad_norm}), so its update is not kept. {ADVICE}")
