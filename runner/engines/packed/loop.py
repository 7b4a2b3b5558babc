"""The packed engine's training loop, for every method."""

import logging
import math
import time

import numpy as np
import torch

from runner.engines.job import Job
from runner.engines.optimizers import learning_rates
from runner.engines.packed.feed import DataFeed
from runner.engines.packed.setup import Engine, build_engine
from runner.errors import RunFailed

log = logging.getLogger(__name__)


def train(job: Job) -> None:
    config, engine = job.config, build_engine(job)
    rate_of = learning_rates(config, job.total_steps)
    done = 0
    before_first_step = {}
    if config.precompute_reference and isinstance(engine.feed, DataFeed):
        before_first_step = engine.feed.precompute(done)
    if job.evaluates_at(done):
        job.recorder.evaluation(done, engine.feed.evaluate(engine.stepper))

    plans = engine.feed.steps(done)
    with job.recorder.progress():
        for step in range(done + 1, job.total_steps + 1):
            started = time.perf_counter()
            plan, preparation = next(plans)
            # Dropout depends on seed and step alone, so a checkpoint needs no generator state.
            torch.manual_seed(
                int(np.random.SeedSequence([config.train.seed, step, job.world.rank]).generate_state(1)[0])
            )
            metrics = engine.stepper.backward(plan)
            grad_norm = engine.strategy.clip()
            _check_finite(engine, step, metrics["loss"], grad_norm)
            engine.strategy.update(rate_of(step))
            timing = {"grad_norm": grad_norm, "lr": rate_of(step), "seconds": time.perf_counter() - started}
            job.recorder.step(
                step, {"rows": plan.counts["rows"], **metrics, **timing, **preparation, **before_first_step}
            )
            before_first_step = {}
            if job.evaluates_at(step):
                job.recorder.evaluation(step, engine.feed.evaluate(engine.stepper))
    job.save_final(engine.strategy.scorer.model, engine.strategy.final_weights())


def _check_finite(engine: Engine, step: int, loss: float, grad_norm: float) -> None:
    if math.isfinite(loss) and math.isfinite(grad_norm):
        return
    if math.isfinite(loss) and engine.strategy.skips_overflows:
        log.warning("Step %d overflowed in fp16 and is skipped, and the loss scale is halved.", step)
        return
    raise RunFailed(
        f"Step {step} is not finite (loss {loss}, gradient norm {grad_norm}), so the run stopped before its update. "
        "Try a lower train.lr, or a wider hardware.dtype."
    )
